"""Finding the outputs that the loss reads, and what kind of values they are."""

from dataclasses import dataclass

from torch import Tensor

from prunekit.distill.automatic import loss_graph
from prunekit.distill.automatic.loss_graph import LossGraph
from prunekit.distill.automatic.module_outputs import Output

_CANCELS = 0.02  # the share of a sum that is left by rounding, in bfloat16


@dataclass
class Head:
    """A last layer's output, and the later forms of it that modules return, the best to compare first."""

    forms: list[Output]
    has_softmax: bool
    has_sigmoid: bool


def find_heads(outputs: list[Output], graph: LossGraph) -> list[Head]:
    # An enclosing module may return the same tensor. The innermost comes first.
    unread = [output for output in outputs if output.value is not None and output.edge.node in graph.nodes]
    by_edge: dict[object, Output] = {}
    for output in unread:
        if output.is_from_layer:
            by_edge.setdefault(output.edge[:2], output)
    heads, covered = [], set()
    for last in by_edge.values():
        start = [last.edge.node]
        if start[0] in covered:
            continue
        rearranged, resampled = (graph.after(start, ops) for ops in (loss_graph.rearranges, loss_graph.resamples))
        covered |= resampled
        forms = [output for output in unread if output.edge.node in resampled]
        newest: dict[object, int] = {}
        for index, output in enumerate(forms):
            newest.setdefault(output.edge[:2], index)
        # The last rearrangement has the levels joined and the classes on an axis of their own. Upsampling only costs.
        forms.sort(key=lambda output: (output.edge.node not in rearranged, -newest[output.edge[:2]]))
        later = graph.after(start)
        has = {test: any(map(test, later)) for test in (loss_graph.is_softmax, loss_graph.is_sigmoid)}
        # Boxes as shares of the image pass a sigmoid too, and then meet a distance.
        is_regressed = any(map(loss_graph.is_distance, later)) and not any(map(loss_graph.is_sigmoid_loss, later))
        heads.append(Head(forms, has[loss_graph.is_softmax], has[loss_graph.is_sigmoid] and not is_regressed))
    return heads


def softmax_axis(gradients: list[Tensor]) -> int | None:
    """The axis over which the loss takes one softmax: adding a constant along it changes nothing.

    None if there is none, or if the axis holds several softmaxes, as a box's four sides do in some detectors.
    """

    def left_over(tensors: list[Tensor], axis: int) -> Tensor:
        """For each group (on the axis before `axis`), the share of the gradient that does not cancel."""
        net = sum(tensor.sum(axis).abs().sum(0) for tensor in tensors)
        return net / sum(tensor.abs().sum(axis).sum(0) for tensor in tensors)  # type: ignore[return-value]

    def cancels(axis: int, groups: int) -> bool:
        rows = [g.movedim(axis, -1).reshape(-1, groups, g.shape[axis] // groups) for g in gradients]
        return bool((left_over(rows, 2) < _CANCELS).all())

    first = gradients[0]
    for axis in dict.fromkeys((1, first.ndim - 1, *range(1, first.ndim))):
        size = first.shape[axis]
        if size > 1 and all(g.shape[axis : axis + 1] == (size,) for g in gradients) and cancels(axis, 1):
            is_split = any(cancels(axis, groups) for groups in range(2, size // 2 + 1) if size % groups == 0)
            return None if is_split else axis
    return None
