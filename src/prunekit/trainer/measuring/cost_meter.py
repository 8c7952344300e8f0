"""Measuring what a LightningModule costs during a run, on what its first step shows it to compute."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import pytorch_lightning as pl

from prunekit.analysis import Analysis
from prunekit.cost.counting import measure
from prunekit.errors import ConfigError
from prunekit.program import Program
from prunekit.report import Report, compare
from prunekit.report.measuring import one_sample
from prunekit.trainer.dry_run import inert_copy
from prunekit.trainer.tracking.steps import StepTracer
from prunekit.utils.hooks import wrap_method
from prunekit.utils.model_copies import working_copy


class CostMeter:
    """Traces the calls of `method` until one runs a layer, unless it is given a pruner's `tracer` of the same steps.

    Attributes:
        running: The totals so far, once `start` has succeeded.
    """

    def __init__(self, trainer: pl.Trainer, method: str, tracer: StepTracer | None) -> None:
        self.module = trainer.lightning_module
        self.running: Report | None = None
        self._program: Program | None = None
        self._tracing = ExitStack()
        self._tracer: StepTracer | None = tracer or self._trace(trainer, method)

    def _trace(self, trainer: pl.Trainer, method: str) -> StepTracer:
        tracer = StepTracer(self.module)

        def traced(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if tracer.paths:
                return step(*args, **kwargs)
            with tracer.watching(method, args[0] if args else None):
                return step(*args, **kwargs)

        # Around the strategy's call, so that the trace ends inside whatever other callbacks hold open for the batch.
        self._tracing.callback(wrap_method(trainer.strategy, method, traced))
        return tracer

    def stop_tracing(self) -> None:
        self._tracing.close()
        self._tracer = None

    def start(self, example_input: Any, shapes: Sequence[Sequence[int]]) -> Report | None:
        """Choose the input to measure on, and measure. None while no traced step has run a layer.

        Without an example, that input is a sample of the traced step, at `shapes` if they are known.
        """
        if self._tracer is None:
            return None
        on_example = StepTracer(self.module, example_input)
        on_example.paths = self._tracer.paths
        if not (programs := on_example.cost_programs()):
            return None
        self.stop_tracing()
        self._program = one_sample(inert_copy(self.module), programs, shapes if example_input is None else ())
        self.running = self.compare()
        return self.running

    def update(self, analysis: Analysis | None) -> None:
        """Follow a change of widths. A pruner's `analysis` of the same input gives the costs with no run."""
        assert self.running is not None
        assert self._program is not None
        if analysis:
            flops, params, activations = (round(analysis.cost(n)) for n in ("flops", "params", "activations"))
        else:
            cost = measure(working_copy(inert_copy(self.module)), [self._program])[0]
            flops, params, activations = cost.flops, cost.params, cost.activations
        figures = self.running.pruned
        figures.macs, figures.flops, figures.params, figures.activations = flops // 2, flops, params, activations

    def compare(self, *, latency: bool = False) -> Report:
        if self._program is None:
            raise ConfigError("no step ran a convolution or linear layer of this module. Give an example_input.")
        return compare(inert_copy(self.module), self._program, latency=latency)
