"""Turning a batch of any size into the calls that an exported file takes."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from prunekit.exporting.prepared import PreparedModel
from prunekit.exporting.result import Shape


def split_into_calls(
    prepared: PreparedModel, shapes: Mapping[str, Shape], tensors: Sequence[Tensor]
) -> list[list[Tensor]] | None:
    """The inputs of each call, on the CPU and in the example's dtypes; None if the file cannot take these shapes."""
    wanted = list(shapes.values())
    calls = [list(tensors)]
    if takes_one_image(prepared):
        images = [image for tensor in tensors for image in (tensor if tensor.ndim == 4 else [tensor])]
        calls = [[image if len(wanted[0]) == 3 else image[None]] for image in images]
    elif wanted[0][:1] == [1] and tensors and tensors[0].ndim:
        rows = len(tensors[0])
        calls = [[t[row, None] if t.shape[:1] == (rows,) else t for t in tensors] for row in range(rows)]
    if not calls or not all(len(call) == len(wanted) and all(map(_fits, call, wanted)) for call in calls):
        return None
    return [list(map(_like, call, prepared.example)) for call in calls]


def takes_one_image(prepared: PreparedModel) -> bool:
    return prepared.is_detector and len(prepared.output) == len(prepared.example) == 1


def _fits(tensor: Tensor, shape: Shape) -> bool:
    sizes = zip(tensor.shape, shape, strict=False)
    return tensor.ndim == len(shape) and all(isinstance(wanted, str) or wanted == size for size, wanted in sizes)


def _like(tensor: Tensor, example: Tensor) -> Tensor:
    return tensor.detach().to("cpu", example.dtype, memory_format=torch.contiguous_format)
