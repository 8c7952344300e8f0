"""Reporting what a module costs, dense against pruned."""

import weakref
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from prunekit.callbacks.pruning import PruningCallback
from prunekit.callbacks.restore import RestorePrunedCallback
from prunekit.checkpoint.plan import Plan
from prunekit.checkpoint.versions import VERSION, check_version
from prunekit.errors import ConfigError, PrunekitError, warn
from prunekit.report import Report, save, table
from prunekit.report.groups import frozen_among, layer_limits
from prunekit.report.history import History, scalar_metrics
from prunekit.report.verdict import Verdict
from prunekit.surgery.cut import Cut
from prunekit.trainer.distributed import on_rank_zero
from prunekit.trainer.measuring.cost_meter import CostMeter
from prunekit.trainer.measuring.validation import Evaluation, Scores
from prunekit.trainer.other_callbacks import callbacks_of, monitored
from prunekit.trainer.tracking.steps import MOST_TRACED_STEPS
from prunekit.utils.files import check_writable, join
from prunekit.utils.log import show

_STEPS = {"fit": "training_step", "validate": "validation_step", "test": "test_step"}


class FLOPsReportCallback(RestorePrunedCallback):
    """Reports whether pruning was worth it: cost, metrics and size, dense against pruned.

    The Trainer's loggers get the costs as `cost/...` at the first step, after each cut and at the end. A table by layer
    is printed after `fit`, `validate` and `test`. Beside a pruner, the report holds its verdict.

    >>> trainer = pl.Trainer(callbacks=[FLOPsReportCallback()], logger=False)

    Args:
        example_input: The input to measure on; by default the pruner's, or else the first sample of the first batch.
        dirpath: A folder, or its URL, for `report.json` and `report.html`.
        latency: Also time the dense and the pruned model, at the end.

    Attributes:
        report: The last run's figures, on rank 0.
    """

    def __init__(self, *, example_input: Any = None, dirpath: str | Path | None = None, latency: bool = False) -> None:
        super().__init__()
        self.example_input, self.dirpath, self.latency = example_input, dirpath, latency
        self._last_module: weakref.ref[pl.LightningModule] | None = None
        self._meter: CostMeter | None = None  # on rank 0
        self._end_run()
        self._on_weights_replaced()

    def _on_weights_replaced(self) -> None:
        self.report: Report | None = None
        self._history = History()
        self._input_shapes: list[list[int]] = []

    def _end_run(self) -> None:
        if self._meter:
            self._meter.stop_tracing()
        self._meter = None
        self._evaluation: Evaluation | None = None
        self._steps_to_trace = self._first_step = 0
        self._share_before = 1.0

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if self._last_module and self._last_module() is not pl_module:
            self._on_weights_replaced()
            self.plan = Plan()
        self._last_module = weakref.ref(pl_module)
        super().setup(trainer, pl_module, stage)
        self._cleanup.callback(self._end_run)
        if stage in _STEPS and self.dirpath is not None:
            on_rank_zero(trainer, lambda: _check_folder(self.dirpath))

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._history.rewind(trainer.global_step)
        self._history.monitor = next(iter(monitored(trainer)), None)
        self._first_step, self._steps_to_trace = trainer.global_step, MOST_TRACED_STEPS
        self._share_before = _pruners_share(trainer)
        self._start(trainer, "fit")

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._evaluation = Evaluation(trainer)
        if trainer.state.fn == "validate":
            self._start(trainer, "validate")

    def on_test_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._evaluation = Evaluation(trainer)
        self._start(trainer, "test")

    def _start(self, trainer: pl.Trainer, stage: str) -> None:
        self.report = None
        if trainer.is_global_zero:
            pruning = _pruning(trainer)
            self._meter = CostMeter(trainer, _STEPS[stage], pruning.tracer if pruning else None)

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *args: Any) -> None:
        if self._steps_to_trace:
            self._steps_to_trace -= 1
            if on_rank_zero(trainer, lambda: self._running(trainer) is not None):
                self._steps_to_trace = 0
            if self._meter and not self._steps_to_trace:
                self._meter.stop_tracing()

    def _running(self, trainer: pl.Trainer) -> Report | None:
        """The totals so far, measured at the first call. None off rank 0, and until a step has run a layer."""
        if self._meter is None or self._meter.running:
            return self._meter.running if self._meter else None
        pruning = _pruning(trainer)
        example = pruning.example_input if pruning and self.example_input is None else self.example_input
        # The first batch of a resumed run may have another size than the one that the budget was set on.
        shapes = (pruning and pruning.plan.input_shapes) or self._input_shapes or self.plan.input_shapes
        if running := self._meter.start(example, shapes):
            self._input_shapes = running.input_shapes
            if trainer.state.fn == "fit":
                self._mark_start(trainer, running)
        return running

    def _mark_start(self, trainer: pl.Trainer, running: Report) -> None:
        cut_since = _pruners_share(trainer) / self._share_before  # the first step may have ended with a cut
        timeline = self._history.timeline
        if not timeline or timeline[-1].step < self._first_step:
            self._history.mark(self._first_step, min(1.0, round(running.kept() / cut_since, 9)))
        if cut_since == 1:
            _log(trainer, running)

    def on_cut(self, trainer: pl.Trainer, pl_module: pl.LightningModule, cut: Cut) -> None:
        if self._meter and (running := self._running(trainer)):
            pruning = _pruning(trainer)
            self._meter.update(pruning.analysis if pruning and self.example_input is None else None)
            self._history.mark(trainer.global_step, running.kept())
            self._note_limits(trainer)
            _log(trainer, running)

    def on_restore(self, trainer: pl.Trainer, pl_module: pl.LightningModule, step: int) -> None:
        if self._meter and (running := self._running(trainer)):
            self._meter.update(None)
            self._history.mark_restore(trainer.global_step, running.kept(), validated_at=step)
            self._note_limits(trainer)

    def _note_limits(self, trainer: pl.Trainer) -> None:
        if (pruning := _pruning(trainer)) and pruning.analysis:
            self._history.limits = layer_limits(pruning.analysis, pruning.pruner.budget.floors(pruning.analysis))

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        metrics = self._evaluated(trainer)
        if trainer.state.fn == "validate":
            self._finish(trainer, metrics)
        elif not trainer.sanity_checking and self._meter and self._meter.running:
            self._history.mark(trainer.global_step, self._meter.running.kept(), metrics)

    def on_scored(self, trainer: pl.Trainer, pl_module: pl.LightningModule, scores: Scores) -> None:
        metrics, plan = scalar_metrics(scores.metrics, self._history.monitor), Plan.of(pl_module)
        if plan.from_dense and plan.is_empty:
            self._history.set_baseline(scores.step, metrics)
        elif self._meter and self._meter.running:
            self._history.mark(scores.step, self._meter.running.kept(), metrics)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if _pruning(trainer) is None:
            self._finish(trainer, {})

    def on_verdict(self, trainer: pl.Trainer, pl_module: pl.LightningModule, verdict: Verdict | None) -> None:
        self._history.verdict = verdict
        self._finish(trainer, {})

    def on_test_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._finish(trainer, self._evaluated(trainer))

    def _evaluated(self, trainer: pl.Trainer) -> dict[str, float]:
        logged = self._evaluation.scores().metrics if self._evaluation else {}
        return scalar_metrics(logged, next(iter(monitored(trainer)), None))

    def _finish(self, trainer: pl.Trainer, metrics: dict[str, float]) -> None:
        if self._meter:
            self._write(trainer, metrics)
        trainer.strategy.barrier()

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """By now the progress bar has gone, and a pruner's verdict is still to come."""
        if self._meter and self.report:
            show(table(self.report))

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage != "fit":
            self.on_fit_end(trainer, pl_module)
        super().teardown(trainer, pl_module, stage)

    def _write(self, trainer: pl.Trainer, metrics: dict[str, float]) -> None:
        assert self._meter is not None
        try:
            self._running(trainer)
            self._meter.stop_tracing()
            report = self._meter.compare(latency=self.latency)
            self._note_limits(trainer)
            self._history.conclude(report, trainer.global_step, metrics)
            if (pruning := _pruning(trainer)) and pruning.analysis:
                report.frozen = frozen_among(pruning.analysis.groups)
            self.report = report
            _log(trainer, report)
            if self.dirpath is not None:
                save(report, join(self.dirpath, "report.html"))
        except (PrunekitError, OSError) as error:  # a finished run is worth more than its report
            warn(f"The FLOPs report could not be made: {error}")

    def on_save_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: Any) -> None:
        if _pruning(trainer) is None:  # a pruner knows the input shapes better
            super().on_save_checkpoint(trainer, pl_module, checkpoint)

    def state_dict(self) -> dict[str, Any]:
        report = self.report and self.report.to_dict()
        return {"version": VERSION, "input_shapes": self._input_shapes, "report": report, **self._history.to_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict.get("version"), VERSION, "The checkpoint's state of FLOPsReportCallback")
        self._input_shapes, self._history = state_dict["input_shapes"], History.from_dict(state_dict)
        self.report = state_dict["report"] and Report.from_dict(state_dict["report"])

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_last_module": None, "_meter": None, "_evaluation": None}


def _pruning(trainer: pl.Trainer) -> PruningCallback | None:
    return next(iter(callbacks_of(trainer, PruningCallback)), None)


def _pruners_share(trainer: pl.Trainer) -> float:
    """The share of the FLOPs that is left of the model as the pruner traced it."""
    analysis = (pruning := _pruning(trainer)) and pruning.analysis
    if not analysis:
        return 1.0
    return analysis.share("flops") / analysis.share("flops", analysis.graph.counts(analysis.graph.all_alive()))


def _check_folder(folder: Any) -> None:
    try:
        check_writable(folder)
    except OSError as error:
        reason = error.strerror or error
        raise ConfigError(
            f"The report cannot be written to {folder}: {reason}. Give dirpath another folder."
        ) from error


def _log(trainer: pl.Trainer, report: Report) -> None:
    for logger in trainer.loggers:
        logger.log_metrics(report.logged(), step=trainer.global_step)
