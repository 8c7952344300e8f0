"""Finding the axes of a model's inputs that may vary in size, and making inputs of other sizes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import torch
from torch import Tensor

Position = tuple[int, int]  # an input, and one of its axes

# The first two that a model takes are used. Every other axis has the second row, so that a square does not stay one.
_SCALES = ((1.3, 0.7, 1.6, 2.5, 0.45), (1.45, 0.6, 1.8, 2.7, 0.35))
_MOST_COMBINED = 6  # with more axes of one size, they are tried alone and all together


@dataclass(frozen=True)
class FreeAxis:
    """One size that may vary. Axes that must be equal, as those of ids and their mask, are one.

    Attributes:
        size: What it is in the example.
        others: Two more sizes that the model takes, of which the first is the larger where it takes a larger one.
    """

    name: str
    positions: tuple[Position, ...]
    size: int
    others: tuple[int, ...]

    @property
    def stride(self) -> int:
        """The model may take only multiples of this."""
        return math.gcd(self.size, *self.others)


Sizes = Mapping[FreeAxis, int]


def at_sizes(tensors: Sequence[Tensor], sizes: Sizes) -> list[Tensor]:
    """`tensors` with these axes resized, by the nearest neighbour, which also suits ids and masks."""
    resized = list(tensors)
    for free, size in sizes.items():
        for index, axis in free.positions:
            resized[index] = resized[index].index_select(axis, torch.arange(size) * free.size // size)
    return resized


def find_free_axes(
    example: Mapping[str, Tensor], candidates: Sequence[Position], takes: Callable[[Sizes], bool]
) -> list[FreeAxis]:
    """The `candidates` that the model `takes` at other sizes: alone, or else with the fewest of equal size."""
    tensors = list(example.values())
    by_size: dict[int, list[Position]] = {}
    for index, axis in candidates:
        by_size.setdefault(tensors[index].shape[axis], []).append((index, axis))
    found: list[FreeAxis] = []
    for size, equal in by_size.items():
        for count in range(1, len(equal) + 1) if len(equal) <= _MOST_COMBINED else (1, len(equal)):
            for positions in combinations(equal, count):
                if size and not any(position in free.positions for free in found for position in positions):
                    free = FreeAxis("", positions, size, ())
                    if others := _other_sizes(free, _SCALES[len(found) % 2], takes):
                        found.append(replace(free, others=others))
    found.sort(key=lambda free: free.positions)
    found = _with_masks_tied(found, tensors)
    return [replace(free, name=_name(free, found, example)) for free in found]


def _with_masks_tied(found: Sequence[FreeAxis], tensors: Sequence[Tensor]) -> list[FreeAxis]:
    """Join a mask's axis to that of the input ahead of it. A model may pad or crop a mask, and so take any length."""
    tied: list[FreeAxis] = []
    for free in found:
        masks = [tensors[index] for index, _ in free.positions]
        is_mask = all(not mask.is_floating_point() and ((mask == 0) | (mask == 1)).all() for mask in masks)
        if is_mask and tied and tied[-1].size == free.size and tied[-1].positions[0][0] != free.positions[0][0]:
            tied[-1] = replace(tied[-1], positions=tied[-1].positions + free.positions)
        else:
            tied.append(free)
    return tied


def _other_sizes(free: FreeAxis, scales: Sequence[float], takes: Callable[[Sizes], bool]) -> tuple[int, ...]:
    """Two sizes that the model takes, as far from round numbers as it allows; or none."""
    tried, found = {free.size}, []
    for scale in scales:
        for size in _roundings(free.size, scale):
            if size not in tried:
                tried.add(size)
                if takes({free: size}):
                    found.append(size)
                    break
        if len(found) == 2:
            return tuple(sorted(found, reverse=True))
    return ()


def _roundings(size: int, scale: float) -> Iterator[int]:
    """Odd multiples of each stride that the model may need, which divides the example's size."""
    for stride in range(1, size + 1):
        if size % stride == 0:
            count = math.ceil(size * scale / stride) | 1 if scale > 1 else (math.floor(size * scale / stride) - 1) | 1
            yield stride * max(2, count)  # a torch.export program refuses a feature map of size 1


def _name(free: FreeAxis, found: Sequence[FreeAxis], example: Mapping[str, Tensor]) -> str:
    index, axis = free.positions[0]
    name, tensor = list(example.items())[index]
    own = sorted(at for other in found for owner, at in other.positions if owner == index)
    if sum(owner == index for owner, _ in free.positions) > 1:
        return f"{name}_size"
    if len(own) == 1 and tensor.ndim < 4:
        return f"{name}_length"
    from_end = len(own) - own.index(axis) if len(own) > 1 else tensor.ndim - axis
    return f"{name}_{('width', 'height', 'depth')[from_end - 1] if from_end <= 3 else f'axis_{axis}'}"
