"""Ops that mix channels: the layers, where groups begin and end, and attention."""

import numpy as np

from prunekit.graph.layers import KINDS, LayerCall
from prunekit.graph.ledger import Labels
from prunekit.graph.op import Op, rule
from prunekit.graph.reasons import ATTENTION

FEEDS_ATTENTION = "feeds attention heads, or another product of two activations"


@rule(*KINDS)
def layer(op: Op) -> None:
    call = LayerCall.of(op.name, op.args, op.kwargs)
    if call is None or not op.is_weight(call.weight):
        if KINDS[op.name] == "matmul":
            _product_of_activations(op)
        else:
            op.freeze_all(f"meets a `{op.name}` whose weight is not a parameter or a saved buffer")
        return
    channel, (reads, writes) = call.channel_axis, call.weight_axes
    axes = op.carry(channel, because=f"lies on an axis that `{op.name}` does not take for channels")
    weight = op.carry(*((0, 1) if call.groups == 1 else (0,)), because="is a kernel's size", of=call.weight)
    sizes = call.input.shape[channel], op.output.shape[channel]
    if call.groups == 1:
        inputs, outputs = op.tie(axes[channel], weight[reads]), weight[writes]
    else:
        sides = [axes[channel], weight[0]]
        table = np.hstack([_by_group(labels, call.groups) for labels in sides])
        leaders = op.tie_rows(table)
        inputs, outputs = (np.repeat(leaders, size // call.groups) for size in sizes)
    if call.bias is not None:
        outputs = op.tie(outputs, op.axes(call.bias)[0])
    if outputs is not None:
        op.ledger.mark_produced(outputs)
    axes[channel] = outputs
    op.label(axes)
    inputs, outputs = (np.zeros(n, int) if x is None else x for x, n in zip((inputs, outputs), sizes, strict=True))
    op.watch.saw_layer(op, call, inputs, outputs)


def _by_group(labels: Labels | None, groups: int) -> np.ndarray:
    return np.zeros((groups, 1), int) if labels is None else labels.reshape(groups, -1)


def _product_of_activations(op: Op) -> None:
    """Attention written out, on (batch, heads, tokens, channels): only the channels within a head may change."""
    left, right = op.inputs[:2]
    if left.ndim != 4 or right.ndim != 4:
        op.freeze_all(FEEDS_ATTENTION, ATTENTION)
        return
    summed = op.tie(
        op.carry(3, because=FEEDS_ATTENTION, kind=ATTENTION, of=left)[3],
        op.carry(2, 3, because=FEEDS_ATTENTION, kind=ATTENTION, of=right)[2],
    )
    carried = op.axes(right)[3]
    op.label([None, None, None, carried])
    if summed is not None and carried is not None:
        op.freeze_all(FEEDS_ATTENTION, ATTENTION)
    elif (labels := carried if summed is None else summed) is not None:
        op.watch.saw_attention(labels, op.output.numel() * left.shape[3])


@rule("scaled_dot_product_attention", "bmm", "baddbmm", "einsum")
def attention(op: Op) -> None:
    op.freeze_all(FEEDS_ATTENTION, ATTENTION)


EMBEDDING = "is the embedding width of an attention block"


@rule("multi_head_attention_forward")
def attention_block(op: Op) -> None:
    op.freeze_all(EMBEDDING)


@rule("embedding")
def lookup(op: Op) -> None:
    indices, table = op.inputs[:2]
    op.carry(because="is used as an index", of=indices)
    op.label([None] * indices.ndim + op.carry(1, because="is a table's rows", of=table)[1:])
