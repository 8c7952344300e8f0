"""The inputs on which a model is calibrated, read once and replayed for every pass."""

import copy
import math
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunekit.errors import DataError, warn
from prunekit.graph.samples import per_sample
from prunekit.program import Program, Step
from prunekit.pruning.calibration.disk_cache import TensorDiskCache
from prunekit.utils.failures import raise_machine_failure
from prunekit.utils.isolation import isolated
from prunekit.utils.model_copies import scratch_copy, set_mode, working_copy
from prunekit.utils.nested import map_nested, tensors_in
from prunekit.utils.ranks import Ranks

_MOST_BAD_BATCHES_IN_A_ROW = 10
_CPU_SLICE = 16  # samples: larger slices are no faster there


@dataclass(frozen=True)
class Batch:
    index: int
    program: Program
    seeds: np.ndarray  # one a sample, from its values: what is sampled from it cannot depend on batch or rank
    used: int  # how many of the samples count
    start: int = 0  # where this slice begins in the batch that was read

    @property
    def key(self) -> tuple[int, int]:
        return self.index, self.start


@dataclass(frozen=True)
class _Cached:
    place: int
    device: torch.device  # a model on a GPU may need some inputs on the CPU, such as a packed sequence's lengths


class Calibration:
    """Calibration batches, to iterate over any number of times. A context manager: leaving it frees them.

    Attributes:
        dense: A scratch copy of the model, the same on every rank. It shares the model's float32 parameters.
        samples: How many there are, over all ranks.
        cleanup: What to close along with the samples.
    """

    def __init__(
        self, model: nn.Module, programs: Iterable[Program], samples: int | None = None, ranks: Ranks | None = None
    ) -> None:
        self.ranks, self.cache = ranks or Ranks(), TensorDiskCache()
        self.cleanup = ExitStack()
        self.cleanup.callback(self.cache.close)
        self.dense = _float_copy(model)
        self.device = next(self.dense.parameters()).device
        self._batches: list[Batch] = []
        self._sizes: list[int] = []  # of the batches as they were read
        self._can_slice: bool | None = None
        for buffer in self.dense.buffers():  # each rank's BatchNorm has seen a last batch of its own
            if buffer.is_floating_point() and self.ranks.size > 1:
                buffer.copy_(self.ranks.agree_on_tensor(buffer))
        try:
            self._read(programs, self._own_share(samples) if samples else None)
        except BaseException:
            self.cache.close()
            raise

    def _own_share(self, samples: int) -> int:
        return len(range(self.ranks.rank, samples, self.ranks.size))

    def _read(self, programs: Iterable[Program], wanted: int | None) -> None:
        taken = left_out = in_a_row = 0
        for program in programs:
            inputs = tensors_in([(step.args, step.kwargs) for step in program.steps])
            if inputs and not inputs[0].isfinite().all():
                left_out, in_a_row = left_out + 1, in_a_row + 1
                if in_a_row == _MOST_BAD_BATCHES_IN_A_ROW:
                    break
                continue
            with isolated():
                seeds = _seeds(program, per_sample(program, self.dense)[-1].samples)
            used = len(seeds) if wanted is None else min(len(seeds), wanted - taken)
            self._batches.append(Batch(len(self._batches), self._cached(program), seeds, used))
            self._sizes.append(len(seeds))
            taken, in_a_row = taken + used, 0
            if taken == wanted:
                break
        self.samples, left_out = (self.ranks.total(count, self.device) for count in (taken, left_out))
        if self.ranks.total(int(in_a_row == _MOST_BAD_BATCHES_IN_A_ROW), self.device) or not self.samples:
            cause = f"{left_out} batch(es) hold NaN or infinite values" if left_out else "the data gave no batch"
            raise DataError(f"The model cannot be calibrated: {cause}. Check the data. Nothing was changed.")
        if left_out and self.ranks.rank == 0:
            warn(f"{left_out} batch(es) with NaN or infinite values were left out of the calibration.")

    def _cached(self, program: Program) -> Program:
        tensors: list[Tensor] = []

        def take(tensor: Tensor) -> _Cached:
            tensors.append(tensor)
            return _Cached(len(tensors) - 1, tensor.device)

        cached = program.mapped(take)
        self.cache.put(len(self._batches), tensors)
        return cached

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Batch]:
        index, whole = None, Program(())
        for batch in self._batches:
            if batch.index != index:
                index, whole = batch.index, self._loaded(batch)
            rows, size = slice(batch.start, batch.start + len(batch.seeds)), self._sizes[batch.index]
            yield replace(batch, program=whole if len(batch.seeds) == size else _sliced(whole, size, rows))

    def _loaded(self, batch: Batch) -> Program:
        tensors = self.cache.get(batch.index)
        return batch.program.mapped(lambda stored: tensors[stored.place].to(stored.device), _Cached)

    def subset(self, start: int = 0, stop: int | None = None, *, size: int | None = None) -> "Calibration":
        """The samples from `start` to `stop`, counted over all ranks, in slices of at most `size`.

        By default a slice is half a batch, which in float32 takes the memory that the batch takes in half precision.
        A batch that cannot be sliced is taken whole if it holds any of the samples.
        """
        first, last = self._own_share(start), math.inf if stop is None else self._own_share(stop)
        batches, before = [], 0
        for batch in self._batches:
            begin, end = max(first - before, 0), int(min(last - before, batch.used))
            before += batch.used
            if begin < end and not self._slices_run():
                batches.append(batch)
                continue
            step = size or math.ceil(max(self._sizes) / 2)
            step = min(step, _CPU_SLICE) if self.device.type == "cpu" else step
            for at in range(begin, end, step):
                seeds = batch.seeds[at : min(at + step, end)]
                batches.append(replace(batch, seeds=seeds, used=len(seeds), start=batch.start + at))
        part = copy.copy(self)
        part._batches, part.samples = batches, self.ranks.total(sum(batch.used for batch in batches), self.device)
        return part

    def _slices_run(self) -> bool:
        if self._can_slice is None:
            batch = next(iter(self))
            self._can_slice = len(batch.seeds) == max(self._sizes) == 1 or _runs_in_slices(batch, self.dense)
        return self._can_slice

    def __enter__(self) -> "Calibration":
        return self

    def __exit__(self, *_: object) -> None:
        self.cleanup.close()


def _float_copy(model: nn.Module) -> nn.Module:
    if any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in model.parameters()):
        return working_copy(model)
    clone = scratch_copy(model, share_parameters=True)
    set_mode(clone, training=False)
    return clone


def _sliced(program: Program, size: int, rows: slice) -> Program:
    """The program on some of its `size` samples, which lie along each tensor's first axis or in a list."""

    def of_tensor(tensor: Tensor) -> Tensor:
        return tensor[rows] if tensor.shape[:1] == (size,) else tensor

    def of_argument(value: Any) -> Any:
        if isinstance(value, list | tuple) and len(value) == size and all(t.ndim <= 3 for t in tensors_in(value)):
            return value[rows]  # a detector's images, or its targets
        return map_nested(of_tensor, value)

    steps = [
        Step(step.target, tuple(map(of_argument, step.args)), {k: of_argument(v) for k, v in step.kwargs.items()})
        for step in program.steps
    ]
    return Program(tuple(steps))


def _runs_in_slices(batch: Batch, model: nn.Module) -> bool:
    """Whether the first and the last sample, each cut out of the batch, are those samples and run alone."""
    size = len(batch.seeds)
    for row in {0, size - 1}:
        alone = _sliced(batch.program, size, slice(row, row + 1))
        try:
            with isolated():
                if per_sample(alone, model)[-1].samples != 1 or _seeds(alone, 1)[0] != batch.seeds[row]:
                    return False
                _run_on_either_path(alone, model)
        except Exception as error:
            raise_machine_failure(error)
            return False
    return True


def _run_on_either_path(program: Program, model: nn.Module) -> None:
    try:
        set_mode(model, training=False)
        program.run(model)
    except Exception as error:  # a step may need what only the training path returns
        raise_machine_failure(error)
        set_mode(model, training=True)
        program.run(model)
    finally:
        set_mode(model, training=False)


def _seeds(program: Program, samples: int) -> np.ndarray:
    arguments = [value for step in program.steps for value in (*step.args, *step.kwargs.values())]
    first = next((value for value in arguments if tensors_in(value)), torch.zeros(1))
    tensors = tensors_in(first)
    if isinstance(first, list | tuple) and len(tensors) == samples and all(tensor.ndim == 3 for tensor in tensors):
        parts = tensors
    elif samples in tensors[0].shape[:2]:
        parts = list(tensors[0].unbind(tensors[0].shape.index(samples)))
    else:
        parts = tensors[:1] * samples
    some_values = (part.detach().flatten()[:: part.numel() // 4096 | 1].float().cpu().numpy() for part in parts)
    return np.array([zlib.crc32(values.tobytes()) for values in some_values], np.uint64)
