"""What the pruning callbacks share: getting the groups from real steps, and cutting inside a running Trainer."""

import math
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from prunekit.analysis import Analysis
from prunekit.analysis.state import from_state, to_state
from prunekit.callbacks.base import PrunekitCallback
from prunekit.callbacks.restore import RestorePrunedCallback
from prunekit.checkpoint.plan import Plan
from prunekit.checkpoint.versions import VERSION, check_version
from prunekit.errors import PrunekitError, UnsupportedError, warn
from prunekit.graph.groups import Units
from prunekit.pruning.budget import NOUNS
from prunekit.surgery import shrink
from prunekit.trainer.calibration import Calibrator
from prunekit.trainer.distributed import on_rank_zero, outside_ddp
from prunekit.trainer.other_callbacks import averaged_copies, early_stopping_waits, forget_best_scores
from prunekit.trainer.step_tracing import MOST_TRACED_STEPS, StepTracer
from prunekit.utils.options import as_patterns


class PruningCallback(RestorePrunedCallback):
    """Base of the pruners. A subclass checks the analysis, calls `_cut` between steps, and sets `done`.

    Attributes:
        plan: What the module has kept so far.
        analysis: The groups and their costs, from the first training step on.
        done: Whether pruning is over.
        history: `(optimizer step, share of the cost left)` after each cut.
    """

    def __init__(self, *, resource: str, start_step: int, exclude: Iterable[str], example_input: Any) -> None:
        super().__init__()
        self.resource, self.start_step = resource, start_step
        self.exclude, self.example_input = as_patterns("exclude", exclude), example_input
        self._last_module: weakref.ref[pl.LightningModule] | None = None
        self._watcher: StepTracer | None = None
        self._this_batch = ExitStack()
        self._buffers_before: list[tuple[Tensor, Tensor]] = []
        self._is_watched, self._step_before = False, 0
        self._calibrator: Calibrator | None = None
        self._reset()

    @property
    def watcher(self) -> StepTracer | None:
        """While the first steps are being watched: a second watch of the same steps is not needed."""
        return self._watcher

    def _on_analysis(self, trainer: pl.Trainer, pl_module: pl.LightningModule, analysis: Analysis) -> None:
        """Called on every rank ahead of the first backward, and again if a later step shows more layers."""
        raise NotImplementedError

    def _reset(self) -> None:
        self.analysis: Analysis | None = None
        self.history: list[tuple[int, float]] = []
        self.done = False
        self._watched_steps = 0

    def _on_weights_replaced(self) -> None:
        self._reset()

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        goes_on = self._last_module and self._last_module() is pl_module and self.plan.kept == Plan.of(pl_module).kept
        if stage == "fit":
            if sum(isinstance(callback, PruningCallback) for callback in self._callbacks(trainer)) > 1:
                raise UnsupportedError("A fit takes one pruning callback. Prune with each in a fit of its own.")
            if not (goes_on and trainer.global_step):
                self._reset()
            self._last_module = weakref.ref(pl_module)
        super().setup(trainer, pl_module, stage)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not self.done and any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in trainer.optimizers):
            raise UnsupportedError("LBFGS keeps a flat history that cannot be cut. Prune with SGD, Adam or AdamW.")
        self._cleanup.enter_context(early_stopping_waits(trainer, until=lambda: self.done))
        self._cleanup.callback(self._stop_watching)
        if self.analysis is None:
            self._watcher = StepTracer(pl_module, self.example_input, self.exclude)

    def _calibrate_with(self, calibrator: Calibrator) -> None:
        """Show it each step until the run ends."""
        self._calibrator = calibrator
        self._cleanup.callback(setattr, self, "_calibrator", None)
        self._cleanup.callback(calibrator.close)

    def _stop_watching(self) -> None:
        self._this_batch.close()
        self._watcher, self._buffers_before, self._is_watched = None, [], False

    def on_validation_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._watcher and trainer.sanity_checking and trainer.is_global_zero and batch_idx == 0:
            self._this_batch.enter_context(self._watcher.watching("validation_step", batch))

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._this_batch.close()

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._this_batch.close()
        self._is_watched = bool(self._watcher) and (self.analysis is None or trainer.global_step >= self.start_step)
        self._step_before = trainer.global_step
        if self.analysis is None:
            self._buffers_before = [(buffer, buffer.clone()) for buffer in pl_module.buffers() if not is_lazy(buffer)]
        watcher = self._watcher if self._is_watched and trainer.is_global_zero else None
        if watcher:
            self._this_batch.enter_context(watcher.watching("training_step", batch))
        if self._calibrator and not self.done:
            self._calibrator.before_step(batch, watcher)

    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Tensor) -> None:
        if not (self._watcher and self._is_watched):
            return
        self._is_watched = False
        self._watched_steps += 1
        watcher = self._watcher
        is_due = watcher.has_news or self.analysis is None
        try:
            if analysis := on_rank_zero(trainer, watcher.analyse if is_due else lambda: None):
                self._on_analysis(trainer, pl_module, analysis)
                self.analysis = analysis
                self.plan = Plan.of(pl_module, analysis.input_shapes)
                self._show_progress(trainer)
        except PrunekitError:
            with torch.no_grad():  # the first forward has moved the BatchNorm statistics
                for buffer, before in self._buffers_before:
                    buffer.copy_(before)
            raise
        finally:
            self._buffers_before = []

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._calibrator:
            self._calibrator.after_step()
        self._this_batch.close()
        if self.analysis is None:
            if not pl_module.automatic_optimization and trainer.global_step > self._step_before:
                raise UnsupportedError("Pruning needs `self.manual_backward(loss)` in place of `loss.backward()`.")
        elif not self.analysis.graph.unseen or self._watched_steps >= MOST_TRACED_STEPS:
            self._stop_watching()

    def _cut(self, trainer: pl.Trainer, pl_module: pl.LightningModule, units: Units) -> None:
        """Remove units from the module and everything that mirrors it. Call it on every rank, between two steps."""
        assert self.analysis is not None
        self._stop_watching()
        with outside_ddp(trainer):
            cut = self.analysis.remove(pl_module, units, trainer.optimizers)
        for copy in averaged_copies(trainer):
            shrink(copy, cut.kept)
        forget_best_scores(trainer)
        self.plan = Plan.of(pl_module, self.analysis.input_shapes)
        self.history.append((trainer.global_step, self.analysis.share(self.resource)))
        self._show_progress(trainer)
        for callback in self._callbacks(trainer):
            if isinstance(callback, PrunekitCallback):
                callback.on_cut(trainer, pl_module, cut)

    def _show_progress(self, trainer: pl.Trainer) -> None:
        assert self.analysis is not None
        share = self.analysis.share(self.resource)
        trainer.progress_bar_metrics[f"{self.resource}_kept"] = share
        for logger in trainer.loggers:
            logger.log_metrics({f"pruning/{self.resource}_kept": share}, step=trainer.global_step)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not self.done and trainer.is_global_zero:
            share = self.analysis.share(self.resource) if self.analysis else 1.0
            warn(
                f"The run stopped at step {trainer.global_step}, before the budget was met: the model keeps "
                f"{share:.1%} of its {NOUNS[self.resource]}. Resume from a checkpoint to finish pruning."
            )

    def state_dict(self) -> dict[str, Any]:
        if self.analysis is None:
            return {}
        progress = {"resource": self.resource, "history": list(self.history)}
        return {"version": VERSION, "analysis": to_state(self.analysis), **progress}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict.get("version"), VERSION, f"The checkpoint's state of {type(self).__name__}")
        self.analysis, self.history = from_state(state_dict["analysis"]), list(state_dict["history"])

    @staticmethod
    def _callbacks(trainer: Any) -> list[Any]:
        return trainer.callbacks

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_last_module": None}


def total_steps(trainer: pl.Trainer) -> int | None:
    """The `global_step` at which the run ends, if that is known. Each optimizer's step counts as one."""
    steps = trainer.estimated_stepping_batches * max(1, len(trainer.optimizers))
    if steps < 0 or not math.isfinite(steps):
        return None
    return int(min(steps, trainer.max_steps) if trainer.max_steps > 0 else steps)
