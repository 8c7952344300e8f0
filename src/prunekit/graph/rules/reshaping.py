"""Ops that rearrange axes: reshapes, permutations, and repetitions."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from prunekit.graph.findings import Factoring
from prunekit.graph.ledger import Axes, Birth, Labels
from prunekit.graph.op import FIXED_SIZE, Op, rule
from prunekit.utils.ops import RESHAPES

_LARGEST_MERGE = 2**22
_MERGED = "is merged with other channels"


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


@rule(*RESHAPES)
def reshape(op: Op) -> None:
    before, after, axes = op.input.shape, op.output.shape, op.axes(op.input)
    op.freeze(*(axes[axis] for axis, size in enumerate(before) if size == 1), because="is a single channel")
    result: Axes = [None] * len(after)
    for sources, targets in _blocks(before, after):
        channels = _channel_axes(op, axes, sources)
        op.freeze(*(axes[axis] for axis in sources if axis not in channels), because=_MERGED)
        factors = [labels for axis in channels if (labels := axes[axis]) is not None]
        if not factors:
            continue
        if len(sources) == len(targets) == 1:
            result[targets[0]] = factors[0]
        elif math.prod(before[axis] for axis in sources) > _LARGEST_MERGE:
            op.freeze(*factors, because="is flattened into millions of positions")
        else:
            ids = factors[0] if len(factors) == 1 else _merge(op, factors)
            ids = ids.reshape([before[axis] if axis in channels else 1 for axis in sources])
            table = np.broadcast_to(ids, [before[axis] for axis in sources]).reshape([after[a] for a in targets])
            for axis, labels in _divide(op, table, targets).items():
                result[axis] = labels
    op.label(result)


def _channel_axes(op: Op, axes: Axes, merged: list[int]) -> list[int]:
    """The merged axis that holds the channels; or several, if an earlier reshape left open which one does."""
    ranked = {axis: x for axis in merged if (x := axes[axis]) is not None and op.ledger.rank(x) >= Birth.FACTOR}
    if any(map(op.ledger.is_factor, ranked.values())):
        return list(ranked)
    return [max(merged, key=lambda axis: op.ledger.rank(axes[axis]))]


def _merge(op: Op, factors: list[Labels]) -> np.ndarray:
    """New ids for every combination of the factors' ids."""
    distinct, positions = zip(*(np.unique(labels, return_inverse=True) for labels in factors), strict=True)
    ranks = [op.ledger.rank(labels) for labels in factors]
    parents = np.meshgrid(*distinct, indexing="ij")[0]
    table = op.ledger.fresh(parents.size, Birth(max(ranks)), parents.ravel()).reshape(parents.shape)
    op.watch.tracer.factorings.append(Factoring(table, list(distinct), ranks.index(max(ranks)), op.reason(_MERGED)))
    return table[np.ix_(*positions)]


def _divide(op: Op, table: np.ndarray, targets: list[int]) -> dict[int, Labels]:
    """Labels for the new axes. One will follow the width; the others keep their size, so their channels go together."""
    varying = [factor for factor in range(table.ndim) if (table != table.take([0], factor)).any()] or [0]
    inferred = [factor for factor in varying if targets[factor] == _inferred_axis(op)]
    likeliest = inferred[0] if inferred else max(reversed(varying), key=lambda factor: table.shape[factor])
    rank = Birth(op.ledger.rank(table))
    if len(varying) == 1 or rank < Birth.FACTOR:
        rows = np.moveaxis(table, likeliest, 0).reshape(table.shape[likeliest], -1)
        return {targets[likeliest]: op.tie_rows(rows)}
    table = table[tuple(slice(None) if factor in varying else 0 for factor in range(table.ndim))].copy()
    factors = []
    for axis, factor in enumerate(varying):
        leaders = np.moveaxis(table, axis, 0).reshape(table.shape[axis], -1).max(axis=1)
        parents, positions = np.unique(leaders, return_inverse=True)
        factors.append(op.ledger.fresh(len(parents), rank if factor == likeliest else Birth.FACTOR, parents)[positions])
        op.watch.tracer.add_part(op.watch.path, "reshape", factors[-1])
    op.watch.tracer.factorings.append(Factoring(table, factors, varying.index(likeliest), op.reason(FIXED_SIZE)))
    return {targets[factor]: labels for factor, labels in zip(varying, factors, strict=True)}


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
