"""LASSO pruning with reconstruction during `fit`."""

from collections.abc import Sequence
from typing import Any

import pytorch_lightning as pl

from prunekit.analysis import Analysis
from prunekit.callbacks.pruning import PruningCallback, total_steps
from prunekit.errors import ConfigError
from prunekit.pruning.lasso import LassoOptions, lasso
from prunekit.trainer.calibration import Calibrator
from prunekit.trainer.other_callbacks import averaged_copies
from prunekit.utils.options import check_whole


class LassoPruningCallback(PruningCallback):
    """Chooses channels by LASSO and refits the next layers by least squares, in one cut; the rest of `fit` fine-tunes.

    >>> trainer = pl.Trainer(max_epochs=9, callbacks=[LassoPruningCallback(prune_ratio=0.3)], logger=False)

    Args:
        prune_ratio: The share of its channels that every prunable group loses. Give this or `keep`.
        keep: The share of the cost that remains.
        resource: What `keep` counts: "flops", "params" or "activations".
        samples: Training samples to calibrate on, over all ranks; an epoch if that has fewer.
        positions: Output positions that each layer takes from each sample.
        refine: After LASSO, swap kept and dropped channels while the refit improves. False is the paper's method.
        start_step: The cut follows this optimizer step, counted from 0.
        round_to: Pruned widths are rounded down to multiples of this, which hardware runs faster.
        exclude: Globs on module paths. These modules keep their input and output widths.
        example_input: The input on which cost is measured; by default the first sample of the first batch.
        calibration_data: Batches like the training ones, to calibrate on in their place.
    """

    def __init__(
        self,
        *,
        prune_ratio: float | None = None,
        keep: float | None = None,
        resource: str = "flops",
        samples: int = 5000,
        positions: int = 10,
        refine: bool = True,
        start_step: int = 0,
        round_to: int = 8,
        exclude: Sequence[str] = (),
        example_input: Any = None,
        calibration_data: Any = None,
    ) -> None:
        self.options = LassoOptions(prune_ratio, keep, resource, round_to, samples, positions, refine)
        check_whole("start_step", start_step, least=0)
        self.calibration_data = calibration_data
        super().__init__(resource=resource, start_step=start_step, exclude=exclude, example_input=example_input)

    def _reset(self) -> None:
        super()._reset()
        self._is_due = False

    def _on_analysis(self, trainer: pl.Trainer, pl_module: pl.LightningModule, analysis: Analysis) -> None:
        self.options.settle(analysis)
        self.done = self.options.is_met(analysis)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self.analysis is not None:
            self._show_progress(trainer)
        if self.done:
            return
        if (steps := total_steps(trainer)) is not None and steps <= self.start_step:
            raise ConfigError(
                f"The run has {steps} optimizer steps, and with "
                f"start_step={self.start_step} the cut needs {self.start_step + 1}. Train for longer, or lower it."
            )
        self._calibrate_with(Calibrator(trainer, "give calibration_data", self.calibration_data))
        if self.analysis is not None:
            self.options.settle(self.analysis)
            if self._is_due:  # the checkpoint was written as a calibration failed
                self._prune(trainer, pl_module)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        if self.analysis and not self.done and trainer.global_step > max(self._step_before, self.start_step):
            self._prune(trainer, pl_module)

    def _prune(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        assert self._calibrator is not None
        assert self.analysis is not None
        self._is_due = True
        progress = trainer.is_global_zero and trainer.progress_bar_callback is not None
        with self._calibrator.collect(samples=self.options.samples) as calibration:
            result = lasso(self.analysis, self.options, calibration, progress=progress)
        self._cut(trainer, pl_module, result.units)
        result.write(pl_module, averaged_copies(trainer))
        self.done, self._is_due = True, False

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return state and {**state, "is_due": self._is_due}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        assert self.analysis is not None
        self.done, self._is_due = self.options.is_met(self.analysis), state_dict["is_due"]
