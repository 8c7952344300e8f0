"""Reading a step's autograd graph forwards: what becomes of a tensor on its way to the loss."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from prunekit.utils.forwards import autograd_nodes

Node = Any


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
