"""The predictions that a cut leaves unchanged: the top class of each sample, pixel or token, or the objects found."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from prunekit.graph import Structure
from prunekit.graph.structure import Output
from prunekit.utils.nested import Address

_OBJECT_FIELDS = ("boxes", "labels", "scores")
_SURE, _SAME_PLACE = 0.3, 0.5  # the score of an object that counts, and the overlap at which it is found again


def predicting_heads(structure: Structure, outputs: Sequence[Output]) -> dict[str, int]:
    """The heads whose top channel is a prediction, each with its axis of classes."""
    heads = [out for out in outputs if out.address is None and out.channel_axis and out.shape[out.channel_axis] > 1]
    rows = [head for head in heads if head.kind == "logits"]
    if not rows and len(structure.heads) <= 2:  # one for the classes, and perhaps one for boxes; more are a pyramid's
        rows = sorted(heads, key=lambda head: head.shape[head.channel_axis or 0])[-1:]
    return {head.layers[0]: head.channel_axis or 0 for head in rows}


def returns_objects(structure: Structure) -> bool:
    return {*_OBJECT_FIELDS} <= {output.address[-1] for output in structure.returned if output.address}


class Predictions:
    """Those of one pass.

    Attributes:
        classes: By head and call.
        objects: For each image, its boxes, labels and scores.
    """

    def __init__(self) -> None:
        self.classes: dict[tuple[str, int], Tensor] = {}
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
