"""Keeping a pruner's analysis true to what a LightningModule really runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from prunekit.errors import PrunekitError
from prunekit.pruning.pruner import Pruner
from prunekit.pruning.reconstruction import Repair
from prunekit.trainer.distributed import on_rank_zero
from prunekit.trainer.step_tracing import MOST_TRACED_STEPS, StepTracer


class ModelTracker:
    def __init__(
        self, trainer: pl.Trainer, pruner: Pruner, example_input: Any, known: list[int] | None, is_resumed: bool
    ) -> None:
        self.trainer, self.pruner, self.module = trainer, pruner, trainer.lightning_module
        self.is_resumed = is_resumed
        is_new = pruner.analysis is None
        self.tracer = StepTracer(self.module, example_input, pruner.exclude, pruner.ignore_outputs) if is_new else None
        self._buffers_before: list[tuple[Tensor, Tensor]] = []
        self._is_traced, self._traced_steps = False, 0

    def known_wiring(self) -> list[int]:
        return []

    def close(self) -> None:
        self.tracer = None

    def settle(self) -> bool:
        return False

    @contextmanager
    def cutting(self, event: Repair) -> Iterator[None]:
        yield
        if len(event.units):
            self.tracer = None

    @contextmanager
    def validation_batch(self, batch: Any, batch_idx: int, dataloader_idx: int) -> Iterator[None]:
        with ExitStack() as stack:
            if self.tracer and self.trainer.sanity_checking and self.trainer.is_global_zero and batch_idx == 0:
                stack.enter_context(self.tracer.watching("validation_step", batch))
            yield

    @contextmanager
    def training_batch(self, batch: Any) -> Iterator[StepTracer | None]:
        pruner = self.pruner
        self._is_traced = bool(self.tracer) and (
            pruner.analysis is None or self.trainer.global_step >= pruner.start_step
        )
        if pruner.analysis is None:
            self._buffers_before = [(buffer, buffer.clone()) for buffer in self.module.buffers() if not is_lazy(buffer)]
        tracer = self.tracer if self._is_traced and self.trainer.is_global_zero else None
        with tracer.watching("training_step", batch) if tracer else ExitStack():
            yield tracer
        if pruner.analysis and (not pruner.analysis.graph.unseen or self._traced_steps >= MOST_TRACED_STEPS):
            self.tracer = None

    def before_backward(self) -> bool:
        if not (self.tracer and self._is_traced):
            return False
        self._is_traced = False
        self._traced_steps += 1
        is_due = self.tracer.has_news or self.pruner.analysis is None
        analysed, tracer = [], self.tracer

        def analyse() -> Any:
            if not is_due:
                return None
            analysis = tracer.analyse()
            analysed.append(analysis.program)
            return analysis.storable()

        try:
            if analysis := on_rank_zero(self.trainer, analyse):
                analysis.program = analysed[0] if analysed else None
                if self.is_resumed:
                    analysis.count_earlier_cuts(self.module)
                self.pruner.adopt(analysis)
        except PrunekitError:
            with torch.no_grad():  # the first forward has moved the BatchNorm statistics
                for buffer, before in self._buffers_before:
                    buffer.copy_(before)
            raise
        finally:
            self._buffers_before = []
        return analysis is not None
