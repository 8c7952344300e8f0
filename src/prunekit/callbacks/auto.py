"""The recommended pruner, during `fit`."""

import functools
from collections.abc import Sequence
from typing import Any

import pytorch_lightning as pl

from prunekit.callbacks.base import PrunekitCallback
from prunekit.callbacks.pruning import PruningCallback
from prunekit.checkpoint.plan import Plan
from prunekit.errors import ConfigError, warn
from prunekit.pruning.auto.pruner import AutoPruner
from prunekit.pruning.auto.stages import StagedPruner
from prunekit.pruning.resources import Resource
from prunekit.trainer.other_callbacks import callbacks_of
from prunekit.trainer.run import validations_left
from prunekit.trainer.stage_restore import restore_stage, save_as_best
from prunekit.trainer.stage_scores import StageScores
from prunekit.trainer.validation import validate_before_training
from prunekit.utils.interrupts import uninterrupted


class AutoPruningCallback(PruningCallback):
    """Measures what each group is worth, chooses the widths and refits, in one cut; the rest of `fit` fine-tunes.

    With `max_drop` it goes in stages of cut, recovery and validation, and ends with the smallest model whose metric
    was within that of the dense model's.

    >>> trainer = pl.Trainer(max_epochs=9, callbacks=[AutoPruningCallback(keep=0.5)], logger=False)

    Args:
        keep: The share of the cost that remains; by default half. With `max_drop`, the furthest that it may go: 0.1.
        resource: What `keep` counts: "flops", "params", "activations", "latency", or a `Resource`.
        monitor: A metric that validation logs. Give it, `mode` and `max_drop` together.
        mode: "max" if higher is better, "min" if lower is.
        max_drop: How much worse than the dense model's the metric may be, in its own units.
        samples: Training samples to calibrate on, over all ranks; an epoch if that has fewer.
        calibration_data: Batches like the training ones, to calibrate on in their place.
        start_step: The cut follows this optimizer step, counted from 0.
        round_to: Pruned widths are multiples of this, which hardware runs faster.
        exclude: Globs on module paths. These modules keep their input and output widths.
        min_group_keep: The least share of its width that each group keeps.
        ignore_outputs: Globs on the paths of the model's outputs, for those that may change width.
        example_input: The input on which cost is measured; by default the first sample of the first batch.
    """

    _pruner_attributes = ("samples", "moved")

    def __init__(
        self,
        keep: float | None = None,
        *,
        resource: str | Resource = "flops",
        monitor: str | None = None,
        mode: str | None = None,
        max_drop: float | None = None,
        samples: int = 512,
        calibration_data: Any = None,
        start_step: int = 0,
        round_to: int = 8,
        exclude: Sequence[str] = (),
        min_group_keep: float = 0.0,
        ignore_outputs: Sequence[str] = (),
        example_input: Any = None,
    ) -> None:
        limit: dict[str, Any] = {"monitor": monitor, "mode": mode, "max_drop": max_drop}
        if 0 < len(missing := [name for name, value in limit.items() if value is None]) < len(limit):
            raise ConfigError(
                f"monitor, mode and max_drop go together, and {' and '.join(missing)} is missing. "
                "For example: monitor='val_accuracy', mode='max', max_drop=0.01."
            )
        self.monitor, self.mode, self.max_drop = monitor, mode, max_drop
        kind: Any = AutoPruner if missing else functools.partial(StagedPruner, **limit)
        pruner = kind(
            keep=keep,
            resource=resource,
            samples=samples,
            calibration_data=calibration_data,
            start_step=start_step,
            round_to=round_to,
            exclude=exclude,
            min_group_keep=min_group_keep,
            ignore_outputs=ignore_outputs,
        )
        super().__init__(pruner, example_input=example_input)
        self._scores = StageScores(pruner) if isinstance(pruner, StagedPruner) else None

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit" and (scores := self._scores):
            undo = validate_before_training(trainer, lambda: scores.pruner.dense_score is None, is_required=True)
            self._cleanup.callback(undo)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._scores:
            self._scores.check_run(trainer)
        super().on_train_start(trainer, pl_module)

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        if self._scores:
            self._scores.pruner.validations_left = validations_left(trainer)
        super().on_train_batch_end(trainer, *args, **kwargs)

    def on_validation_batch_start(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        if self._scores and trainer.state.fn == "fit":
            self._scores.keep_weights(trainer)
        super().on_validation_batch_start(trainer, *args, **kwargs)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_validation_end(trainer, pl_module)
        if self._scores and trainer.state.fn == "fit":
            self._scores.read(trainer)

    def _may_stop_early(self) -> bool:
        """EarlyStopping may end a stage that does not recover."""
        return self.done or bool(self._scores and not self._scores.pruner.has_recovered)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not self._scores:
            super().on_train_end(trainer, pl_module)
            return
        pruner = self._scores.pruner
        pruner.end_run()
        if (best := pruner.best) is None:
            return
        is_earlier = (best.step, best.share) != (trainer.global_step, pruner.share())
        with uninterrupted():
            if is_earlier:
                restore_stage(trainer, best)
                pruner.after_restore(trainer.global_step)
                if self._tracker:
                    self._tracker.copies.after_restore()
            self.plan = Plan.of(pl_module, self.plan.input_shapes)
        for callback in callbacks_of(trainer, PrunekitCallback) if is_earlier else ():
            callback.on_restore(trainer, pl_module, best.step)
        self._show_progress(trainer)
        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            save_as_best(trainer, best)
        if best.share == 1 and trainer.is_global_zero:
            warn(
                f"No pruned model kept {self.monitor!r} within max_drop={self.max_drop:g} of the dense model's "
                f"{pruner.dense_score:g}, so the module is the dense model. Train for longer, validate more often, "
                "add DistillationCallback(), or raise max_drop."
            )
