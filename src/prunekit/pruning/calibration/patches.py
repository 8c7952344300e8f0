"""One call of a layer as a matrix product: sampled input patches, times a weight matrix, give sampled outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prunekit.graph.layers import LayerCall, weight_axes
from prunekit.pruning.calibration.samples import Batch

_OPTIONS = {
    "conv": ("stride", "padding", "dilation"),
    "conv_transpose": ("stride", "padding", "output_padding", "groups", "dilation"),
}


def inputs_first(weight: Tensor, kind: str) -> Tensor:
    """A view of the weight as (inputs, *kernel, outputs)."""
    return weight.movedim(weight_axes(kind)[1], -1)


def as_matrix(weight: Tensor, kind: str) -> Tensor:
    """One row for each column of the patches, one column for each output."""
    return inputs_first(weight.detach(), kind).flatten(0, -2)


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
    """Output positions of one call: `positions` for each sample, which its seed decides."""

    def __init__(
        self, window: Window, output: Tensor, batch_axis: int, batch: Batch, positions: int, call_number: int
    ) -> None:
        self.window, self.batch_axis = window, batch_axis
        rows, _, *size = self._channels_second(output).shape
        total, seeds = rows * int(np.prod(size)), batch.seeds
        if rows % len(seeds):  # the rows are not the samples, as with RoIs
            flat = _spread(seeds[:1], total, positions * batch.used, call_number)
        else:
            flat = _spread(seeds[: batch.used], total // len(seeds), positions, call_number)
        self.row, *self.at = (
            torch.from_numpy(index).to(output.device) for index in np.unravel_index(flat, (rows, *size))
        )

    def _channels_second(self, tensor: Tensor) -> Tensor:
        if self.window.kernel:
            return tensor if tensor.ndim == len(self.window.kernel) + 2 else tensor[None]
        tensor = torch.atleast_2d(tensor)
        return (tensor.transpose(0, 1) if self.batch_axis and tensor.ndim > 2 else tensor).movedim(-1, 1)

    def outputs(self, output: Tensor) -> Tensor:
        return self._channels_second(output).movedim(1, -1)[(self.row, *self.at)]

    def patches(self, call: LayerCall) -> Tensor:
        """One row a spot, in the order of `as_matrix`."""
        if call.unfold:
            return self.outputs(call.unfold())
        x, window, rank = call.input, self.window, len(self.window.kernel)
        if not rank:
            return self.outputs(x)
        x = self._channels_second(x)
        indices, inside = [self.row.view(-1, *[1] * rank)], torch.ones((), dtype=torch.bool, device=x.device)
        for axis, at in enumerate(self.at):
            reach = torch.arange(window.kernel[axis], device=x.device) * window.dilation[axis] - window.padding[axis]
            reach, at = reach.view(-1, *[1] * (rank - 1 - axis)), at.view_as(indices[0])
            if window.transposed:
                index = (at - reach) // window.stride[axis]
                inside = inside & ((at - reach) % window.stride[axis] == 0)
            else:
                index = at * window.stride[axis] + reach
            indices.append(index.clamp(0, x.shape[2 + axis] - 1))
            inside = inside & (index == indices[-1])
        return x.movedim(1, -1)[tuple(indices)].masked_fill_(~inside[..., None], 0).movedim(-1, 1).flatten(1)


def _spread(seeds: np.ndarray, size: int, count: int, salt: int) -> np.ndarray:
    """For each seed, one index from each of `count` equal stretches of its own `size` indices."""
    count = min(count, size)
    edges = np.arange(count + 1) * size // max(count, 1)
    bits = (seeds[:, None] << np.uint64(32)) + np.arange(salt * count, (salt + 1) * count, dtype=np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64's mixer
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    offsets = (bits >> np.uint64(33)).astype(np.int64) % np.diff(edges)
    return (np.arange(len(seeds))[:, None] * size + edges[:-1] + offsets).ravel()
