"""Replacements for the few torchvision functions that do not export faithfully. They hold only while exporting."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from prunekit.utils.torch_compat import BOX_DECODER, IMAGE_RESIZER, assume, shape_as_tensor


def for_export() -> AbstractContextManager[None]:
    return _replaced({"ops.boxes.batched_nms": _nms_by_class, BOX_DECODER: _decode})


def for_tracing() -> AbstractContextManager[None]:
    return _replaced({IMAGE_RESIZER: _resize})


@contextmanager
def _replaced(functions: dict[str, Callable[..., Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, function in functions.items() if "torchvision" in sys.modules else ():
            stack.enter_context(mock.patch(f"torchvision.{name}", function))
        yield


def _nms_by_class(boxes: Tensor, scores: Tensor, classes: Tensor, iou_threshold: float) -> Tensor:
    """torchvision's `batched_nms` without its branches on the number of boxes."""
    # torchvision tells torch.export that NMS keeps at least two boxes, so two empty ones go in, and come out again.
    count = boxes.shape[0]
    boxes, scores, classes = F.pad(boxes, (0, 0, 0, 2)), F.pad(scores, (0, 2)), F.pad(classes, (0, 2))
    apart = boxes + (classes * (boxes.max() - boxes.min() + 1))[:, None]
    kept = torch.ops.torchvision.nms(apart, scores, iou_threshold)
    return kept[kept < count]


def _decode(coder: Any, codes: Tensor, boxes: Sequence[Tensor]) -> Tensor:
    """torchvision's `BoxCoder.decode` without its branches on the number of boxes."""
    joined = torch.cat(list(boxes))
    assume(codes.shape[0] == joined.shape[0])
    return coder.decode_single(codes.flatten(1), joined).unflatten(1, (-1, 4))


def _resize(
    image: Tensor, min_size: int, max_size: int, target: Any = None, fixed_size: tuple[int, int] | None = None
) -> tuple[Tensor, Any]:
    """In float64, as in eager mode. torchvision's traced resize is in float32, and a pixel off for some images."""
    size: Any = fixed_size and fixed_size[::-1]
    if size is None:
        sides = shape_as_tensor(image)[-2:].double()
        # No scalars, which the exporter would cast to float32.
        extremes = torch.cat([torch.minimum(sides[:1], sides[1:]), torch.maximum(sides[:1], sides[1:])])
        scales = torch.tensor([min_size, max_size], dtype=torch.float64) / extremes
        scaled = (sides * torch.minimum(scales[:1], scales[1:])).long()
        size = [scaled[0], scaled[1]]
    return F.interpolate(image[None], size, mode="bilinear", align_corners=False)[0], target
