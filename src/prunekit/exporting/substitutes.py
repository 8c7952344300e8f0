"""Substitutes for the few functions of torch and torchvision that do not export faithfully."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from prunekit.utils.ops import OpMode
from prunekit.utils.torch_compat import BOX_DECODER, IMAGE_RESIZER, assume, shape_as_tensor


def for_export() -> AbstractContextManager[None]:
    return _replaced({"ops.boxes.batched_nms": _nms_by_class, BOX_DECODER: _decode})


def for_tracing() -> AbstractContextManager[None]:
    return _replaced({IMAGE_RESIZER: _resize})


@contextmanager
def _replaced(functions: dict[str, Callable[..., Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        if "torchvision" in sys.modules:
            for name, function in functions.items():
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
    """torchvision's resize in float64, as in eager mode. Its traced form is in float32, and can be a pixel off."""
    size: Any = fixed_size and fixed_size[::-1]
    if size is None:
        sides = shape_as_tensor(image)[-2:].double()
        # No scalars, which the exporter would cast to float32.
        extremes = torch.cat([torch.minimum(sides[:1], sides[1:]), torch.maximum(sides[:1], sides[1:])])
        scales = torch.tensor([min_size, max_size], dtype=torch.float64) / extremes
        scaled = (sides * torch.minimum(scales[:1], scales[1:])).long()
        size = [scaled[0], scaled[1]]
    return F.interpolate(image[None], size, mode="bilinear", align_corners=False)[0], target


class PoolingAtAnySize(OpMode):
    """Adaptive pooling with windows that the graph works out. ONNX has no such op, and torch fixes the windows."""

    def run_op(self, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not (match := re.fullmatch(r"adaptive_(avg|max)_pool(\d)d", name)):
            return function(*args, **kwargs)
        given = dict(zip(("input", "output_size"), args, strict=False)) | kwargs
        x, sizes = given["input"], given["output_size"]
        sizes = sizes if isinstance(sizes, Sequence) else [sizes] * int(match[2])
        if match[1] == "avg" and all(type(size) is int and size == 1 for size in sizes):
            return function(*args, **kwargs)
        for axis, size in enumerate(sizes, start=x.ndim - len(sizes)):
            if size is not None:
                x = _pool_last_axis(x.transpose(axis, -1), size, is_average=match[1] == "avg").transpose(axis, -1)
        return x.contiguous()


def _pool_last_axis(x: Tensor, size: int, *, is_average: bool) -> Tensor:
    length = x.shape[-1]
    windows, entries = torch.arange(size)[:, None], torch.arange(length)
    inside = ((entries + 1) * size > windows * length) & (entries * size < (windows + 1) * length)
    if is_average:
        weights = inside.to(x.dtype)
        return x @ (weights / weights.sum(1, keepdim=True)).T
    return x.unsqueeze(-2).masked_fill(~inside, -torch.inf).amax(-1)
