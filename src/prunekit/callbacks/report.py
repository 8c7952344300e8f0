"""Reporting what a module costs, dense against pruned."""

import tempfile
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from prunekit.callbacks.distillation import DistillationCallback
from prunekit.callbacks.pruning import PruningCallback
from prunekit.callbacks.restore import RestorePrunedCallback
from prunekit.checkpoint.plan import Plan
from prunekit.checkpoint.versions import VERSION, check_version
from prunekit.cost.counting import measure
from prunekit.errors import ConfigError, PrunekitError, warn
from prunekit.graph.program import Program
from prunekit.report import Report, compare, save, table
from prunekit.report.measuring import one_sample
from prunekit.report.record import Figures, Point, frozen_among, mark, scalar_metrics
from prunekit.surgery.cut import Cut
from prunekit.trainer.distributed import on_rank_zero
from prunekit.trainer.dry_step import inert_copy
from prunekit.trainer.step_tracing import MOST_TRACED_STEPS, StepTracer
from prunekit.utils.hooks import wrap_method
from prunekit.utils.model_copies import working_copy

_STEPS = {"fit": "training_step", "validate": "validation_step", "test": "test_step"}


class FLOPsReportCallback(RestorePrunedCallback):
    """Reports MACs, FLOPs, parameters and activations for one sample, dense against pruned.

    The Trainer's loggers get them as `cost/...` at the first step, after each cut and at the end. A table by layer is
    printed after `fit`, `validate` and `test`.

    >>> trainer = pl.Trainer(callbacks=[FLOPsReportCallback()], logger=False)

    Args:
        example_input: The input to measure on; by default the pruner's, or else the first sample of the first batch.
        dirpath: A folder for `report.json` and `report.html`.
        latency: Also time the dense and the pruned model, at the end.

    Attributes:
        report: The last run's figures, on rank 0.
    """

    def __init__(self, *, example_input: Any = None, dirpath: str | Path | None = None, latency: bool = False) -> None:
        super().__init__()
        self.example_input, self.dirpath, self.latency = example_input, dirpath, latency
        self._last_module: weakref.ref[pl.LightningModule] | None = None
        self._watch = ExitStack()
        self._end_run()
        self._forget()

    def _forget(self) -> None:
        self.report: Report | None = None
        self._timeline: list[Point] = []
        self._input_shapes: list[list[int]] = []

    def _end_run(self) -> None:
        self._watch.close()
        self._watcher: StepTracer | None = None
        self._steps_to_watch = self._first_step = 0
        self._pruned_before = 1.0
        self._program: Program | None = None
        self._running: Report | None = None

    def _on_weights_replaced(self) -> None:
        self._forget()

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if self._last_module and self._last_module() is not pl_module:
            self._forget()
            self.plan = Plan()
        self._last_module = weakref.ref(pl_module)
        super().setup(trainer, pl_module, stage)
        self._cleanup.callback(self._end_run)
        if stage in _STEPS:
            on_rank_zero(trainer, self._check_folder)

    def _check_folder(self) -> None:
        if self.dirpath is not None:
            try:
                Path(self.dirpath).mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self.dirpath).close()
            except OSError as error:
                raise ConfigError(
                    f"The report cannot be written to {self.dirpath}: {error.strerror}. Give dirpath another folder."
                ) from error

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._timeline = [point for point in self._timeline if point.step <= trainer.global_step]
        self._first_step, self._pruned_before = trainer.global_step, _pruners_share(trainer)
        self._steps_to_watch = MOST_TRACED_STEPS
        self._start(trainer, pl_module, "fit")

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.state.fn == "validate":
            self._start(trainer, pl_module, "validate")

    def on_test_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._start(trainer, pl_module, "test")

    def _start(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self.report = None
        if not trainer.is_global_zero:
            return
        pruner = _pruner(trainer)
        self._watcher = pruner.watcher if pruner else None
        if self._watcher:
            return
        self._watcher = watcher = StepTracer(pl_module)

        def watched(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if watcher.paths:
                return step(*args, **kwargs)
            with watcher.watching(_STEPS[stage], args[0] if args else None):
                return step(*args, **kwargs)

        # Around the strategy's call, so that the watch ends inside whatever other callbacks hold open for the batch.
        self._watch.callback(wrap_method(trainer.strategy, _STEPS[stage], watched))

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *args: Any) -> None:
        if self._steps_to_watch:
            self._steps_to_watch -= 1
            if on_rank_zero(trainer, lambda: self._measure_first(trainer, pl_module)):
                self._steps_to_watch = 0
            if not self._steps_to_watch:
                self._watch.close()
                self._watcher = None

    def _measure_first(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> bool:
        """Choose what to measure from the watched step. False while that has shown no layer."""
        if self._running or not self._watcher:
            return self._running is not None
        pruner = _pruner(trainer)
        example = pruner.example_input if pruner and self.example_input is None else self.example_input
        watcher = StepTracer(pl_module, example)
        watcher.paths = self._watcher.paths
        if not (programs := watcher.cost_programs()):
            return False
        self._watch.close()
        # The first batch of a resumed run may have another size than the one that the budget was set on.
        shapes = (pruner and pruner.plan.input_shapes) or self._input_shapes or self.plan.input_shapes
        self._program = one_sample(inert_copy(pl_module), programs, shapes if example is None else ())
        self._running = report = compare(inert_copy(pl_module), self._program)
        self._input_shapes = report.input_shapes
        if trainer.state.fn == "fit":
            cut_since = _pruners_share(trainer) / self._pruned_before  # the first step may have ended with a cut
            if not self._timeline or self._timeline[-1].step < self._first_step:
                mark(self._timeline, self._first_step, min(1.0, round(report.kept() / cut_since, 9)))
            if cut_since == 1:
                _log(trainer, report)
        return True

    def on_cut(self, trainer: pl.Trainer, pl_module: pl.LightningModule, cut: Cut) -> None:
        self._measure_first(trainer, pl_module)
        if not (self._running and self._program):
            return
        pruner, figures = _pruner(trainer), self._running.pruned
        if pruner and pruner.analysis and self.example_input is None:
            costs, counts = pruner.analysis.costs, pruner.analysis.counts()  # priced from the widths, with no run
            flops, params, activations = (round(costs[name](counts)) for name in ("flops", "params", "activations"))
        else:
            cost = measure(working_copy(inert_copy(pl_module)), [self._program])[0]
            flops, params, activations = cost.flops, cost.params, cost.activations
        figures.macs, figures.flops, figures.params, figures.activations = flops // 2, flops, params, activations
        mark(self._timeline, trainer.global_step, self._running.kept())
        _log(trainer, self._running)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.state.fn == "validate":
            self._finish(trainer, pl_module)
        elif not trainer.sanity_checking:
            metrics = _evaluation_metrics(trainer)  # on every rank: reading them may reduce them
            if self._running:
                mark(self._timeline, trainer.global_step, self._running.kept(), metrics)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._finish(trainer, pl_module)

    def on_test_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._finish(trainer, pl_module)

    def _finish(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        metrics = {} if trainer.state.fn == "fit" else scalar_metrics(trainer.callback_metrics)
        self._watch.close()
        if trainer.is_global_zero:
            try:
                self._write(trainer, pl_module, metrics)
            except (PrunekitError, OSError) as error:  # a finished run is worth more than its report
                warn(f"The FLOPs report could not be made: {error}")
        trainer.strategy.barrier()

    def _write(self, trainer: pl.Trainer, pl_module: pl.LightningModule, metrics: Mapping[str, float]) -> None:
        self._measure_first(trainer, pl_module)
        if not self._program:
            raise ConfigError("no step ran a convolution or linear layer of this module. Give an example_input.")
        report = compare(inert_copy(pl_module), self._program, latency=self.latency)
        mark(self._timeline, trainer.global_step, report.kept(), metrics)
        report.timeline = [Point(**asdict(point)) for point in self._timeline]
        report.pruned.metrics = dict(self._timeline[-1].metrics)
        dense = [point.metrics for point in self._timeline if point.flops_kept == 1 and point.metrics]
        report.dense.metrics = dict(report.pruned.metrics if report.kept() == 1 else dense[-1] if dense else {})
        if (pruner := _pruner(trainer)) and pruner.analysis:
            report.frozen = frozen_among(pruner.analysis.groups)
        self.report = report
        # After the progress bar has closed.
        self._cleanup.callback(print, table(report))
        _log(trainer, report)
        if self.dirpath is not None:
            save(report, Path(self.dirpath, "report.html"))

    def on_save_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: Any) -> None:
        if _pruner(trainer) is None:  # a pruner knows the input shapes better
            super().on_save_checkpoint(trainer, pl_module, checkpoint)

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "input_shapes": self._input_shapes,
            "timeline": [asdict(point) for point in self._timeline],
            "report": self.report and self.report.to_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict.get("version"), VERSION, "The checkpoint's state of FLOPsReportCallback")
        self._input_shapes = state_dict["input_shapes"]
        self._timeline = [Point(**point) for point in state_dict["timeline"]]
        self.report = state_dict["report"] and Report.from_dict(state_dict["report"])

    def __getstate__(self) -> dict[str, Any]:
        live = {"_last_module": None, "_watch": ExitStack(), "_watcher": None, "_program": None}
        return {**super().__getstate__(), **live}


def _pruner(trainer: Any) -> PruningCallback | None:
    return next((callback for callback in trainer.callbacks if isinstance(callback, PruningCallback)), None)


def _evaluation_metrics(trainer: Any) -> dict[str, float]:
    terms = {name for other in trainer.callbacks if isinstance(other, DistillationCallback) for name in other.names}
    return {name: value for name, value in scalar_metrics(trainer.callback_metrics).items() if name not in terms}


def _pruners_share(trainer: pl.Trainer) -> float:
    pruner = _pruner(trainer)
    return pruner.analysis.share("flops") if pruner and pruner.analysis else 1.0


def _log(trainer: pl.Trainer, report: Report) -> None:
    logged: dict[str, float] = {}
    for name in asdict(Figures()):
        logged[f"cost/{name}"] = float(getattr(report.pruned, name))
        logged[f"cost/dense_{name}"] = float(getattr(report.dense, name))
        logged[f"cost/{name}_kept"] = report.kept(name)
    if report.dense.latency_ms and report.pruned.latency_ms:
        logged |= {"cost/latency_ms": report.pruned.latency_ms[0], "cost/dense_latency_ms": report.dense.latency_ms[0]}
    for logger in trainer.loggers:
        logger.log_metrics(logged, step=trainer.global_step)
