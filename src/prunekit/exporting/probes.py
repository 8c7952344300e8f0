"""The inputs on which a file is compared with its model: other values, other batch sizes and other image sizes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from prunekit.errors import ExportError
from prunekit.exporting.prepared import BATCH, SIZE, Free, PreparedModel
from prunekit.utils.isolation import isolated
from prunekit.utils.model_copies import scratch_copy
from prunekit.utils.ops import op_name

# One lower and wider than the example, and one higher and narrower. The rest are for models that refuse those.
_SCALES = ((0.7, 1.15), (1.3, 0.6), (1.3, 1.6), (1.6, 1.3), (1.5, 1.5), (2.5, 2.5))
_FAR_FACTORS, _LONGEST_SIDE = ((0.5, 0.25), (2, 4, 8, 16, 32, 64)), 2048


def probes(prepared: PreparedModel, free: Free) -> list[list[Tensor]]:
    found = [prepared.example, _perturbed(prepared.example)]
    if BATCH in free:
        found += [in_batch_of(prepared, size) for size in (1, 3)]
    if SIZE in free:
        found += at_other_sizes(prepared) + _on_other_branches(prepared)
    return found


def in_batch_of(prepared: PreparedModel, size: int) -> list[Tensor]:
    inputs = zip(prepared.example, prepared.free_axes({BATCH}), strict=True)
    return _perturbed([tensor[torch.arange(size) % len(tensor)] if axes else tensor for tensor, axes in inputs], size)


def at_other_sizes(prepared: PreparedModel) -> list[list[Tensor]]:
    """The example at two other image sizes that the model takes, as far from round numbers as it allows."""
    height, width = _image_size(prepared)
    tried, found, failure = {(height, width)}, [], None
    for scales in _SCALES:
        for size in _roundings(height, width, scales):
            if size in tried:
                continue
            tried.add(size)
            probe = _perturbed(_at_size(prepared, prepared.example, size), sum(size))
            try:
                prepared.run(probe)
            except Exception as error:
                failure = failure or error
                continue
            found.append(probe)
            break
        if len(found) == 2:
            return found
    raise ExportError(
        f"{type(prepared.model).__name__} itself runs at hardly any size but {height}x{width} "
        f"({type(failure).__name__}: {failure}), so its file cannot either. Leave dynamic_size out."
    ) from failure


def _image_size(prepared: PreparedModel) -> tuple[int, int]:
    for tensor, axes in zip(prepared.example, prepared.free_axes({SIZE}), strict=True):
        if axes:
            return tensor.shape[-2], tensor.shape[-1]
    raise ExportError("dynamic_size frees an image's height and width, but the example holds no image.")


def _at_size(prepared: PreparedModel, tensors: list[Tensor], size: tuple[int, int]) -> list[Tensor]:
    inputs = zip(tensors, prepared.free_axes({SIZE}), strict=True)
    return [_resized(tensor, _image_size(prepared), size) if axes else tensor for tensor, axes in inputs]


class _OpNames(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.names.append(op_name(function))
        return result


def _on_other_branches(prepared: PreparedModel) -> list[list[Tensor]]:
    """The example at the nearest smaller and larger size at which the model runs other ops, if there is one.

    The search runs on the meta device, which computes nothing. It finds nothing in a model that reads values.
    """
    (height, width), model = _image_size(prepared), scratch_copy(prepared.model).to("meta")

    def ops(size: tuple[int, int]) -> list[str] | None:
        with suppress(Exception), isolated(), torch.device("meta"):
            args, kwargs = prepared.arguments(_at_size(prepared, [t.to("meta") for t in prepared.example], size))
            with _OpNames() as seen:
                model(*args, **kwargs)
            return seen.names
        return None

    found, usual = [], ops((height, width))
    for factors in _FAR_FACTORS if usual else ():
        sizes = [(int(height * factor), int(width * factor)) for factor in factors]
        differing = (size for size in sizes if max(size) <= _LONGEST_SIDE and ops(size) not in (None, usual))
        found += [_perturbed(_at_size(prepared, prepared.example, size)) for size in islice(differing, 1)]
    return found


def _roundings(height: int, width: int, scales: tuple[float, float]) -> Iterator[tuple[int, int]]:
    """A model may need multiples of its stride, and that divides the example's height and width."""

    def rounded(side: int, scale: float, step: int) -> int:
        # At least two steps: a torch.export program refuses a feature map of size 1.
        return step * max(2, (math.ceil if scale > 1 else math.floor)(side * scale / step))

    common = math.gcd(height, width)
    for step in (step for step in range(1, common + 1) if common % step == 0):
        yield rounded(height, scales[0], step), rounded(width, scales[1], step)


def _resized(tensor: Tensor, start: tuple[int, int], size: tuple[int, int]) -> Tensor:
    """By the factors that take `start` to `size`. The nearest neighbour also suits masks."""
    for axis in (-2, -1):
        length = max(1, tensor.shape[axis] * size[axis] // start[axis])
        tensor = tensor.index_select(axis, torch.arange(length) * tensor.shape[axis] // length)
    return tensor


def _perturbed(tensors: list[Tensor], seed: int = 0) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    changed = []
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.numel():
            # Little noise on a real image, so that a detector still finds its objects.
            scale = float(tensor.max() - tensor.min()) / 50 or 1.0
            tensor = tensor + scale * torch.rand(tensor.shape, generator=generator)
        changed.append(tensor.flip(-1) if tensor.ndim > 1 else tensor.clone())
    return changed
