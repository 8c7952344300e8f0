"""Skipping the start of a forward pass, as far as it cannot have changed since the last one.

Refitting in forward order takes a pass for each layer, so without this the first layers would run once for every
later one. A pass notes what each op returned, until an op reads a tensor that may yet change; there, the memory that is
still in use goes to disk. The next pass runs the same Python, but the noted ops return tensors of the right layout
with nothing in them, and the memory is read back when a real op needs it.
"""

import shutil
import tempfile
import weakref
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from prunekit.errors import TrainingError
from prunekit.pruning.calibration.disk_cache import TensorDiskCache
from prunekit.pruning.calibration.passes import Executor
from prunekit.utils.nested import tensors_in
from prunekit.utils.torch_compat import version_of

_MOST_BYTES = 4 * 2**30  # that one round of passes writes; batches beyond it run from their start
READS_NO_VALUES = frozenset(
    {"shape", "size", "dim", "ndim", "len", "numel", "stride", "dtype", "device", "requires_grad"}
    | {"is_floating_point", "is_contiguous", "is_nested", "is_cuda"}
)

_Place = tuple[int, int]  # of a block of memory: the op that made it, and which of its results that was


class OtherPathError(Exception):
    """The model did not repeat the ops that were noted."""


@dataclass(frozen=True)
class _Layout:
    argument: int | None  # whose memory it shares, if any
    is_argument: bool
    bytes: int
    dtype: torch.dtype
    view: tuple[int, torch.Size, tuple[int, ...]]  # offset, size and stride


class _Op(NamedTuple):
    name: str
    result: Any  # with a _Layout for each tensor


@dataclass
class _Prefix:
    ops: list[_Op] = field(default_factory=list)
    saved: dict[_Place, TensorDiskCache] = field(default_factory=dict)


class PrefixCache:
    """For a model on the CPU. Elsewhere, computing a map again is faster than reading it from disk."""

    def __init__(self) -> None:
        self.prefixes: dict[Hashable, _Prefix] = {}
        self.changing: set[int] = set()
        self.files: list[TensorDiskCache] = []
        self.room = 0
        self.known_ops: dict[_Op, _Op] = {}  # batches share these, so that memory does not grow with their number

    def start_round(self, changing: Collection[Tensor]) -> None:
        """Before each round of passes. No other tensor of the model may change from here on."""
        in_use = {id(file) for prefix in self.prefixes.values() for file in prefix.saved.values()}
        for file in self.files:
            if id(file) not in in_use:
                file.close()
        self.files = [*(file for file in self.files if id(file) in in_use), TensorDiskCache(memory_bytes=0)]
        self.changing = set(map(id, changing))
        try:
            self.room = min(_MOST_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4)
        except OSError:
            self.room = 0

    def executor(self, key: Hashable) -> Executor:
        """What runs the ops of one pass, over the batch that `key` names."""
        return _Executor(self, key)

    def clear(self) -> None:
        self.prefixes.clear()
        while self.files:
            self.files.pop().close()


class _Executor(Executor):
    def __init__(self, cache: PrefixCache, key: Hashable) -> None:
        self._cache, self._key = cache, key
        prefix = cache.prefixes.get(key, _Prefix())
        self._ops, self._saved = list(prefix.ops), dict(prefix.saved)
        self._skipped, self._position, self._is_noting = len(self._ops), 0, True
        self._places: weakref.WeakKeyDictionary[UntypedStorage, _Place] = weakref.WeakKeyDictionary()
        self._empty: set[_Place] = set()

    def run(self, op: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op in READS_NO_VALUES:
            return function(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        if self._position < self._skipped:
            if self._ops[self._position].name != op:
                raise OtherPathError
            # An op without tensors may be there for its effect, as when it turns gradients off.
            output = self._stand_in(inputs) if inputs else function(*args, **kwargs)
            self._track(output, is_empty=bool(inputs), inputs=inputs)
            return output
        if self._is_noting and any(id(tensor) in self._cache.changing for tensor in inputs):
            self._save()
        for tensor in inputs:
            self.load(tensor)
        if not self._is_noting:
            return function(*args, **kwargs)
        own = [(tensor, place) for tensor in inputs if (place := self._place(tensor))]
        before = [_state(tensor) for tensor, _ in own]
        output = function(*args, **kwargs)
        for (tensor, place), state in zip(own, before, strict=True):
            if state is None or _state(tensor) != state:
                self._saved.pop(place, None)
                self._is_noting &= state is None or state[1] == _view(tensor)
        self._note(op, inputs, output)
        return output

    def _place(self, tensor: Tensor) -> _Place | None:
        return self._places.get(tensor.untyped_storage()) if _is_plain(tensor) else None

    def _note(self, op: str, inputs: list[Tensor], output: Any) -> None:
        try:
            noted = _Op(op, _described(output, inputs) if inputs else None)
        except TypeError:
            self._is_noting = False
            return
        self._ops.append(self._cache.known_ops.setdefault(noted, noted))
        self._track(output, is_empty=False, inputs=inputs)

    def _track(self, output: Any, *, is_empty: bool, inputs: list[Tensor]) -> None:
        for number, tensor in enumerate(tensors_in(output)):
            if _is_plain(tensor) and _sharing(tensor, inputs) is None:
                place = self._places[tensor.untyped_storage()] = self._position, number
                if is_empty or place in self._saved:
                    self._empty.add(place)
        self._position += 1

    def _stand_in(self, inputs: list[Tensor]) -> Any:
        return _rebuilt(self._ops[self._position].result, inputs)

    def load(self, tensor: Tensor) -> None:
        if (place := self._place(tensor)) and place in self._empty:
            if place not in self._saved:
                raise OtherPathError
            self._saved[place].read_into((self._key, place), _as_bytes(tensor.untyped_storage()))
            self._empty.remove(place)

    def _save(self) -> None:
        self._is_noting, cache = False, self._cache
        cache.prefixes.pop(self._key, None)
        in_use = {at: memory for memory, at in self._places.items() if at in self._saved or at not in self._empty}
        new = [place for place in in_use if place not in self._saved]
        cache.room -= sum(in_use[place].nbytes() for place in new)
        if cache.room < 0:
            return
        try:
            for place in new:
                cache.files[-1].put((self._key, place), [_as_bytes(in_use[place])])
        except TrainingError:  # the disk is full, which only costs time
            cache.room = -1
            return
        saved = {place: self._saved.get(place, cache.files[-1]) for place in in_use}
        cache.prefixes[self._key] = _Prefix(self._ops, saved)


@dataclass(frozen=True)
class _Sequence:
    kind: type
    items: tuple[Any, ...]


@dataclass(frozen=True)
class _Number:
    kind: type  # since 1, 1.0 and True are equal
    value: float


def _described(value: Any, inputs: list[Tensor]) -> Any:
    """An op's result without its tensors' values. Raises TypeError for what cannot be built again from that."""
    if value is None:
        return None
    if isinstance(value, bool | int | float):
        return _Number(type(value), value)
    if isinstance(value, list | tuple) and not hasattr(value, "_make"):
        return _Sequence(type(value), tuple(_described(item, inputs) for item in value))
    if not isinstance(value, Tensor) or not _is_plain(value):
        raise TypeError
    argument = _sharing(value, inputs)
    is_argument = argument is not None and inputs[argument] is value
    return _Layout(argument, is_argument, value.untyped_storage().nbytes(), value.dtype, _view(value))


def _rebuilt(value: Any, inputs: list[Tensor]) -> Any:
    """The reverse of `_described`, with nothing in the new tensors."""
    if isinstance(value, _Sequence):
        return value.kind([_rebuilt(item, inputs) for item in value.items])
    if not isinstance(value, _Layout):
        return None if value is None else value.value
    if value.argument is None:
        memory = torch.empty(value.bytes, dtype=torch.uint8, device="cpu").untyped_storage()
    elif value.is_argument:
        return inputs[value.argument]
    else:
        memory = inputs[value.argument].untyped_storage()
    return torch.empty(0, dtype=value.dtype, device="cpu").set_(memory, *value.view)


def _sharing(tensor: Tensor, inputs: list[Tensor]) -> int | None:
    memory = tensor.untyped_storage()
    sharing = [at for at, other in enumerate(inputs) if _is_plain(other) and other.untyped_storage() is memory]
    return next((at for at in sharing if inputs[at] is tensor), sharing[0] if sharing else None)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and tensor.is_cpu and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj())


def _view(tensor: Tensor) -> tuple[int, torch.Size, tuple[int, ...]]:
    return int(tensor.storage_offset()), tensor.shape, tensor.stride()


def _state(tensor: Tensor) -> Any:
    """Changes when the tensor is written to. None where that cannot be told."""
    return None if tensor.is_inference() else (version_of(tensor), _view(tensor))


def _as_bytes(memory: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(memory)
