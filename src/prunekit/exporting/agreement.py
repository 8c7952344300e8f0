"""Whether a reloaded file computes what the model does."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from prunekit.errors import ExportError, warn
from prunekit.exporting.prepared import Free, PreparedModel
from prunekit.exporting.probes import probes
from prunekit.exporting.result import Exported
from prunekit.utils.nested import map_nested, tensors_in

Runner = Callable[[Sequence[Tensor]], Sequence[Tensor]]

TOLERANCE = 1e-3  # of an output's largest value
# Rounding may tip a box over a threshold or reorder two, and NMS then keeps other boxes.
_MOST_UNMATCHED = 0.1
_TIE = 1e-5


def verify(prepared: PreparedModel, run: Runner, free: Free) -> Exported:
    """Raise unless `run` agrees with the model on the example, on other values, and on other sizes where `free`."""
    result = Exported(prepared.shapes(free), prepared.output_names)
    found_objects = False
    for probe in probes(prepared, free):
        shapes = [list(tensor.shape) for tensor in probe]
        try:
            expected = prepared.run(probe)
        except Exception:
            if shapes == [list(tensor.shape) for tensor in prepared.example]:
                continue  # the model refuses these values
            raise
        actual, wanted = run([tensor.clone() for tensor in probe]), tensors_in(expected)
        try:
            if len(actual) != len(wanted):
                raise ExportError(f"it gives {len(actual)} tensors, not {len(wanted)}")
            if prepared.is_detector:
                differences = list(map(_between_detections, shaped_like(expected, actual), expected))
                found_objects |= any(len(image["scores"]) for image in expected)
            else:
                differences = list(map(_between, prepared.output_names, actual, wanted))
        except ExportError as error:
            which = "the example" if probe is prepared.example else f"another input, of shape {shapes}"
            raise ExportError(f"The file disagrees with the model on {which}: {error}.") from None
        result.checked += 1
        result.difference = max(result.difference, *differences)
    if prepared.is_detector:
        run([torch.zeros_like(tensor) for tensor in prepared.example])  # all its scores tie, but it must not fail
    if prepared.is_detector and not found_objects:
        warn("The detector finds nothing in the example, so no box could be compared. Export with a real image.")
    return result


def shaped_like(structure: Any, tensors: Sequence[Tensor]) -> Any:
    supply = iter(tensors)
    return map_nested(lambda _: next(supply), structure)


def _between(name: str, actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        raise ExportError(f"'{name}' has shape {list(actual.shape)}, not {list(expected.shape)}")
    if not expected.is_floating_point():
        # An argmax may flip where two values are nearly equal.
        if (share := float((actual != expected).sum()) / max(1, expected.numel())) > TOLERANCE:
            raise ExportError(f"{share:.1%} of '{name}' differs")
        return 0.0
    finite = expected.isfinite()
    if not torch.allclose(actual[~finite].float(), expected[~finite].float(), equal_nan=True):
        raise ExportError(f"'{name}' is NaN or infinite in other places")
    if not finite.any():
        return 0.0
    difference = float((actual - expected)[finite].abs().max()) / max(float(expected[finite].abs().max()), 1e-6)
    if not difference <= TOLERANCE:
        raise ExportError(f"'{name}' is off by {difference:.2g} of its largest value")
    return difference


def _between_detections(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
    """As sets. Among equal scores each runtime keeps other boxes, so those are only counted."""
    found, wanted = len(actual["scores"]), len(expected["scores"])
    if abs(found - wanted) > 2 * _MOST_UNMATCHED * max(found, wanted):
        raise ExportError(f"it finds {found} objects, not {wanted}")
    if not wanted:
        return 0.0
    scores, boxes = expected["scores"], expected["boxes"]
    gaps = torch.maximum(
        torch.cdist(boxes, actual["boxes"].float(), p=torch.inf) / boxes.abs().max().clamp(min=1),
        (scores[:, None] - actual["scores"]).abs() / scores.abs().max(),
    )
    gap, partner = gaps.masked_fill(expected["labels"][:, None] != actual["labels"], 1).min(dim=1)
    matched = gap <= TOLERANCE
    distinct = ((scores[:, None] - scores).abs() <= _TIE * scores[:, None].abs()).sum(dim=1) == 1
    if (missed := int((distinct & ~matched).sum())) > _MOST_UNMATCHED * wanted:
        raise ExportError(f"{missed} of {wanted} detections have another box, score or label")
    for name in expected.keys() - {"boxes", "scores", "labels"}:
        ours, theirs = actual[name][partner[matched]], expected[name][matched]
        # By the mean: a mask moves by a whole pixel when its box is rounded the other way.
        if ours.shape != theirs.shape or (ours - theirs).abs().sum() > _MOST_UNMATCHED * theirs.abs().sum():
            raise ExportError(f"the detections have other '{name}'")
    return float(gap[matched].max()) if matched.any() else 0.0
