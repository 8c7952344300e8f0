"""Ops that rearrange axes: reshapes, permutations, and repetitions."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from prunekit.graph.ledger import Axes, Labels
from prunekit.graph.op import Op, rule

_LARGEST_MERGE = 2**22


def _sizes(op: Op, *names: str) -> list[Any]:
    """The arguments of `x.view(2, 3)` and `x.view((2, 3))` alike."""
    first = op.arg(1, *names)
    return list(first) if isinstance(first, Sequence) else list(op.args[1:])


def _blocks(before: Sequence[int], after: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Pairs of runs of axes that hold the same elements, leaving out axes of size 0 or 1."""
    left, right = ([axis for axis, size in enumerate(shape) if size > 1] for shape in (before, after))
    while left or right:
        sources, targets = [left.pop(0)], [right.pop(0)]
        while (gap := math.prod(before[a] for a in sources) - math.prod(after[a] for a in targets)) != 0:
            if gap < 0:
                sources.append(left.pop(0))
            else:
                targets.append(right.pop(0))
        yield sources, targets


@rule("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze")
def reshape(op: Op) -> None:
    before, after, axes = op.input.shape, op.output.shape, op.axes(op.input)
    op.freeze(*(axes[axis] for axis, size in enumerate(before) if size == 1), because="is a single channel")
    result: Axes = [None] * len(after)
    for sources, targets in _blocks(before, after):
        channel = max(sources, key=lambda axis: op.ledger.rank(axes[axis]))
        labels = axes[channel]
        op.freeze(*(axes[axis] for axis in sources if axis != channel), because="is merged with other channels")
        if labels is None:
            continue
        if len(sources) == len(targets) == 1:
            result[targets[0]] = labels
        elif math.prod(before[axis] for axis in sources) > _LARGEST_MERGE:
            op.freeze(labels, because="is flattened into millions of positions")
        else:
            column = labels.reshape([-1 if axis == channel else 1 for axis in sources])
            table = np.broadcast_to(column, [before[axis] for axis in sources]).reshape([after[a] for a in targets])
            carrier, labels = _divide(op, table, targets)
            result[carrier] = labels
    op.label(result)


def _divide(op: Op, table: np.ndarray, targets: list[int]) -> tuple[int, Labels]:
    """Guess which of the new axes follows the width. The others keep their size, so their channels go together."""
    varying = [place for place in range(table.ndim) if (table != table.take([0], place)).any()] or [0]
    inferred = [place for place in varying if targets[place] == _inferred_axis(op)]
    place = inferred[0] if inferred else max(reversed(varying), key=lambda place: table.shape[place])
    return targets[place], op.tie_rows(np.moveaxis(table, place, 0).reshape(table.shape[place], -1))


def _inferred_axis(op: Op) -> int | None:
    """The output axis whose size was given as -1."""
    offset, sizes = 0, []
    if op.name in ("view", "reshape"):
        sizes = _sizes(op, "shape", "size")
    elif op.name == "unflatten":
        offset, sizes = op.arg(1, "dim") % op.input.ndim, list(op.arg(2, "sizes"))
    return offset + sizes.index(-1) if -1 in sizes else None


@rule("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "T", "mT")
def permute(op: Op) -> None:
    axes = op.axes(op.input)
    order = list(range(len(axes)))
    if op.name == "permute":
        order = _sizes(op, "dims")
    elif op.name in ("t", "T"):
        order.reverse()
    elif op.name in ("movedim", "moveaxis"):
        marked = np.empty([axis + 1 for axis in order], bool)
        order = [size - 1 for size in np.moveaxis(marked, op.arg(1, "source"), op.arg(2, "destination")).shape]
    else:
        first, second = (-2, -1) if op.name == "mT" else (op.arg(1, "dim0", "axis0"), op.arg(2, "dim1", "axis1"))
        order[first], order[second] = order[second], order[first]
    op.label([axes[axis] for axis in order])


@rule("expand", "expand_as", "broadcast_to", "repeat", "tile")
def repeat(op: Op) -> None:
    added = op.output.ndim - op.input.ndim
    axes, before = [None] * added + op.axes(op.input), [1] * added + list(op.input.shape)
    for axis, (labels, old, new) in enumerate(zip(axes, before, op.output.shape, strict=True)):
        if old == 1 and new != 1:
            op.freeze(labels, because="is one channel, broadcast")
            axes[axis] = op.axes(op.inputs[1])[axis] if op.name == "expand_as" else op.free(new)
        elif labels is not None and new != old:
            axes[axis] = np.tile(labels, new // old)
    op.label(axes)


@rule("repeat_interleave")
def repeat_each(op: Op) -> None:
    axes, times, dim = op.axes(op.input), op.arg(1, "repeats"), op.arg(2, "dim")
    if not isinstance(times, int) or dim is None:
        raise ValueError("it needs one count and one axis")
    if (labels := axes[dim]) is not None:
        axes[dim] = np.repeat(labels, times)
    op.label(axes)
