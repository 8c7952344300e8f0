"""Ops that combine or reorder the positions along some axes, and leave the other axes alone."""

from typing import Any

from torch import Tensor

from prunekit.graph.op import Op, rule
from prunekit.graph.rules.elementwise import broadcast

# Over channels these have other values once some are gone, as LayerNorm's statistics have.
STATISTICS = ("mean", "nanmean", "std", "var", "std_mean", "var_mean", "max", "min", "amax", "amin")
# These lose nothing with a channel that is zero. The rehearsal finds those that are not, as in a softmax.
_TOTALS = ("sum", "nansum", "norm", "linalg_vector_norm", "linalg_norm")


def named_axes(dims: Any, ndim: int) -> set[int]:
    if dims is None or isinstance(dims, bool) or dims in ((), []):
        return set(range(ndim))
    return {dim % ndim for dim in ([dims] if isinstance(dims, int) else dims)}


@rule(*STATISTICS, *_TOTALS, "prod", "logsumexp", "median", "argmax", "argmin", "all", "any")
def reduce(op: Op) -> None:
    if op.name in ("max", "min") and isinstance(op.arg(1, "other"), Tensor):
        broadcast(op)
        return
    if op.output.ndim == 0 and (op.name in ("all", "any") or op.is_weight(op.input)):
        return  # a check for NaNs, or a weight penalty: neither depends on the width
    ndim = op.input.ndim
    if not ndim:
        return
    reduced = named_axes(op.arg(2 if op.name.endswith("norm") else 1, "dim", "axis"), ndim)
    axes, because = op.axes(op.input), f"is reduced over by `{op.name}`"
    for axis in reduced:
        labels, axes[axis] = axes[axis], None
        if labels is not None and op.output.ndim and op.name in (*STATISTICS, *_TOTALS):
            op.watch.statistics.add(labels, op.reason(because), op.outputs)
        else:
            op.freeze(labels, because=because)
    op.label(axes if op.output.ndim == ndim else [axes[axis] for axis in range(ndim) if axis not in reduced])


@rule("softmax", "log_softmax", "softmin", "cumsum", "cumprod", "flip", "roll")
def along(op: Op) -> None:
    dims = op.arg(2 if op.name == "roll" else 1, "dim", "dims", "axis")
    if op.name == "flip" and len(op.args) > 2:
        dims = op.args[1:]
    ndim = op.input.ndim
    op.label(op.carry(*set(range(ndim)) - named_axes(dims, ndim), because=f"is mixed or moved by `{op.name}`"))
