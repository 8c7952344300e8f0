"""The inputs on which a model is calibrated, read once and handed out again for every pass."""

import copy
import functools
import math
import pickle
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunekit.cost.counting import measure
from prunekit.errors import DataError, warn
from prunekit.graph.samples import count_samples, take_samples
from prunekit.program import Program
from prunekit.pruning.calibration.padding import PaddingFinder, RealPositions
from prunekit.pruning.calibration.store import Stored, TensorStore
from prunekit.utils.failures import suppress_model_errors
from prunekit.utils.isolation import isolated
from prunekit.utils.model_copies import scratch_copy, set_mode, working_copy
from prunekit.utils.nested import tensors_in
from prunekit.utils.ranks import Ranks
from prunekit.utils.torch_compat import DropoutNd

_MOST_BAD_BATCHES_IN_A_ROW = 10
_CPU_SLICE = 16  # samples: larger slices are no faster there
_MOST_PATHS = 16


@dataclass(eq=False)
class _Read:
    """A batch as it was given."""

    program: Program  # with a `Stored` for each tensor
    seeds: np.ndarray
    path: Hashable  # equal for batches that differ in their tensors alone
    can_slice: bool
    stacks: Hashable  # equal for batches whose samples can share a slice
    real: RealPositions
    size: int  # the values of one sample in its first tensor

    @property
    def targets(self) -> list[Any]:
        return [step.target for step in self.program.steps]


_Sample = tuple[_Read, int]


@dataclass(eq=False)
class Batch:
    """Some samples that run together.

    Attributes:
        seeds: One a sample, from its values, so that what is sampled from it cannot depend on its batch or its rank.
        used: How many of the samples count, from the first on.
        seed: For the random numbers that the model draws.
        real: The positions that are no padding.
    """

    program: Callable[[], Program]
    seeds: Tensor
    used: int
    seed: int
    real: RealPositions

    @functools.cached_property
    def signature(self) -> Hashable:
        """Equal for batches that differ only in what their tensors hold."""
        return _signature(self.program(), lambda tensor: (tensor.shape, tensor.dtype, tensor.device))


class Calibration:
    """Calibration samples, to iterate over any number of times, in slices. Leaving its `with` block frees them.

    A slice is half a batch, which in float32 takes the memory that the batch takes in half precision.

    Attributes:
        dense: A scratch copy of the model, the same on every rank. It shares the model's float32 parameters.
        samples: How many there are, over all ranks.
    """

    def __init__(
        self, model: nn.Module, programs: Iterable[Program], samples: int | None = None, ranks: Ranks | None = None
    ) -> None:
        self.ranks, self.dense = ranks or Ranks(), _float_copy(model)
        self.device = next(self.dense.parameters()).device
        self.store = TensorStore(self.device)
        self._own: list[_Sample] = []
        self._was_tuning: list[bool] = []  # a callback and its pruner both enter
        self._last: dict[_Read, Program] = {}
        for buffer in self.dense.buffers():  # each rank's BatchNorm has seen a last batch of its own
            if buffer.is_floating_point() and self.ranks.size > 1:
                buffer.copy_(self.ranks.agree_on_tensor(buffer))
        try:
            self._read(programs, len(range(self.ranks.rank, samples, self.ranks.size)) if samples else None)
        except BaseException:
            self.store.close()
            raise
        half = math.ceil(max((len(read.seeds) for read, _ in self._own), default=1) / 2)
        self._size = min(half, _CPU_SLICE) if self.device.type == "cpu" else half
        self._batches = self._slices(self._own, self._size)

    def _read(self, programs: Iterable[Program], wanted: int | None) -> None:
        left_out = in_a_row = 0
        can_slice: dict[Hashable, bool] = {}  # by the modules and functions that a program calls
        padding = PaddingFinder(self.dense)
        for program in programs:
            if (inputs := program.tensors()) and not inputs[0].isfinite().all():
                left_out, in_a_row = left_out + 1, in_a_row + 1
                if in_a_row == _MOST_BAD_BATCHES_IN_A_ROW:
                    break
                continue
            with isolated():
                seeds, in_a_row = _seeds(program, count_samples(program, self.dense)), 0
                targets = len(seeds) > 1, *(step.target for step in program.steps)
                if targets not in can_slice:
                    can_slice[targets] = len(seeds) > 1 and _runs_in_slices(program, seeds, self.dense)
                path, stacks = _signature(program, Tensor.dim), _stacking(program, len(seeds))
                real = padding.find(program, len(seeds), can_slice=can_slice[targets])
                seeds = _seeds_without_padding(program, real, seeds)
                size = sum(x.numel() // (len(seeds) if len(seeds) in x.shape[:2] else 1) for x in inputs[:1])
                read = _Read(program.mapped(self.store.put), seeds, path, can_slice[targets], stacks, real, size)
            del program, inputs  # the next one may come from a whole training step
            self._own += [(read, row) for row in range(len(seeds))]
            if wanted is not None and len(self._own) >= wanted:
                del self._own[wanted:]
                break
        self.samples, left_out = (self.ranks.total(count, self.device) for count in (len(self._own), left_out))
        if self.ranks.total(int(in_a_row == _MOST_BAD_BATCHES_IN_A_ROW), self.device) or not self.samples:
            cause = f"{left_out} batch(es) hold NaN or infinite values" if left_out else "the data gave no batch"
            raise DataError(f"The model cannot be calibrated: {cause}. Check the data. Nothing was changed.")
        if left_out and self.ranks.rank == 0:
            warn(f"{left_out} batch(es) with NaN or infinite values were left out of the calibration.")

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Batch]:
        yield from self._batches
        self._last.clear()

    def whole(self) -> "Calibration":
        """The same samples in the batches in which they came."""
        return self._of(self._own, None)

    def some(self, count: int, *, size: int | None = None) -> "Calibration":
        """About `count` samples from across the batches and the ranks, in slices of `size` if that is given."""
        return self._of(self._lowest(count)[:count], size or self._size)

    def first(self, count: int) -> "Calibration":
        """The first slices, with about `count` samples. What has been kept for each slice serves these too."""
        part, own = copy.copy(self), math.ceil(count / self.ranks.size)
        part._batches = self._batches[: np.searchsorted(np.cumsum([batch.used for batch in self._batches]), own) + 1]
        part.samples = self.ranks.total(sum(batch.used for batch in part._batches), self.device)
        return part

    def split(self, count: int) -> tuple["Calibration", "Calibration | None"]:
        """The rest, and about `count` samples that are held out of it. None if that would leave under half."""
        held = self._lowest(count) if count else []
        if not 0 < 2 * self.ranks.total(len(held), self.device) <= self.samples:
            return self, None
        is_held = set(held)
        return self._of([own for own in self._own if own not in is_held], self._size), self._of(held, self._size)

    def examples(self) -> list[Batch]:
        """One sample for each way in which this rank's batches call the model."""
        firsts = {read.path: (read, row) for read, row in reversed(self._own)}
        wanted = set(firsts.values())
        return self._slices([own for own in self._own if own in wanted][:_MOST_PATHS], 1)

    def flops(self, model: nn.Module) -> int:
        """What a copy of the model spends on all these samples."""
        counts = (measure(model, [replace(batch.program(), samples=len(batch.seeds))]) for batch in self)
        return self.ranks.total(sum(cost.flops * program.samples for cost, program, _ in counts), self.device)

    def typical(self) -> Program:
        """A batch of this rank whose samples have the median size, among those that run what the first does."""
        reads = [read for read, _ in self._own if read.targets == self._own[0][0].targets]
        median = sorted(read.size for read in reads)[len(reads) // 2]
        return _loaded(next(read for read in reads if read.size == median).program)

    def _lowest(self, count: int) -> list[_Sample]:
        """By their seeds, which no order or sharing of the data changes. Repeats of a sample stay together."""
        keys = [int(read.seeds[row * read.can_slice]) for read, row in self._own]
        highest = sorted(key for own in self.ranks.gathered(keys) for key in own)[:count][-1]
        return [own for own, key in zip(self._own, keys, strict=True) if key <= highest]

    def _of(self, samples: list[_Sample], size: int | None) -> "Calibration":
        part = copy.copy(self)
        part._own, part._batches = samples, self._slices(samples, size)
        part.samples = self.ranks.total(len(samples), self.device)
        if 4 * len(samples) <= len(self._own):  # or each pass would read whole batches for a few samples
            for batch in part:
                batch.program = functools.partial(_loaded, batch.program().mapped(self.store.put))
        return part

    def _slices(self, samples: list[_Sample], size: int | None) -> list[Batch]:
        """With no `size`, whole batches."""
        slices: list[list[_Sample]] = []
        filling: dict[Hashable, list[_Sample]] = {}
        for read, row in samples:
            is_sliced = size is not None and read.can_slice
            kind = read.stacks if is_sliced else read
            if kind not in filling or (is_sliced and len(filling[kind]) == size):
                filling[kind] = []
                slices.append(filling[kind])
            filling[kind].append((read, row))
        rows = [_rows_by_batch(each) for each in slices]
        run = [{read: own if read.can_slice else range(len(read.seeds)) for read, own in each.items()} for each in rows]
        seeds = [np.concatenate([read.seeds[own] for read, own in each.items()]) for each in run]
        real = [RealPositions.joined([(read.real, own) for read, own in each.items()], self.device) for each in run]
        on_device = torch.from_numpy(np.concatenate([np.zeros(0, np.int64), *seeds])).to(self.device)  # in one transfer
        return [
            Batch(functools.partial(_joined, rows[number], self._last), own, len(slices[number]), number, real[number])
            for number, own in enumerate(on_device.split(list(map(len, seeds))))
        ]

    def __enter__(self) -> "Calibration":
        # Each trial width is a new shape, which cuDNN would tune for and never meet again.
        self._was_tuning.append(torch.backends.cudnn.benchmark)
        torch.backends.cudnn.benchmark = False
        return self

    def __exit__(self, *_: object) -> None:
        torch.backends.cudnn.benchmark = self._was_tuning.pop()
        self._own, self._batches = [], []
        self._last.clear()
        self.store.close()


def choose_path(model: nn.Module, *, training: bool) -> None:
    """As `set_mode`, and without dropout, whose noise would differ between the dense and the pruned model."""
    set_mode(model, training=training)
    for module in model.modules():
        if isinstance(module, DropoutNd):
            module.training = False


def _float_copy(model: nn.Module) -> nn.Module:
    if any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in model.parameters()):
        return working_copy(model)
    clone = scratch_copy(model, share_parameters=True)
    set_mode(clone, training=False)
    return clone


def _rows_by_batch(samples: list[_Sample]) -> dict[_Read, list[int]]:
    rows: dict[_Read, list[int]] = {}
    for read, row in samples:
        rows.setdefault(read, []).append(row)
    return rows


def _loaded(program: Program) -> Program:
    return program.mapped(Stored.load, Stored)


def _joined(rows: dict[_Read, list[int]], last: dict[_Read, Program]) -> Program:
    """The program on these rows of these batches. `last` keeps one batch at hand for its next slice."""
    parts = []
    for read, own in rows.items():
        if read not in last:
            last.clear()
            last[read] = _loaded(read.program)
        is_whole = not read.can_slice or len(own) == len(read.seeds)
        parts.append(last[read] if is_whole else take_samples(last[read], len(read.seeds), own))
        if len(rows) > 1:
            parts[-1] = parts[-1].mapped(Tensor.clone)  # a view would keep its whole batch
    columns = zip(*(part.tensors() for part in parts), strict=True)
    return parts[0] if len(parts) == 1 else parts[0].mapped(lambda _: torch.cat(next(columns)))


def _signature(program: Program, describe: Callable[[Tensor], Any]) -> Hashable:
    steps = program.mapped(describe).steps
    with suppress_model_errors():  # an argument that cannot be pickled is like no other
        return *(step.target for step in steps), pickle.dumps([(step.args, step.kwargs) for step in steps])
    return object()


def _stacking(program: Program, size: int) -> Hashable:
    """Samples of different batches can be joined where each argument is a batch of rows, or the same for all."""
    has_lists = any(isinstance(value, list | tuple) and len(value) == size for value in _arguments(program))
    if has_lists or any(type(tensor) is not Tensor or tensor.shape[:1] != (size,) for tensor in program.tensors()):
        return object()
    return _signature(program, lambda tensor: (tensor.shape[1:], tensor.dtype, tensor.device))


def _runs_in_slices(program: Program, seeds: np.ndarray, model: nn.Module) -> bool:
    """Whether the first and the last sample, each cut out of the batch, are those samples and run alone."""
    for row in (0, len(seeds) - 1):
        alone = take_samples(program, len(seeds), [row])
        if count_samples(alone, model) != 1 or _seeds(alone, 1)[0] != seeds[row] or not _runs(alone, model):
            return False
    return True


def _runs(program: Program, model: nn.Module) -> bool:
    try:
        for training in (False, True):  # a step may need what only the training path returns
            set_mode(model, training=training)
            with suppress_model_errors():
                program.run(model)
                return True
        return False
    finally:
        set_mode(model, training=False)


def _arguments(program: Program) -> list[Any]:
    return [value for step in program.steps for value in (*step.args, *step.kwargs.values())]


def _seeds(program: Program, samples: int) -> np.ndarray:
    first = next((value for value in _arguments(program) if tensors_in(value)), torch.zeros(1))
    tensors: Sequence[Tensor] = tensors_in(first)
    if isinstance(first, list | tuple) and len(tensors) == samples and all(tensor.ndim == 3 for tensor in tensors):
        parts = tensors
    elif samples in tensors[0].shape[:2]:
        parts = tensors[0].unbind(tensors[0].shape.index(samples))
    else:
        parts = [tensors[0]] * samples
    some_values = [part.detach().flatten()[:: part.numel() // 4096 | 1].float() for part in parts]
    on_cpu = torch.cat(some_values).cpu().split([len(values) for values in some_values])
    return np.array([zlib.crc32(values.numpy().tobytes()) for values in on_cpu], np.int64)


def _seeds_without_padding(program: Program, real: RealPositions, seeds: np.ndarray) -> np.ndarray:
    """What lies under a mask must not decide anything."""
    fitting = ((x, mask) for mask in real.masks.values() for x in program.tensors() if x.shape[:2] == mask.shape)
    padded, mask = next(fitting, (None, None))
    if padded is None or mask is None:
        return seeds
    pairs = zip(padded.detach().cpu().float(), mask, strict=True)
    return np.array([zlib.crc32(values[is_real].numpy().tobytes()) for values, is_real in pairs], np.int64)
