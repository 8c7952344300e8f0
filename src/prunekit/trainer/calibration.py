"""Turning training batches into the network's inputs, without running the user's module an extra time."""

import contextlib
import inspect
import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from prunekit.errors import ConfigError, UnsupportedError
from prunekit.program import Program, Step
from prunekit.pruning.calibration import Calibration
from prunekit.trainer.batches import check_rereadable, training_batches
from prunekit.trainer.distributed import ranks_of
from prunekit.trainer.dry_step import StepRecorder
from prunekit.trainer.step_tracing import StepTracer
from prunekit.utils.nested import Address, addressed, items_of, map_nested, tensors_in


@dataclass(frozen=True)
class _FromBatch:
    """Stands for a part of the batch: a tensor, or a whole list such as a detector's images."""

    address: Address
    kind: type


class Calibrator:
    """Learns from one real step of each run how a batch reaches the network. The callback passes on two hooks."""

    def __init__(self, trainer: pl.Trainer, remedy: str, data: Iterable[Any] | None = None) -> None:
        if "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters:
            raise UnsupportedError(
                "A training_step that takes `dataloader_iter` shows no batch to calibrate on. Let it take a batch."
            )
        if data is None:
            check_rereadable(trainer, remedy)
        self.trainer, self.data = trainer, data
        self._watcher: StepTracer | None = None
        self._watching = ExitStack()
        self._batch: Any = None
        self._program: Program | None = None
        self._template: Program | None = None
        self._shapes: list[torch.Size] = []
        self._ndims: dict[Address, int] = {}  # how many axes each tensor of a training batch has

    def before_step(self, batch: Any, watcher: StepTracer | None) -> None:
        """`watcher` is the one that already follows this step on this rank, if any."""
        self.close()
        if self._program is None:
            self._batch = _cloned(batch)
            self._watcher = watcher or StepTracer(self.trainer.lightning_module)
            if watcher is None:
                self._watching.enter_context(self._watcher.watching("training_step", batch))

    def after_step(self) -> None:
        programs = [path.program for path in self._watcher.paths if path.training] if self._watcher else []
        if programs:
            self._program, self._template = programs[-1], _template(programs[-1], self._batch)
            self._shapes = [tensor.shape for tensor in tensors_in(self._batch)]
            self._ndims = {at: tensor.ndim for at, tensor in addressed(self._batch)}
        self.close()

    def close(self) -> None:
        self._watching.close()
        self._watcher = self._batch = None

    def collect(self, *, samples: int | None = None, batches: int | None = None) -> Calibration:
        """Call it on every rank, between two steps."""
        with training_batches(self.trainer, self.data) as source:
            programs = self._programs(itertools.islice(source, batches))
            return Calibration(self.trainer.lightning_module, programs, samples, ranks_of(self.trainer))

    def _programs(self, batches: Iterable[Any]) -> Iterator[Program]:
        recorder = None
        for index, batch in enumerate(batches):
            program = self._filled(batch if self.data is None else self._like_training_batch(batch))
            if program is None:
                recorder = recorder or StepRecorder(self.trainer, self._program)
                program = recorder.record(_cloned(batch), index)
            if program is not None:
                yield program

    def _like_training_batch(self, batch: Any) -> Any:
        """A bare tensor stands for the network's only input, since calibration needs no labels."""
        inputs = [source.address for _, source in addressed(self._arguments(), _FromBatch)]
        if isinstance(batch, Tensor) and len(inputs) == 1 and self._ndims.get(inputs[0]) == batch.ndim:
            for key in reversed(inputs[0]):
                batch = {key: batch}
            return batch
        first = next(iter(self._ndims.items()), None)
        if first and first not in [(at, tensor.ndim) for at, tensor in addressed(batch)]:
            place = "batch" + "".join(f"[{key!r}]" for key in first[0])
            raise ConfigError(
                f"calibration_data must give batches like the training ones, in which {place} is a tensor with "
                f"{first[1]} axes. Give it that form, or leave it out to calibrate on the training data."
            )
        return batch

    def _arguments(self) -> list[Any]:
        return [(step.args, step.kwargs) for step in self._template.steps] if self._template else []

    def _filled(self, batch: Any) -> Program | None:
        if self._template is None:
            return None
        has_ops = any(not isinstance(step.target, str) for step in self._template.steps)
        if has_ops and [tensor.shape for tensor in tensors_in(batch)] != self._shapes:
            return None  # an op between the calls may have the old batch's size among its arguments
        parts = dict(_parts(batch))

        def fetch(source: _FromBatch) -> Any:
            part = parts[source.address]
            return source.kind(part) if source.kind in (list, tuple) else part

        with contextlib.suppress(KeyError):
            return self._template.mapped(fetch, _FromBatch)
        return None


def _cloned(batch: Any) -> Any:
    """A step may write into its batch."""
    return map_nested(lambda tensor: tensor.detach().clone(), batch)


def _parts(value: Any, at: Address = ()) -> Iterator[tuple[Address, Any]]:
    """The batch, and everything in it that holds a tensor."""
    if tensors_in(value):
        yield at, value
        for key, item in items_of(value).items():
            yield from _parts(item, (*at, key))


def _template(program: Program, batch: Any) -> Program | None:
    """The program with its inputs named by their places in the batch; None if the step has changed one of them."""
    parts = [(at, dict(addressed(part))) for at, part in _parts(batch)]

    def located(value: Any) -> Any:
        own = dict(addressed(value))
        for at, theirs in parts if own else ():
            if own.keys() == theirs.keys() and all(_same(own[key], theirs[key]) for key in own):
                return _FromBatch(at, type(value))
        return value

    steps = [
        Step(step.target, tuple(map(located, step.args)), {key: located(value) for key, value in step.kwargs.items()})
        for step in program.steps
    ]
    return None if tensors_in([(step.args, step.kwargs) for step in steps]) else Program(tuple(steps))


def _same(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and a.device == b.device and torch.equal(a, b)
