"""The inputs on which a file is compared with its model: other values, other batch sizes and other image sizes."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from prunekit.errors import ExportError
from prunekit.exporting.prepared import BATCH, SIZE, Free, PreparedModel

# One lower and wider than the example, and one higher and narrower. The rest are for models that refuse those.
_SCALES = ((0.7, 1.15), (1.3, 0.6), (1.3, 1.6), (1.6, 1.3), (1.5, 1.5), (2.5, 2.5))


def probes(prepared: PreparedModel, free: Free) -> list[list[Tensor]]:
    found = [prepared.example, _perturbed(prepared.example)]
    if BATCH in free:
        found += [in_batch_of(prepared, size) for size in (1, 3)]
    if SIZE in free:
        found += at_other_sizes(prepared)
    return found


def in_batch_of(prepared: PreparedModel, size: int) -> list[Tensor]:
    inputs = zip(prepared.example, prepared.free_axes({BATCH}), strict=True)
    return _perturbed([tensor[torch.arange(size) % len(tensor)] if axes else tensor for tensor, axes in inputs], size)


def at_other_sizes(prepared: PreparedModel) -> list[list[Tensor]]:
    """The example at two other image sizes that the model takes, as far from round numbers as it allows."""
    is_image = [bool(axes) for axes in prepared.free_axes({SIZE})]
    if not any(is_image):
        raise ExportError("dynamic_size frees an image's height and width, but the example holds no image.")
    first = prepared.example[is_image.index(True)]
    height, width = first.shape[-2:]
    tried, found, failure = {(height, width)}, [], None
    for scales in _SCALES:
        for size in _roundings(height, width, scales):
            if size in tried:
                continue
            tried.add(size)
            inputs = zip(prepared.example, is_image, strict=True)
            probe = _perturbed([_resized(t, first, size) if image else t for t, image in inputs], sum(size))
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


def _roundings(height: int, width: int, scales: tuple[float, float]) -> Iterator[tuple[int, int]]:
    """A model may need multiples of its stride, and that divides the example's height and width."""

    def rounded(side: int, scale: float, step: int) -> int:
        # At least two steps: a torch.export program refuses a feature map of size 1.
        return step * max(2, (math.ceil if scale > 1 else math.floor)(side * scale / step))

    common = math.gcd(height, width)
    for step in (step for step in range(1, common + 1) if common % step == 0):
        yield rounded(height, scales[0], step), rounded(width, scales[1], step)


def _resized(tensor: Tensor, first: Tensor, size: tuple[int, int]) -> Tensor:
    """By the factors that take `first` to `size`. The nearest neighbour also suits masks."""
    for axis in (-2, -1):
        length = max(1, tensor.shape[axis] * size[axis] // first.shape[axis])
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
