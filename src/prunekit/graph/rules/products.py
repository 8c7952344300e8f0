"""Matrix products of two activations. Heads pass through them whole; what is multiplied keeps its size."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from prunekit.graph.findings import Product
from prunekit.graph.ledger import Axes, Birth, Labels
from prunekit.graph.op import Op, rule
from prunekit.graph.pass_state import CallCost
from prunekit.graph.reasons import ATTENTION
from prunekit.graph.rules.elementwise import broadcast_axes, unrelated

FEEDS_ATTENTION = "feeds attention without heads to lose, or another product of two activations"

Operand = tuple[Axes, Sequence[int]]

rule("mean_over_heads")(unrelated)  # the rehearsal finds the callers that use it


def _operand(op: Op, tensor: Tensor) -> Operand:
    return op.axes(tensor), tensor.shape


def _batch_axes(op: Op, operands: Sequence[Operand], shape: Sequence[int]) -> tuple[Axes, Labels | None]:
    """Tie the axes along which the product is repeated. Returns them, and the one that holds the heads."""
    axes = broadcast_axes(op, operands, shape)
    heads = None
    for back, tied in enumerate(axes, -len(axes)):
        own = [labels for each, _ in operands if len(each) >= -back and (labels := each[back]) is not None]
        factors = [labels for labels in own if op.ledger.is_factor(labels)]
        if factors and heads is None:
            heads = max(factors, key=lambda labels: len(np.unique(labels)))  # keys may be shared between heads
        else:
            op.freeze(tied, because=FEEDS_ATTENTION, kind=ATTENTION)
    return axes, heads


def _channels(op: Op, axes: Axes) -> list[Labels]:
    return [labels for labels in axes if labels is not None and op.ledger.rank(labels) >= Birth.FACTOR]


def _record(op: Op, heads: Labels | None, summed: Axes, others: Axes, macs: int, *, can_narrow: bool = False) -> None:
    features = [labels for labels in (*summed, *others) if labels is not None]
    channels = _channels(op, [*features])
    if heads is not None or channels:
        reason = op.reason(FEEDS_ATTENTION, ATTENTION)
        op.watch.tracer.products.append(Product(heads, features, can_narrow, reason, bool(_channels(op, others))))
        _charge(op, channels[:1] if heads is None else [heads, *channels[:1]], macs)
    if not (can_narrow and (heads is not None or channels)):
        op.freeze(*features, because=FEEDS_ATTENTION, kind=ATTENTION)


def _charge(op: Op, axes: list[Labels], macs: int) -> None:
    """Put the product's cost down to the last layer that wrote these channels."""
    origins = [op.ledger.origin(label) for label in np.unique(np.concatenate(axes))]
    for call in reversed(op.watch.calls):
        if len(found := np.flatnonzero(np.isin(op.watch.tracer.layers[call.layer].outputs, origins))):
            op.watch.calls.append(CallCost(call.layer, macs, 0, tuple(found.tolist())))
            break


@rule("bmm", "baddbmm", "sparse_mm")
def product(op: Op) -> None:
    added = op.input if op.name == "baddbmm" else None
    left, right = (op.arg(1, "batch1"), op.arg(2, "batch2")) if added is not None else op.inputs[:2]
    if min(left.ndim, right.ndim) < 2:
        op.freeze_all(FEEDS_ATTENTION, ATTENTION)
        return
    operands = [(op.axes(x)[:-2], x.shape[:-2]) for x in (left, right)]
    batch, heads = _batch_axes(op, operands, op.output.shape[:-2])
    (rows, left_summed), (right_summed, columns) = op.axes(left)[-2:], op.axes(right)[-2:]
    summed, macs = op.tie(left_summed, right_summed), op.output.numel() * left.shape[-1]
    follows_scores = any(product.reason.module == op.watch.path for product in op.watch.tracer.products)
    mixes_rows = heads is None and not follows_scores and not _channels(op, [rows, summed])
    op.freeze(rows, because=FEEDS_ATTENTION, kind=ATTENTION)
    if mixes_rows and (channels := _channels(op, [columns])):  # as an adjacency matrix does, channel by channel
        op.freeze(summed, because=FEEDS_ATTENTION, kind=ATTENTION)
        _charge(op, channels, macs * (left.layout == torch.strided))  # a sparse product is not counted
        axes = [*batch, None, columns]
    else:
        can_narrow = left.ndim == right.ndim == 4 and (summed is None) != (columns is None)
        _record(op, heads, [summed], [columns], macs, can_narrow=can_narrow)
        axes = [*batch, None, columns if can_narrow else None]
    if added is not None:
        axes = broadcast_axes(op, [(axes, op.output.shape), _operand(op, added)], op.output.shape)
    op.label(axes)


@rule("scaled_dot_product_attention")
def attention(op: Op) -> None:
    query, key, value = (op.arg(position, name) for position, name in enumerate(("query", "key", "value")))
    tensors = [query, key, value, *(mask for mask in [op.arg(3, "attn_mask")] if mask is not None)]
    operands = [(op.axes(x)[:-2], list(x.shape[:-2])) for x in tensors]
    if op.kwargs.get("enable_gqa"):
        for axes, shape in operands[1:3]:
            if (shared := axes[-1]) is not None:
                axes[-1], shape[-1] = np.repeat(shared, query.shape[-3] // shape[-1]), query.shape[-3]
            elif shape[-1] > 1:
                shape[-1] = query.shape[-3]
    batch, heads = _batch_axes(op, operands, op.output.shape[:-2])
    macs = op.output.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])
    _record(op, heads, [], [labels for x in tensors for labels in op.axes(x)[-2:]], macs)
    op.label([*batch, None, None])


@rule("einsum")
def einsum(op: Op) -> None:
    terms, arrow, result = op.args[0].replace(" ", "").partition("->")
    if len(op.inputs) != 2 or not arrow:
        op.freeze_all(FEEDS_ATTENTION, ATTENTION)
        return
    letters = [_letters(term, x) for term, x in zip(terms.split(","), op.inputs, strict=True)]
    kept = _letters(result, op.output)
    labels = [dict(zip(own, op.axes(x), strict=True)) for own, x in zip(letters, op.inputs, strict=True)]
    sizes = [dict(zip(own, x.shape, strict=True)) for own, x in zip(letters, op.inputs, strict=True)]
    # One operand alone has the heads where the other is a table for all of them, as of relative positions.
    factors = [[at for at, axis in own.items() if axis is not None and op.ledger.is_factor(axis)] for own in labels]
    alone = [] if all(factors) else [at for at in (*factors[0], *factors[1]) if at in kept][:1]
    shared = [letter for letter in kept if letter in alone or all(letter in own for own in letters)]
    pairs = zip(labels, sizes, strict=True)
    operands = [([x.get(at) for at in shared], [n.get(at, 1) for at in shared]) for x, n in pairs]
    batch, heads = _batch_axes(op, operands, [op.output.shape[kept.index(letter)] for letter in shared])
    macs = math.prod(max(own.get(letter, 1) for own in sizes) for letter in {*letters[0], *letters[1]})
    summed = [axis for own in labels for letter, axis in own.items() if letter not in kept]
    others = [axis for own in labels for letter, axis in own.items() if letter in kept and letter not in shared]
    _record(op, heads, summed, others, macs)
    op.label([batch[shared.index(letter)] if letter in shared else None for letter in kept])


def _letters(term: str, tensor: Tensor) -> list[str]:
    """A name for each axis. Those of an ellipsis are numbered from the right, as they broadcast."""
    before, dots, after = term.partition("...")
    spanned = tensor.ndim - len(before + after) if dots else 0
    names = [*before, *(f".{back}" for back in range(-spanned, 0)), *after]
    if len(set(names)) != len(names):
        raise ValueError("it takes a diagonal")
    return names
