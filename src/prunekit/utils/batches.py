"""Reading batches from across a data set, without moving the loader, sampler or generators that it belongs to."""

import copy
import itertools
import random
from collections import deque
from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from prunekit.utils.failures import suppress_model_errors
from prunekit.utils.model_copies import blank
from prunekit.utils.nested import tensors_in
from prunekit.utils.torch_compat import forget_workers

_GOLDEN_RATIO = (1 + 5**0.5) / 2
_MOST_LISTED = 100_000  # batches: a sampler may be endless
_STREAM_FACTOR, _STREAM_BYTES = 16, 2**30  # how far a stream is read, in times the samples wanted and in memory
_DEPTH = 8  # of the objects inside a loader, down to a transform's own generator
_FEW = 256  # items of a container, each of which may then be a transform or a data set


def samples_in(batch: Any) -> int:
    """The size of a batch: that of its first tensor, or of a list of images."""
    images = batch[0] if isinstance(batch, list | tuple) and batch else None
    if isinstance(images, list | tuple) and all(isinstance(image, Tensor) and image.ndim == 3 for image in images):
        return len(images)
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim and not tensor.is_nested), 1)


def bytes_in(batch: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(batch))


def copy_batch(batch: Any) -> Any:
    """A step or a hook may write into its batch. `deepcopy` alone would copy the whole tensor behind a view."""
    clones = {id(x): x.detach().clone().requires_grad_(x.requires_grad) for x in tensors_in(batch) if type(x) is Tensor}
    return copy.deepcopy(batch, clones)


def is_indexed(data: Any) -> bool:
    """Whether any of its batches can be read at will. Anything else is a stream, which may give each only once."""
    if isinstance(data, DataLoader):
        return not (isinstance(data.dataset, IterableDataset) or holds_iterator(data))
    return isinstance(data, list | tuple)


def holds_iterator(data: Any) -> bool:
    """Whether reading a copy of `data` would visibly use the original up."""
    clone = detached(data)
    parts = [clone, *(getattr(clone, name, None) for name in ("sampler", "batch_sampler", "dataset"))]
    held = [value for part in parts[:3] for value in getattr(part, "__dict__", {}).values()]
    if isinstance(parts[3], IterableDataset):
        held += vars(parts[3]).values()
    return any(isinstance(part, Iterator) and not isinstance(part, IterableDataset) for part in (*parts, *held))


def spread(data: Iterable[Any], samples: int | None, *, limit: int | None = None, seed: int = 0) -> Iterable[Any]:
    """The batches of `data`, in an order whose first `samples` come from all over it.

    Args:
        limit: How many of its batches belong to the data set. Of a stream, how many may be read beyond need.
    """
    if not is_indexed(data):
        return _spread_stream(iter(data), samples, limit) if samples else data
    if isinstance(data, list | tuple):
        batches = [data[index] for index in range(min(len(data), limit or len(data)))]
        if samples and len(batches) <= samples and sum(map(samples_in, batches)) <= samples:
            return batches
        return [batches[index] for index in _even_order(len(batches), seed)]
    assert isinstance(data, DataLoader)
    loader = detached(data, seed)
    is_batched = loader.batch_sampler is not None
    listed = itertools.islice(loader.batch_sampler if is_batched else loader.sampler, limit or _MOST_LISTED)
    indices = list(map(copy.copy, listed))
    if samples and indices and _size(data, indices) <= samples:
        return _reading(loader, indices)
    if is_batched and (mixed := _mixed(data, indices, seed)):
        return _reading(loader, mixed)
    return _reading(loader, [indices[index] for index in _even_order(len(indices), seed)])


def _even_order(count: int, seed: int = 0) -> list[int]:
    """An order of which every beginning is spread evenly, and which falls in with no period."""
    return np.argsort((np.arange(count) + seed * count) * _GOLDEN_RATIO % 1, kind="stable").tolist()


def _size(loader: DataLoader[Any], indices: list[Any]) -> int:
    if loader.batch_sampler is not None:
        return sum(map(len, indices))
    return len(indices) * samples_in(_first_batch(loader, indices))


def _mixed(loader: DataLoader[Any], indices: list[Any], seed: int) -> list[Any] | None:
    """Batches of the same sizes from all over the data set, if the sampler only goes through it in order.

    A sampler that does more may know which samples belong together, and so may a data set that will not collate.
    """
    rows = list(itertools.chain.from_iterable(indices))
    if all(isinstance(row, Integral) for row in rows) and rows == sorted(rows):
        order = (rows[index] for index in _even_order(len(rows), seed))
        mixed = [list(itertools.islice(order, len(batch))) for batch in indices]
        with suppress_model_errors():
            _first_batch(loader, mixed)
            return mixed
    return None


def _first_batch(loader: DataLoader[Any], indices: list[Any]) -> Any:
    reader = _reading(detached(loader), indices[:1])
    vars(reader).update(num_workers=0, prefetch_factor=None, pin_memory=False, timeout=0)
    return next(iter(reader))


def _reading(loader: DataLoader[Any], indices: list[Any]) -> DataLoader[Any]:
    vars(loader)["sampler" if loader.batch_sampler is None else "batch_sampler"] = indices  # `setattr` refuses these
    return loader


def _spread_stream(stream: Iterator[Any], samples: int, limit: int | None) -> Iterator[Any]:
    read: list[Any] = []
    count = size = 0
    rest = rest_of(stream)
    for batch in rest:
        read.append(copy_batch(batch))
        count, size = count + samples_in(batch), size + bytes_in(batch)
        is_at_limit = limit is not None and len(read) >= limit and count >= samples
        if is_at_limit or count >= _STREAM_FACTOR * samples or size >= _STREAM_BYTES:
            break
    yield from spread(read, samples)
    del read
    yield from rest


def rest_of(stream: Iterator[Any]) -> Iterator[Any]:
    """What `stream` has left. Its own `__iter__`, which every loop calls, may start it afresh."""
    while True:
        try:
            yield next(stream)
        except StopIteration:
            return


def detached(data: Any, seed: int = 0) -> Any:
    """A copy of a loader that shares its data. Its position, order, workers and generators are its own."""
    copies: dict[int, Any] = {}

    def own(value: Any, depth: int) -> Any:
        if id(value) not in copies:
            copies[id(value)] = value  # which ends a cycle
            if depth:
                copies[id(value)] = _reseeded(value, seed) or new(value, depth - 1)
        return copies[id(value)]

    def new(value: Any, depth: int) -> Any:
        if isinstance(value, np.ndarray | Tensor):  # indices may be shuffled in place
            is_order = type(value) in (np.ndarray, Tensor) and value.ndim == 1 and "int" in str(value.dtype)
            return copy.deepcopy(value) if is_order else value
        if isinstance(value, list | deque | dict | set):
            clone = copy.copy(value)
            if not isinstance(clone, set):
                for key in clone if isinstance(clone, dict) else range(len(clone)):
                    if len(clone) > _FEW and not isinstance(clone[key], list | deque | np.ndarray):
                        break
                    clone[key] = own(clone[key], depth)
            return clone
        clone = blank(value)
        if clone is None or not vars(value) or hasattr(type(value), "lightning_module"):  # a Trainer holds no data
            return value
        copies[id(value)] = clone
        vars(clone).update(vars(value))
        if isinstance(clone, DataLoader):
            forget_workers(clone)
        vars(clone).update({name: own(item, depth) for name, item in vars(clone).items()})
        return clone

    return own(data, _DEPTH)


def _reseeded(value: Any, seed: int) -> Any:
    """A new generator of the same kind; None for anything else."""
    if isinstance(value, torch.Generator):
        return torch.Generator(value.device).manual_seed(seed)
    if isinstance(value, np.random.Generator):
        return np.random.default_rng(seed)
    return type(value)(seed) if type(value) in (random.Random, np.random.RandomState) else None
