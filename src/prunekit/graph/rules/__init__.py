"""What each family of ops does to channels. An op without a rule freezes the channels that it touches."""

from prunekit.graph.layers import KINDS
from prunekit.graph.op import RULES, Op, Rule

# Importing a family registers its rules.
from prunekit.graph.rules import (  # noqa: F401
    elementwise,
    indexing,
    joining,
    mixing,
    norms,
    recurrent,
    reducing,
    reshaping,
    spatial,
)


def apply_rule(op: Op) -> None:
    known = RULES.get(op.name)
    if known is None and elementwise.is_pointwise(op.name):
        known = elementwise.broadcast
    if statistics := op.watch.statistics:
        meets = [labels for tensor in op.inputs for labels in op.axes(tensor)] if known is elementwise.broadcast else []
        statistics.follow(op.inputs, op.outputs, meets, is_layer=op.name in KINDS)
    _run(op, known)


def _run(op: Op, known: Rule | None) -> None:
    if known is None:
        is_loss = op.name.endswith("_loss") or "cross_entropy" in op.name or op.name == "kl_div"
        op.freeze_all("reaches the loss" if is_loss else f"passes through `{op.name}`, which has no rule")
        return
    try:
        known(op)
    except (AttributeError, IndexError, TypeError, ValueError, ZeroDivisionError) as error:
        op.freeze_all(f"passes through a use of `{op.name}` that its rule does not cover: {error}")
