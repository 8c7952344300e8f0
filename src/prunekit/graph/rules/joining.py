"""Ops that join tensors, or divide one into parts."""

from collections.abc import Sequence

import numpy as np

from prunekit.graph.ledger import Labels
from prunekit.graph.op import Op, rule
from prunekit.surgery.parent_attributes import numbers_of
from prunekit.utils.ops import SPLITS


@rule("cat", "concat", "concatenate")
def concatenate(op: Op) -> None:
    parts = [part for part in op.arg(0, "tensors") if part.shape != (0,) or op.output.ndim == 1]
    dim = op.arg(1, "dim", "axis", default=0) % op.output.ndim
    columns = list(zip(*map(op.axes, parts), strict=True))
    axes = [None if axis == dim else op.tie(*column) for axis, column in enumerate(columns)]
    if any(labels is not None for labels in columns[dim]):
        pieces = zip(columns[dim], parts, strict=True)
        axes[dim] = np.concatenate([np.zeros(part.shape[dim], int) if own is None else own for own, part in pieces])
    op.label(axes)


@rule("stack")
def stack(op: Op) -> None:
    axes = [op.tie(*column) for column in zip(*map(op.axes, op.arg(0, "tensors")), strict=True)]
    axes.insert(op.arg(1, "dim", "axis", default=0) % op.output.ndim, None)
    op.label(axes)


def _in_equal_parts(op: Op, labels: Labels | None, parts: int) -> Labels | None:
    """Parts stay equal only if each loses the same positions."""
    return None if labels is None else op.tie_rows(labels.reshape(parts, -1).T)


@rule(*SPLITS)
def divide(op: Op) -> None:
    axes, dim = op.axes(op.input), op.arg(2, "dim", default=0)
    labels, sizes = axes[dim], [part.shape[dim] for part in op.outputs]
    if labels is None or len(set(sizes)) == 1:
        axes[dim] = _in_equal_parts(op, labels, len(sizes))
        op.label(axes)
        return
    can_shrink = _stored_widths(op)
    for part, own in zip(op.outputs, np.split(labels, np.cumsum(sizes)[:-1]), strict=True):
        axes[dim] = own if len(own) in can_shrink else None
        if axes[dim] is None:
            op.freeze(own, because="is split into parts of unequal size")
        op.label(list(axes), part)


def _stored_widths(op: Op) -> set[int]:
    """The sizes in a split that can follow a cut, and be read back from the weights' shapes when a model is loaded.

    They are given one by one, and each is a number of the running module and a width of one of its layers.
    """
    sizes = op.arg(1, "split_size_or_sections", "split_size", "split_sizes")
    module = op.watch.model.get_submodule(op.watch.path)
    if op.name == "tensor_split" or not isinstance(sizes, Sequence):
        return set()
    widths = {size for weight in module.parameters() for size in weight.shape[:2]}
    return widths.intersection(sizes, numbers_of(module).values())


@rule("glu")
def gated_halves(op: Op) -> None:
    axes, dim = op.axes(op.input), op.arg(1, "dim", default=-1)
    axes[dim] = _in_equal_parts(op, axes[dim], 2)
    op.label(axes)


@rule("channel_shuffle")
def shuffle(op: Op) -> None:
    axes, groups = op.axes(op.input), op.arg(1, "groups")
    part = _in_equal_parts(op, axes[1], groups)
    axes[1] = None if part is None else np.repeat(part, groups)
    op.label(axes)


@rule("unbind")
def unbind(op: Op) -> None:
    axes = op.axes(op.input)
    op.freeze(axes.pop(op.arg(1, "dim", default=0)), because="is taken apart one channel at a time")
    op.label(axes)
