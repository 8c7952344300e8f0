"""Finding, in a step's autograd graph, the outputs that the loss reads and what it does with them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from prunekit.distill.automatic.module_outputs import ModuleOutput
from prunekit.utils.forwards import autograd_nodes

Node = Any
_CANCELS = 0.02  # the share of a sum that is left by rounding, in bfloat16


def _ops(*names: str) -> Callable[[Node], bool]:
    pattern = re.compile(rf"({'|'.join(names)})Backward\d*")
    return lambda node: bool(pattern.fullmatch(node.name()))


_REARRANGING = (
    *("View", "UnsafeView", "ReshapeAlias", "Permute", "Transpose", "T", "Squeeze", "Unsqueeze"),
    *("Clone", "ToCopy", "Alias", "Cat", "Stack"),
)
rearranges = _ops(*_REARRANGING)
upsamples = _ops(r"Upsample\w+")
# What a network may do to its last layer's output before that counts as logits.
finishes_head = _ops(*_REARRANGING, r"Upsample\w+", "Mean", r"(Adaptive)?AvgPool\dD", "Add", "Relu")
is_softmax = _ops("Softmax", "LogSoftmax", "Logsumexp")
is_sigmoid = _ops("Sigmoid", "LogSigmoid", "Softplus", "BinaryCrossEntropyWithLogits", "SoftMarginLoss")
is_sigmoid_loss = _ops("BinaryCrossEntropy", "BinaryCrossEntropyWithLogits")
is_distance = _ops("Abs", "SmoothL1Loss", "HuberLoss", "MseLoss")
_gathers = _ops("Gather")


def selects_rows(node: Node) -> bool:
    """Whether the op picks by indices or boxes, which the teacher would choose differently."""
    return _gathers(node) or "roi" in node.name().lower()


class LossGraph:
    """The autograd graph of a loss, read forwards: what becomes of a tensor on its way there."""

    def __init__(self, loss: Tensor) -> None:
        self.nodes = set(autograd_nodes(loss))
        self._readers: dict[Node, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for earlier, _ in node.next_functions:
                self._readers[earlier].append(node)

    def trainable(self) -> set[Node]:
        """The nodes that a parameter's gradient passes. A pruner may also track the gradients of frozen layers."""
        return self.after(node for node in self.nodes if isinstance(getattr(node, "variable", None), nn.Parameter))

    def after(self, starts: Iterable[Node], through: Callable[[Node], bool] = lambda _: True) -> set[Node]:
        """`starts`, and the nodes that are computed from them by ops that pass `through`."""
        found = set(starts)
        waiting = list(found)
        while waiting:
            readers = {node for node in self._readers[waiting.pop()] if node not in found and through(node)}
            found |= readers
            waiting += readers
        return found


@dataclass
class Head:
    """A last layer's output, and the later forms of it that modules return, the best to compare first."""

    forms: list[ModuleOutput]
    has_softmax: bool
    has_sigmoid: bool


def find_heads(outputs: list[ModuleOutput], graph: LossGraph) -> list[Head]:
    """The layers whose outputs reach the loss and no further layer."""
    unread = [output for output in outputs if not output.feeds_layer and output.node in graph.nodes]
    # Enclosing modules may return the same tensor. They come later, and share the innermost one's position.
    order: dict[tuple[Node, int], int] = {}
    order_of = {out: order.setdefault((out.node, out.edge.output_nr), len(order)) for out in unread if out.edge}
    heads: list[Head] = []
    for last in unread:
        if not last.is_from_layer or any(last in head.forms for head in heads):
            continue
        # A module that only rescales its last layer's output, as by a learned temperature, adds no head.
        inner = [form for head in heads for form in head.forms if last.call in form.call.enclosing()]
        if any(form.shape == last.shape and last.node in graph.after([form.node]) for form in inner):
            continue
        finished = graph.after([last.node], finishes_head)
        enlarged = graph.after(filter(upsamples, finished), rearranges)
        # The last form has the levels joined and the classes on an axis of their own. Upsampling only costs time.
        forms = sorted(
            (out for out in unread if out.node in finished), key=lambda o: (o.node in enlarged, -order_of[o])
        )
        later = graph.after([last.node])
        # Boxes as shares of the image pass a sigmoid too, and then meet a distance.
        is_regressed = any(map(is_distance, later)) and not any(map(is_sigmoid_loss, later))
        has_sigmoid = any(map(is_sigmoid, later)) and not is_regressed
        heads.append(Head(forms, any(map(is_softmax, later)), has_sigmoid))
    return heads


def softmax_axis(gradients: list[Tensor]) -> int | None:
    """The axis over which the loss takes one softmax: adding a constant along it changes nothing.

    None if there is none, or if the axis holds several softmaxes, as a box's four sides do in some detectors.
    """

    def cancels(axis: int, groups: int) -> bool:
        rows = torch.cat([g.movedim(axis, -1).reshape(-1, groups, g.shape[axis] // groups) for g in gradients])
        return bool((rows.sum(2).abs().sum(0) < _CANCELS * rows.abs().sum((0, 2))).all())

    first = gradients[0]
    for axis in dict.fromkeys((1, first.ndim - 1, *range(1, first.ndim))):
        size = first.shape[axis]
        if size > 1 and all(g.shape[axis : axis + 1] == (size,) for g in gradients) and cancels(axis, 1):
            is_split = any(cancels(axis, groups) for groups in range(2, size // 2 + 1) if size % groups == 0)
            return None if is_split else axis
    return None
