"""Finding the outputs that the loss reads, and what kind of values they are."""

from dataclasses import dataclass

import torch
from torch import Tensor

from prunekit.distill.automatic import loss_graph
from prunekit.distill.automatic.loss_graph import LossGraph, Node
from prunekit.distill.automatic.module_outputs import Output

_CANCELS = 0.02  # the share of a sum that is left by rounding, in bfloat16


@dataclass
class Head:
    """A last layer's output, and the later forms of it that modules return, the best to compare first."""

    forms: list[Output]
    has_softmax: bool
    has_sigmoid: bool


def find_heads(outputs: list[Output], graph: LossGraph) -> list[Head]:
    """The layers whose outputs reach the loss and no further layer."""
    unread = [output for output in outputs if not output.feeds_layer and output.node in graph.nodes]
    # Enclosing modules may return the same tensor. They come later, and share the innermost one's place.
    order: dict[tuple[Node, int], int] = {}
    places = {out: order.setdefault((out.node, out.edge.output_nr), len(order)) for out in unread if out.edge}
    heads: list[Head] = []
    for last in unread:
        if not last.is_from_layer or any(last in head.forms for head in heads):
            continue
        # A module that only rescales its last layer's output, as by a learned temperature, adds no head.
        inner = [form for head in heads for form in head.forms if last.call in form.call.enclosing()]
        if any(form.shape == last.shape and last.node in graph.after([form.node]) for form in inner):
            continue
        finished = graph.after([last.node], loss_graph.finishes_head)
        enlarged = graph.after(filter(loss_graph.upsamples, finished), loss_graph.rearranges)
        # The last form has the levels joined and the classes on an axis of their own. Upsampling only costs time.
        forms = sorted((out for out in unread if out.node in finished), key=lambda o: (o.node in enlarged, -places[o]))
        later = graph.after([last.node])
        # Boxes as shares of the image pass a sigmoid too, and then meet a distance.
        is_regressed = any(map(loss_graph.is_distance, later)) and not any(map(loss_graph.is_sigmoid_loss, later))
        has_sigmoid = any(map(loss_graph.is_sigmoid, later)) and not is_regressed
        heads.append(Head(forms, any(map(loss_graph.is_softmax, later)), has_sigmoid))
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
