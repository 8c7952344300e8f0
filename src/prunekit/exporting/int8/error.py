"""How far the outputs of an INT8 file are from the float file's. `Quantized` defines the two figures."""

from collections.abc import Sequence

import torch
from torch import Tensor

from prunekit.exporting.agreement import shaped_like
from prunekit.exporting.prepared import PreparedModel

Outputs = Sequence[Sequence[Tensor]]  # of each call

_SAME_OBJECT_IOU = 0.5


def error_and_agreement(prepared: PreparedModel, in_int8: Outputs, in_float: Outputs) -> tuple[float, float | None]:
    if prepared.is_detector:
        images = [
            [image for call in side for image in shaped_like(prepared.output, call)] for side in (in_int8, in_float)
        ]
        return _between_detections(*images)
    return _between_tensors(in_int8, in_float)


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-12))


def _error_over_spread(actual: Tensor, expected: Tensor) -> float:
    """The RMS difference over the standard deviation, since an offset that all values share says nothing."""
    mean = expected.double().mean() if len(expected.unique()) > 1 else 0
    return _relative_error(actual.double() - mean, expected.double() - mean)


def _between_tensors(ours: Outputs, theirs: Outputs) -> tuple[float, float | None]:
    errors = []
    for actual, expected in zip(zip(*ours, strict=True), zip(*theirs, strict=True), strict=True):
        if expected[0].is_floating_point() and [t.shape for t in actual] == [t.shape for t in expected]:
            joined, wanted = (torch.cat([tensor.flatten() for tensor in side]) for side in (actual, expected))
            errors.append(_error_over_spread(joined[wanted.isfinite()], wanted[wanted.isfinite()]))
    error = float(torch.tensor([0.0, *errors]).max())  # unlike Python's max, it passes a NaN on
    first = theirs[0][0]
    if first.ndim != 2 or first.shape[1] < 2 or [o[0].shape for o in ours] != [o[0].shape for o in theirs]:
        return error, None
    actual_top, expected_top = (torch.cat([outputs[0].argmax(dim=1) for outputs in side]) for side in (ours, theirs))
    return error, float((actual_top == expected_top).double().mean())


def _between_detections(
    ours: Sequence[dict[str, Tensor]], theirs: Sequence[dict[str, Tensor]]
) -> tuple[float, float | None]:
    """The two figures over the confident objects: those that score at least half as high as their image's best."""
    from torchvision.ops import box_iou

    pairs, confident = [], 0
    for actual, expected in zip(ours, theirs, strict=True):
        if not len(expected["scores"]):
            continue
        sure = expected["scores"] >= expected["scores"].max() / 2
        confident += int(sure.sum())
        if len(actual["scores"]):
            same_label = expected["labels"][sure, None] == actual["labels"]
            overlap, partner = (box_iou(expected["boxes"][sure], actual["boxes"]).nan_to_num() * same_label).max(dim=1)
            both = torch.stack([actual["scores"][partner], expected["scores"][sure]])
            pairs.append(both[:, overlap >= _SAME_OBJECT_IOU])
    if not confident:
        return 0.0, None
    scores = torch.cat([torch.zeros(2, 0), *pairs], dim=1)
    return _relative_error(*scores), scores.shape[1] / confident
