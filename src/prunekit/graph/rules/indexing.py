"""Slices and indices. A position that code addresses by number must keep that number."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from prunekit.graph.ledger import Axes, Labels
from prunekit.graph.op import Op, rule
from prunekit.graph.rules.elementwise import broadcast_axes

_ADDRESSED = "is sliced or indexed at fixed positions"


def _sliced(op: Op, labels: Labels | None, part: slice) -> Labels | None:
    if labels is None:
        return None
    if part.step not in (None, 1):
        op.freeze(labels, because=_ADDRESSED)
    for bound in (int(bound) for bound in (part.start, part.stop) if bound is not None):
        if bound < len(labels):
            op.freeze(labels[:bound] if bound >= 0 else labels[bound:], because=_ADDRESSED)
        else:  # it still ends at the end afterwards, unless the bound is another group's width
            op.watch.tracer.cropped.append(labels)
    return labels if part == slice(None) else labels[part]


def _indexed(op: Op, index: Any) -> tuple[Axes, list[int]]:
    """The labels and the shape of `op.input[index]`; a size that depends on an index's values is -1."""
    items = list(index) if isinstance(index, tuple) else [index]
    items = [torch.as_tensor(item) if isinstance(item, list | range | np.ndarray) else item for item in items]
    items = [int(item) if isinstance(item, Tensor) and item.ndim == 0 else item for item in items]
    if sum(isinstance(item, Tensor) for item in items) > 1 or any(isinstance(item, bool) for item in items):
        raise ValueError("several tensor indices")

    def spanned(item: Any) -> int:
        if item is None or item is Ellipsis:
            return 0
        return item.ndim if isinstance(item, Tensor) and item.dtype == torch.bool else 1

    rest = [slice(None)] * (op.input.ndim - sum(map(spanned, items)))
    at = next((position for position, item in enumerate(items) if item is Ellipsis), len(items))
    items[at : at + 1] = rest
    source = list(zip(op.axes(op.input), op.input.shape, strict=True))
    result: list[tuple[Labels | None, int]] = []
    for item in items:
        taken, source = source[: spanned(item)], source[spanned(item) :]
        if item is None:
            result.append((None, 1))
        elif isinstance(item, slice):
            labels, size = taken[0]
            result.append((_sliced(op, labels, item), len(range(size)[item])))
        elif isinstance(item, Tensor):
            op.freeze(*op.axes(item), *(labels for labels, _ in taken), because=_ADDRESSED)
            result += [(None, -1)] * (1 if item.dtype == torch.bool else item.ndim)
        elif (labels := taken[0][0]) is not None:
            op.freeze(labels[: item + 1] if item >= 0 else labels[item:], because=_ADDRESSED)
    return [labels for labels, _ in result], [size for _, size in result]


@rule("getitem")
def read(op: Op) -> None:
    op.label(_indexed(op, op.args[1])[0])


@rule("setitem")
def write(op: Op) -> None:
    axes, shape = _indexed(op, op.args[1])
    value = op.args[2]
    if isinstance(value, Tensor):
        padded = [1] * (len(shape) - value.ndim) + list(value.shape)
        shape = [own if size == -1 else size for size, own in zip(shape, padded, strict=True)]
        broadcast_axes(op, [(axes, shape), (op.axes(value), value.shape)], shape)


@rule("index_add", "index_copy", "index_reduce")
def write_along_one_axis(op: Op) -> None:
    """As messages are summed over a graph's nodes, or keys are put into a cache."""
    op.carry(because=_ADDRESSED, of=op.arg(2, "index"))
    _tie_other_axes(op, [op.input, op.arg(3, "source", "tensor")])


@rule("scatter", "scatter_add", "scatter_reduce", "gather")
def by_index_of_each_element(op: Op) -> None:
    """Channels pass where the index is the same for all of them, which the rehearsal shows."""
    _tie_other_axes(op, op.inputs)


def _tie_other_axes(op: Op, tensors: list[Tensor]) -> None:
    dim = op.arg(1, "dim") % op.input.ndim
    others = [axis for axis in range(op.input.ndim) if axis != dim and len({x.shape[axis] for x in tensors}) == 1]
    columns = zip(*(op.carry(*others, because=_ADDRESSED, of=x) for x in tensors), strict=True)
    op.label([op.tie(*column) for column in columns])


@rule("narrow", "select", "index_select")
def along_one_axis(op: Op) -> None:
    leading = [slice(None)] * (op.arg(1, "dim") % op.input.ndim)
    item = op.arg(2, "start", "index")
    if op.name == "narrow":
        item = slice(item, item + op.arg(3, "length") or None)
    op.label(_indexed(op, (*leading, item))[0])
