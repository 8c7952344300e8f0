"""One call of a layer as a matrix product: sampled input patches, times a weight matrix, give sampled outputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prunekit.graph.layers import LayerCall, weight_axes
from prunekit.graph.tape import Node
from prunekit.pruning.calibration.samples import Batch

_SPARSE = 3  # a map of which less than one pixel in so many is read is not worth laying out anew
_OPTIONS = {
    "conv": ("stride", "padding", "dilation"),
    "conv_transpose": ("stride", "padding", "output_padding", "groups", "dilation"),
}


def as_matrix(weight: Tensor, kind: str) -> Tensor:
    """One row for each column of the patches, tap by tap, and one column for each output."""
    return weight.movedim(weight_axes(kind), (-2, -1)).flatten(0, -2)


def write_matrix(weight: Tensor, kind: str, matrix: Tensor) -> Tensor:
    """The reverse of `as_matrix`, into `weight`."""
    view = weight.movedim(weight_axes(kind), (-2, -1))
    view.copy_(matrix.reshape(view.shape))
    return weight


@dataclass(frozen=True)
class Window:
    """Which inputs an output position reads. A linear layer's has no axes."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool

    @classmethod
    def of(cls, call: LayerCall, args: Sequence[Any], kwargs: dict[str, Any]) -> "Window":
        kernel = tuple(call.weight.shape[2:])
        options = () if call.unfold else args[3:]
        given = {**dict(zip(_OPTIONS.get(call.kind, ()), options, strict=False)), **kwargs}

        def per_axis(value: Any) -> tuple[int, ...]:
            return tuple(np.broadcast_to(value, len(kernel)).tolist())

        dilation, padding = per_axis(given.get("dilation", 1)), given.get("padding", 0)
        if isinstance(padding, str):
            padding = [
                step * (size - 1) // 2 * (padding == "same") for size, step in zip(kernel, dilation, strict=True)
            ]
        stride = per_axis(given.get("stride", 1))
        return cls(kernel, stride, per_axis(padding), dilation, call.kind == "conv_transpose")


class SampledPositions:
    """Output positions of one call: `positions` real ones for each sample, which its seed decides.

    Only where there is padding does a step wait for the device.
    """

    def __init__(self, window: Window, call: Node, batch_axis: int, batch: Batch, positions: int) -> None:
        self.window, self.batch_axis = window, batch_axis
        self._size = self._channels_last(torch.empty(call.outputs[0].shape, device="meta")).shape[:-1]
        total, seeds = self._size.numel(), batch.seeds
        if self._size[0] % len(seeds):  # the rows are not the samples, as with RoIs
            self._flat = _spread(seeds[:1], total, positions * batch.used, call.number)
            return
        is_map = bool(window.kernel) and self._size[0] == len(seeds)
        real = batch.real.at(call.source, self._size[1:] if is_map else [total // len(seeds)], is_map=is_map)
        if real is None:
            self._flat = _spread(seeds[: batch.used], total // len(seeds), positions, call.number)
        else:
            self._flat = _spread_over_real(seeds[: batch.used], real[: batch.used], positions, call.number)

    def _channels_last(self, tensor: Tensor) -> Tensor:
        """A view as (rows, *positions, channels)."""
        if self.window.kernel:
            return (tensor if tensor.ndim == len(self.window.kernel) + 2 else tensor[None]).movedim(1, -1)
        tensor = torch.atleast_2d(tensor)
        return tensor.transpose(0, 1) if self.batch_axis and tensor.ndim > 2 else tensor

    def _coordinates(self) -> list[Tensor]:
        rest, found = self._flat, list[Tensor]()
        for size in reversed(self._size[1:]):
            found.insert(0, rest % size)
            rest = rest // size
        return [rest, *found]

    def outputs(self, output: Tensor) -> Tensor:
        output = self._channels_last(output)
        if output.is_contiguous():
            return output.flatten(0, -2).index_select(0, self._flat)
        return output[tuple(self._coordinates())]

    def patches(self, call: LayerCall) -> Tensor:
        """One row a position, in the order of `as_matrix`."""
        window, rank = self.window, len(self.window.kernel)
        if call.unfold:
            return self.outputs(call.unfold()).unflatten(1, (-1, math.prod(window.kernel))).mT.flatten(1)
        if not rank:
            return self.outputs(call.input)
        x = self._channels_last(call.input)
        pixel, *coordinates = (index.view(-1, *[1] * rank) for index in self._coordinates())
        inside = torch.ones((), dtype=torch.bool, device=x.device)
        for axis, at in enumerate(coordinates):
            reach = torch.arange(window.kernel[axis], device=x.device) * window.dilation[axis] - window.padding[axis]
            reach = reach.view(-1, *[1] * (rank - 1 - axis))
            if window.transposed:
                index = (at - reach) // window.stride[axis]
                inside = inside & ((at - reach) % window.stride[axis] == 0)
            else:
                index = at * window.stride[axis] + reach
            clamped = index.clamp(0, x.shape[1 + axis] - 1)
            pixel, inside = pixel * x.shape[1 + axis] + clamped, inside & (index == clamped)
        pixel, pixels = pixel.flatten(), x.flatten(1, -2)
        if _SPARSE * len(pixel) < x.shape[:-1].numel():
            rows = pixels[pixel // pixels.shape[1], pixel % pixels.shape[1]]
        else:  # whole rows are copied many times faster than single values
            rows = pixels.flatten(0, 1).contiguous().index_select(0, pixel)
        return rows.mul_(inside.view(-1, 1).to(rows)).view(len(self._flat), math.prod(window.kernel) * x.shape[-1])


def _spread(seeds: Tensor, size: int, count: int, salt: int) -> Tensor:
    """For each seed, one index from each of `count` equal stretches of its own `size` indices."""
    if count >= size:
        return torch.arange(len(seeds) * size, device=seeds.device)
    edges = torch.arange(count + 1, device=seeds.device) * size // count
    starts = torch.arange(len(seeds), device=seeds.device)[:, None] * size + edges[:-1]
    return (starts + _hashes(seeds, count, salt) % edges.diff()).flatten()


def _spread_over_real(seeds: Tensor, real: Tensor, count: int, salt: int) -> Tensor:
    """As `_spread`, among each sample's real positions. One that has fewer gives them all."""
    size, in_all = real.shape[1], real.sum(1, keepdim=True)
    count = min(count, size)
    edges = torch.arange(count + 1, device=seeds.device) * in_all // count
    ordinals = edges[:, :-1] + _hashes(seeds, count, salt) % edges.diff().clamp(min=1)
    return real.flatten().nonzero()[:, 0][(in_all.cumsum(0) - in_all + ordinals)[edges.diff() > 0]]


def _hashes(seeds: Tensor, count: int, salt: int) -> Tensor:
    """`count` for each seed, of 32 bits, whose products fit into int64."""
    bits = seeds[:, None] + (torch.arange(1, count + 1, device=seeds.device) + salt * count) * 0x9E3779B1
    for factor in (0x2C1B3C6D, 0x297A2D39):
        bits = bits & 0xFFFFFFFF
        bits = (bits ^ (bits >> 15)) * factor
    return bits >> 24
