"""Whether a reloaded file computes what the model does."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from prunekit.errors import ExportError, warn
from prunekit.exporting.free_axes import Sizes, at_sizes
from prunekit.exporting.prepared import BATCH, SIZE, Free, PreparedModel
from prunekit.exporting.result import Exported
from prunekit.surgery.edits import merges_tokens
from prunekit.utils.failures import raise_machine_failure
from prunekit.utils.nested import map_nested, tensors_in

Runner = Callable[[Sequence[Tensor]], Sequence[Tensor]]

TOLERANCE = 1e-3  # of an output's largest value
# Where the values lie close together, far from zero: a share of their range, above float32's own rounding.
_RANGE_TOLERANCE, _ROUNDING = 1e-2, 2e-5
_FEWEST_FOR_A_RANGE = 8
# Rounding may tip a box over a threshold or reorder two, and NMS then keeps other boxes.
_MOST_UNMATCHED = 0.1
_TIE = 1e-5
_TRIES_AFTER_A_TIE = 3


class Disagreement(ExportError):
    """A file gives other results than its model, or none, for an input with these `sizes`."""

    def __init__(self, message: str, sizes: Sizes | None = None, *, is_refusal: bool = False) -> None:
        super().__init__(message)
        self.sizes, self.is_refusal = sizes or {}, is_refusal


def verify(prepared: PreparedModel, run: Runner, free: Free) -> Exported:
    """Raise unless `run` agrees with the model on the example, on other values, and on other sizes where `free`."""
    result = Exported(prepared.shapes(free), prepared.output_names)
    probes: list[Sizes | None] = [None, {}]
    probes += [{batch: size} for batch in prepared.axes({BATCH} & set(free)) for size in (1, 3)]
    if axes := prepared.axes({SIZE} & set(free)):
        probes += [{axis: axis.others[(turn + at) % 2] for at, axis in enumerate(axes)} for turn in (0, 1)]
    for sizes in probes:
        difference = compare(prepared, run, sizes)
        if difference is None and sizes and prepared.batch_axis in sizes:
            raise ExportError("The model itself takes only some batch sizes.")
        if difference is not None:
            result.checked += 1
            result.difference = max(result.difference, difference)
    if prepared.is_detector:
        run([torch.zeros_like(tensor) for tensor in prepared.example])  # all its scores tie, but it must not fail
        if not any(len(image["scores"]) for image in prepared.output):
            warn("The detector finds nothing in the example, so no box could be compared. Export with a real image.")
    return result


def compare(prepared: PreparedModel, run: Runner, sizes: Sizes | None) -> float | None:
    """How far `run` is from the model on other values of these sizes, or with None on the example itself.

    Returns None if the model refuses that input, and raises a `Disagreement` if they are too far apart.
    """
    resized, seed = at_sizes(prepared.example, sizes or {}), sum((sizes or {}).values())
    try:
        return _compare_on(resized if sizes is None else _perturbed(resized, seed), prepared, run, sizes)
    except Disagreement as error:
        # Where two pairs of tokens are equally close, rounding says which is merged. A fault shows on any values.
        if not error.is_refusal and merges_tokens(prepared.model):
            for turn in range(1, _TRIES_AFTER_A_TIE + 1):
                with suppress(Disagreement):
                    return _compare_on(_perturbed(resized, seed + turn), prepared, run, sizes)
        raise


def _compare_on(probe: Sequence[Tensor], prepared: PreparedModel, run: Runner, sizes: Sizes | None) -> float | None:
    which = "the example" if sizes is None else f"another input, of shape {[list(tensor.shape) for tensor in probe]}"
    try:
        expected = prepared.run(probe)
    except Exception as error:
        raise_machine_failure(error)
        return None
    try:
        actual, wanted = run([tensor.clone() for tensor in probe]), tensors_in(expected)
    except Exception as error:
        raise_machine_failure(error)
        raise Disagreement(f"The file refuses {which} ({first_line(error)}).", sizes, is_refusal=True) from error
    try:
        if len(actual) != len(wanted):
            raise ExportError(f"it gives {len(actual)} tensors, not {len(wanted)}")
        if prepared.is_detector:
            return max(map(_between_detections, shaped_like(expected, actual), expected))
        return max(map(_between, prepared.output_names, actual, wanted))
    except ExportError as error:
        raise Disagreement(f"The file disagrees with the model on {which}: {error}.", sizes) from None


def first_line(error: BaseException) -> str:
    """The start of an error's message. An exporter's goes on with the whole graph."""
    return textwrap.shorten(next(iter(str(error).strip().splitlines()), ""), 300).rstrip(".")


def _perturbed(tensors: Sequence[Tensor], seed: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    changed = []
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.numel():
            # Little noise on a real image, so that a detector still finds its objects.
            scale = float(tensor.max() - tensor.min()) / 50 or 1.0
            tensor = tensor + scale * torch.rand(tensor.shape, generator=generator)
        changed.append(tensor.flip(-1) if tensor.ndim > 1 else tensor.clone())
    return changed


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
    values, gap = expected[finite], float((actual - expected)[finite].abs().max())
    largest, spread = max(float(values.abs().max()), 1e-6), float(values.max() - values.min())
    if not (difference := gap / largest) <= TOLERANCE:
        raise ExportError(f"'{name}' is off by {difference:.2g} of its largest value")
    if len(values) >= _FEWEST_FOR_A_RANGE and gap > _RANGE_TOLERANCE * spread + _ROUNDING * largest:
        raise ExportError(f"'{name}' is off by {gap:.2g}, and its values span only {spread:.2g}")
    return difference


def _between_detections(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
    """The difference between two sets of detections. Among equal scores each runtime keeps other boxes."""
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
