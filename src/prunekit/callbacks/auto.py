"""The recommended pruner, during `fit`."""

import functools
from collections.abc import Sequence
from typing import Any

import pytorch_lightning as pl
from torch.nn.parameter import is_lazy

from prunekit.analysis.sites import DEFAULT_CUTS
from prunekit.callbacks.base import PrunekitCallback
from prunekit.callbacks.pruning import PruningCallback
from prunekit.checkpoint.plan import Plan
from prunekit.errors import ConfigError, warn
from prunekit.pruning.auto.pruner import AutoPruner
from prunekit.pruning.auto.stages import StagedPruner
from prunekit.pruning.resources import Resource
from prunekit.trainer.distributed import on_rank_zero
from prunekit.trainer.measuring import untrained
from prunekit.trainer.measuring.validation import Scores
from prunekit.trainer.other_callbacks import callbacks_of
from prunekit.trainer.run import validations_after
from prunekit.trainer.stages import restore_stage, save_as_best
from prunekit.utils.interrupts import uninterrupted
from prunekit.utils.log import logger
from prunekit.utils.names import listing

_LONGEST_WAIT = 1000  # steps, for a model to learn its task in a fit of unknown length


class AutoPruningCallback(PruningCallback):
    """Measures what each group is worth, chooses the widths and refits, in one cut; the rest of `fit` fine-tunes.

    With `max_drop` it goes in stages of cut, recovery and validation, and ends with the smallest model whose metric
    was within that of the dense model's.

    >>> trainer = pl.Trainer(max_epochs=9, callbacks=[AutoPruningCallback(keep=0.5)], logger=False)

    Args:
        keep: The share of the cost that remains; by default half. With `max_drop`, the furthest that it may go: 0.1.
        resource: What `keep` counts: "flops", "params", "activations", "latency", or a `Resource`.
        cuts: What may be cut: "width", "depth" (residual branches), "tokens" (by merging) and "resolution". The
            measurements choose among them. With width alone, the state_dict keeps its keys.
        monitor: A metric that validation logs. Give it, `mode` and `max_drop` together.
        mode: "max" if higher is better, "min" if lower is.
        max_drop: How much worse than the dense model's the metric may be, in its own units.
        samples: Training samples to calibrate on, over all ranks; an epoch if that has fewer.
        calibration_data: Batches like the training ones, to calibrate on in their place.
        start_step: How many updates the weights have had when they are cut. By default none, or a third of the fit if
            the model has yet to learn its task.
        round_to: Pruned widths are multiples of this, which hardware runs faster.
        exclude: Globs on module paths. These modules keep their input and output widths.
        min_group_keep: The least share of its width that each group keeps.
        ignore_outputs: Globs on the paths of the model's outputs, for those that may change width.
        example_input: The input on which cost is measured; by default a calibration sample of the median size.
    """

    def __init__(
        self,
        keep: float | None = None,
        *,
        resource: str | Resource = "flops",
        cuts: Sequence[str] = DEFAULT_CUTS,
        monitor: str | None = None,
        mode: str | None = None,
        max_drop: float | None = None,
        samples: int = 512,
        calibration_data: Any = None,
        start_step: int | None = None,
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
            cuts=cuts,
            samples=samples,
            calibration_data=calibration_data,
            start_step=0 if start_step is None else start_step,
            round_to=round_to,
            exclude=exclude,
            min_group_keep=min_group_keep,
            ignore_outputs=ignore_outputs,
        )
        self.start_step = None if start_step is None else pruner.start_step
        self._keeps_validated_weights = not missing
        self._has_checked_monitor = self._has_ended = False
        super().__init__(pruner, example_input=example_input)

    @property
    def moved(self) -> float | None:
        """As `AutoPruner.moved`."""
        return self.verdict.moved

    @property
    def agreement(self) -> float | None:
        """As `AutoPruner.agreement`."""
        return self.verdict.agreement

    def _reset(self) -> None:
        super()._reset()
        self.pruner.start_step = self.start_step or 0
        self._has_start = self.start_step is not None  # whether the pruner's `start_step` is settled
        self._waits_for_epoch = False

    # When to cut.

    def _before_first_cut(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not self._has_start:
            self._has_start = True
            self._choose_start(trainer, pl_module)
        if self._staged and not self.has_started(trainer) and not self._has_checked_monitor:
            self._has_checked_monitor = True
            assert self._tracker is not None
            self._check_monitor(self._scoreboard.scores(trainer, self._tracker))
        super()._before_first_cut(trainer, pl_module)

    def _choose_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        step, total = trainer.global_step, self.pruner.run.total_steps
        if total is None:  # the end of a last epoch would be too late
            wait = 0 if trainer.max_epochs == trainer.current_epoch + 1 else _LONGEST_WAIT
        else:
            wait = (total - step) // 3
        if not wait or self.pruner.run.is_trial or not self._is_untrained(trainer, pl_module):
            return
        self.pruner.start_step, self._waits_for_epoch = step + wait, total is None
        if trainer.is_global_zero:
            until = (
                f"an epoch or {wait:,} steps" if total is None else f"a third of the fit, until step {step + wait:,}"
            )
            logger.info(
                f"The model has yet to learn its task, so the cut waits for {until}. start_step=0 cuts at once."
            )

    def _is_untrained(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> bool:
        assert self._calibrator is not None
        if any(map(is_lazy, pl_module.parameters())):
            return True
        with self._calibrator.data.batches(untrained.SAMPLES) as batches:
            first = untrained.first_batches(batches)
        return on_rank_zero(trainer, lambda: untrained.is_untrained(trainer, first))

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._waits_for_epoch:
            self.pruner.start_step, self._waits_for_epoch = min(self.pruner.start_step, trainer.global_step), False

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        start = [self.pruner.start_step, self._waits_for_epoch] if self._has_start else None
        return state and {**state, "start": start}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if self.start_step is None and state_dict.get("start"):
            (self.pruner.start_step, self._waits_for_epoch), self._has_start = state_dict["start"], True
        if self._staged and self._staged.dense_score is None:
            self._scoreboard.has_dense = False

    # The stages of `max_drop`.

    @property
    def _staged(self) -> StagedPruner | None:
        return self.pruner if isinstance(self.pruner, StagedPruner) else None

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._staged and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            if self._staged.dense_score is None and self.history:
                raise ConfigError(
                    "This run resumes a model that was pruned without max_drop, so the dense model's score is not "
                    "known. Start from the dense model, or use load_pruned to measure the drop from this one."
                )
            if not trainer.enable_validation:
                self._check_monitor(None)
            if validations_after(trainer, 0) == 0 and not trainer.global_step:
                raise ConfigError(
                    "The run ends before its first validation, so max_drop can accept no cut. Train longer."
                )
        self._has_checked_monitor = self._has_ended = False
        super().on_train_start(trainer, pl_module)

    def _check_monitor(self, scores: Scores | None) -> None:
        if scores is None:
            raise ConfigError(
                f"max_drop needs the dense model's {self.monitor!r}, and it could not be validated. Give the module a "
                "validation_step that runs before training, and the fit a validation loader that can be read twice."
            )
        if self.monitor not in scores.metrics:
            raise ConfigError(
                f"monitor={self.monitor!r} is not logged during validation. "
                f"The metrics that are: {listing(list(map(repr, scores.metrics)), 20) or 'none'}."
            )

    def _on_dense_scores(self, trainer: pl.Trainer, scores: Scores | None) -> None:
        super()._on_dense_scores(trainer, scores)
        self._judge(trainer, scores)

    def _on_validated(self, trainer: pl.Trainer, scores: Scores) -> None:
        super()._on_validated(trainer, scores)
        if self._scoreboard.has_dense:  # until then the model is learning its task
            self._judge(trainer, scores)

    def _judge(self, trainer: pl.Trainer, scores: Scores | None) -> None:
        if self._staged and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._check_monitor(scores)
            assert scores is not None
            assert scores.weights is not None
            self._staged.validated(scores.step, scores.metrics, scores.weights, Plan.of(trainer.lightning_module))

    def _is_due_ahead(self, trainer: pl.Trainer) -> bool:
        if self._staged:
            self._staged.validations_left = validations_after(trainer, trainer.global_step)
        return super()._is_due_ahead(trainer)

    def _score_cut(self, trainer: pl.Trainer) -> None:
        if not self._staged:  # a stage is judged once it has recovered
            super()._score_cut(trainer)

    def _may_stop_early(self) -> bool:
        """EarlyStopping may end a stage that does not recover."""
        return self.done or bool(self._staged and not self._staged.has_recovered)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """A fit that is resumed with no step left calls no hook of training, and may hold a stage that was rejected."""
        if self._staged and self._staged.best and not self._has_ended:
            self.on_train_end(trainer, pl_module)
        self._has_ended = False

    def _final_scores(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> Scores | None:
        self._has_ended = True
        if not (pruner := self._staged):
            return super()._final_scores(trainer, pl_module)
        if (best := pruner.best) is None:
            return None
        is_earlier = (best.step, best.share) != (trainer.global_step, pruner.share())
        with uninterrupted():
            if is_earlier:
                restore_stage(trainer, best)
                pruner.after_restore(trainer.global_step)
                if self._tracker:
                    self._tracker.copies.after_restore()
            self.plan = Plan.of(pl_module, self.plan.input_shapes)
        if is_earlier:
            self.verdict.moved = self.verdict.agreement = None  # they are the rejected stage's
            for callback in callbacks_of(trainer, PrunekitCallback):
                callback.on_restore(trainer, pl_module, best.step)
        self._show_progress(trainer)
        save_as_best(trainer, best)
        if best.share == 1 and trainer.is_global_zero:
            warn(
                f"No pruned model kept {self.monitor!r} within max_drop={self.max_drop:g} of the dense model's "
                f"{pruner.dense_score:g}, so the module is the dense model. Train for longer, validate more often, "
                "add DistillationCallback(), or raise max_drop."
            )
        return Scores(best.step, best.metrics, self.verdict.samples)
