"""The layers: ops that mix channels by a weight, where groups begin and end."""

import numpy as np

from prunekit.graph.layers import KINDS, LayerCall
from prunekit.graph.ledger import Labels
from prunekit.graph.op import Op, rule
from prunekit.graph.reasons import ATTENTION
from prunekit.graph.rules.products import product


@rule(*KINDS)
def layer(op: Op) -> None:
    call = LayerCall.of(op.name, op.args, op.kwargs)
    if call is None or not op.is_weight(call.weight) or _is_table_for_heads(op, call):
        if op.name == "addmm":
            op.freeze_all("meets an `addmm` that is more than a product with a weight, plus a bias")
        elif KINDS[op.name] == "matmul":
            product(op)
        else:
            op.freeze_all(f"meets a `{op.name}` whose weight is not a parameter or a saved buffer")
        return
    channel, (reads, writes) = call.channel_axis, call.weight_axes
    axes = op.carry(channel, because=f"lies on an axis that `{op.name}` does not take for channels", of=call.input)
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
    op.record_layer(call, inputs, outputs)


def _is_table_for_heads(op: Op, call: LayerCall) -> bool:
    """Whether every head meets the same matrix, as queries meet relative positions. That is a part of attention."""
    factors = [labels is not None and op.ledger.is_factor(labels) for labels in op.axes(call.input)]
    return op.name == "matmul" and factors[-1] and any(factors[:-2])


def _by_group(labels: Labels | None, groups: int) -> np.ndarray:
    return np.zeros((groups, 1), int) if labels is None else labels.reshape(groups, -1)


@rule("multi_head_attention_forward")
def opaque_attention(op: Op) -> None:
    op.freeze_all("enters a call of `multi_head_attention_forward` that cannot be followed", ATTENTION)


@rule("embedding")
def lookup(op: Op) -> None:
    indices, table = op.inputs[:2]
    op.carry(because="is used as an index", of=indices)
    op.label([None] * indices.ndim + op.carry(1, because="is a table's rows", of=table)[1:])
