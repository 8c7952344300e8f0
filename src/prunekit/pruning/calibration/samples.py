"""The inputs on which a model is calibrated, read once and replayed for every pass."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from prunekit.errors import DataError, warn
from prunekit.graph.program import Program
from prunekit.graph.samples import per_sample
from prunekit.pruning.calibration.disk_cache import TensorDiskCache
from prunekit.utils.isolation import isolated
from prunekit.utils.model_copies import working_copy
from prunekit.utils.nested import tensors_in
from prunekit.utils.ranks import Ranks

_MOST_BAD_BATCHES_IN_A_ROW = 10


@dataclass(frozen=True)
class Batch:
    index: int
    program: Program
    seeds: np.ndarray  # one a sample, from its values: what is sampled from it cannot depend on batch or rank
    used: int  # how many of the samples count


@dataclass(frozen=True)
class _Cached:
    place: int


class Calibration:
    """A context manager. Leaving it frees the samples.

    Attributes:
        dense: A scratch copy of the model as it was, the same on every rank.
        samples: How many there are, over all ranks.
    """

    def __init__(
        self, model: nn.Module, programs: Iterable[Program], samples: int | None = None, ranks: Ranks | None = None
    ) -> None:
        self.ranks, self.cache = ranks or Ranks(), TensorDiskCache()
        self.dense = working_copy(model)
        self.device = next(self.dense.parameters()).device
        self._batches: list[Batch] = []
        for buffer in self.dense.buffers():  # each rank's BatchNorm has seen a last batch of its own
            if buffer.is_floating_point() and self.ranks.size > 1:
                buffer.copy_(self.ranks.agree_on_tensor(buffer))
        try:
            self._read(programs, len(range(self.ranks.rank, samples, self.ranks.size)) if samples else None)
        except BaseException:
            self.cache.close()
            raise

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
            return _Cached(len(tensors) - 1)

        cached = program.mapped(take)
        self.cache.put(len(self._batches), tensors)
        return cached

    def __iter__(self) -> Iterator[Batch]:
        return map(self._loaded, self._batches)

    def _loaded(self, batch: Batch) -> Batch:
        tensors = self.cache.get(batch.index)
        return replace(batch, program=batch.program.mapped(lambda stored: tensors[stored.place], _Cached))

    def __enter__(self) -> "Calibration":
        return self

    def __exit__(self, *_: object) -> None:
        self.cache.close()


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
