"""The predictions that a cut leaves unchanged: the top class of each sample, pixel or token, or the objects found."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from prunekit.graph import Structure
from prunekit.graph.structure import Output
from prunekit.utils.nested import Address

_OBJECT_FIELDS = ("boxes", "labels", "scores")
_SURE, _SAME_PLACE = 0.3, 0.5  # the score of an object that counts, and the overlap at which it is found again


def class_axes(structure: Structure, outputs: Sequence[Output]) -> dict[str | Address, int]:
    """The tensors whose top channel is a prediction, by address or by head, each with its axis of classes."""

    def classes(output: Output) -> int:
        return output.shape[output.channel_axis] if output.channel_axis else 0

    heads = [output for output in outputs if output.address is None and classes(output) > 1]
    names = {head.layers[0] for head in heads}
    # What is returned comes first, since a head's map may yet be pooled, or averaged with another's.
    returned = [out for out in structure.returned if classes(out) > 1 and (names >= {*out.layers} or out in outputs)]
    for found in (returned, heads):
        if rows := [output for output in found if output.kind == "logits"]:
            return {output.layers[0] if output.address is None else output.address: 1 for output in rows}
    if not heads or len(structure.heads) > 2:  # one for the classes, and perhaps one for boxes; more are a pyramid's
        return {}
    widest = max(heads, key=classes)
    return {widest.layers[0]: widest.channel_axis or 0}


def returns_objects(structure: Structure) -> bool:
    return {*_OBJECT_FIELDS} <= {output.address[-1] for output in structure.returned if output.address}


class Predictions:
    """The predictions of one pass.

    Attributes:
        classes: By head and call, or by address.
        objects: For each image, its boxes, labels and scores.
    """

    def __init__(self) -> None:
        self.classes: dict[tuple[str | Address, int], Tensor] = {}
        self.objects: dict[Address, list[Tensor]] = {}

    def take_objects(self, result: Mapping[Address, Tensor]) -> None:
        for image in (address[:-1] for address in result if address[-1:] == _OBJECT_FIELDS[:1]):
            if all((*image, name) in result for name in _OBJECT_FIELDS):
                self.objects[image] = [result[(*image, name)].cpu() for name in _OBJECT_FIELDS]

    def unchanged(self, dense: "Predictions") -> tuple[int, int]:
        """How many of the dense model's predictions are among these, and how many it made."""
        same = total = 0
        for key, classes in dense.classes.items():
            if key in self.classes and self.classes[key].shape == classes.shape:
                same, total = same + int((self.classes[key] == classes).sum()), total + classes.numel()
        for image in dense.objects.keys() & self.objects.keys():
            found = _found_again(dense.objects[image], self.objects[image])
            same, total = same + int(found.sum()), total + len(found)
        return same, total


def _found_again(dense: list[Tensor], ours: list[Tensor]) -> Tensor:
    """For each object that the dense model is sure of, whether it is still there, with at least half its score."""
    from torchvision.ops import box_iou  # which takes a second to import

    boxes, labels, scores = (field[dense[2] >= _SURE] for field in dense)
    is_alike = (labels[:, None] == ours[1]) & (2 * ours[2] >= scores[:, None])
    return (is_alike & (box_iou(boxes, ours[0]) >= _SAME_PLACE)).any(1)
