"""The Fisher information of every unit (Liu et al., 2021), summed on the model's device."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor, nn

from prunekit.analysis import Analysis
from prunekit.graph import Layer


class FisherScores:
    """An importance that is fed gradients step by step, without making the host wait for the device.

    Attributes:
        sums: By unit. `sums[group.units]` is one group's accumulator.
        bad_batches: How many batches were left out, the present run of them, and the longest run.
    """

    def __init__(self, analysis: Analysis, device: torch.device) -> None:
        self.analysis = analysis
        self.sums = torch.zeros(len(analysis.alive), dtype=torch.float32, device=device)
        self.bad_batches = torch.zeros(3, dtype=torch.float32, device=device)
        self.layers = {name: x for name, x in analysis.graph.layers.items() if analysis.graph.groups_in(x.inputs)}
        self.modules = {layer.module for layer in self.layers.values()}  # that run those layers
        self._pending: dict[int, list[tuple[str, Tensor]]] = defaultdict(list)
        self._indices: dict[tuple[str, ...], tuple[Tensor, Tensor]] = {}

    def __call__(self, model: nn.Module, analysis: Analysis) -> Tensor:
        return self.sums

    def receive(self, name: str, x: Tensor, gradient: Tensor) -> None:
        layer = self.layers.get(name)
        if layer is not None and x.numel():
            dots = _dots_by_row_and_channel(layer, x, gradient)
            self._pending[len(dots)].append((name, dots))

    def discard_pending(self) -> None:
        self._pending.clear()

    def fold(self, factor: float | Tensor = 1.0) -> None:
        """Add one finished backward, whose gradients are to be multiplied by `factor`."""
        if not self._pending:
            return
        batch = torch.zeros_like(self.sums)
        # Rows that are not the batch's samples, such as RoIs, differ in number and so are squared on their own.
        for rows, entries in self._pending.items():
            names, dots = zip(*entries, strict=True)
            units, columns = self._index(names)
            # Coupled layers share one gate, so their gradients add before squaring (paper, eq. 4).
            gates = batch.new_zeros(rows, len(units)).index_add_(1, columns, torch.cat(dots, dim=1))
            batch.index_add_(0, units, gates.mul_(factor).square_().sum(dim=0))
        self._pending.clear()
        is_good = batch.isfinite().all()
        self.sums += torch.where(is_good, batch, 0)
        total, run, longest = self.bad_batches.unbind()
        run = (run + 1) * ~is_good
        self.bad_batches = torch.stack([total + ~is_good, run, torch.maximum(longest, run)])

    def restart(self) -> None:
        """After an event."""
        self.sums.zero_()
        self.bad_batches[0] = 0
        self._pending.clear()
        self._indices.clear()

    def _index(self, names: tuple[str, ...]) -> tuple[Tensor, Tensor]:
        if names not in self._indices:
            channels = np.concatenate([self.analysis.left(self.layers[name].inputs) for name in names])
            units, columns = (torch.from_numpy(x).long() for x in np.unique(channels, return_inverse=True))
            device = self.sums.device
            self._indices[names] = units.to(device, non_blocking=True), columns.to(device, non_blocking=True)
        return self._indices[names]


def _dots_by_row_and_channel(layer: Layer, x: Tensor, gradient: Tensor) -> Tensor:
    """The sum over positions of `x * gradient`, in float32."""
    if x.ndim == layer.rank + 1:
        x, gradient = x[None], gradient[None]
    if layer.rank == 0:
        x, gradient = (t.movedim(layer.batch_axis, 0).movedim(-1, 1) for t in (x, gradient))
    rows, channels = x.shape[:2]
    if x.dtype == torch.float32 and x.device.type == "cpu" and x.is_contiguous() and gradient.is_contiguous():
        flat = rows * channels  # one pass over both, and no product in memory
        return torch.bmm(x.view(flat, 1, -1), gradient.view(flat, 1, -1).mT).view(rows, channels)
    # In float16 the products themselves would overflow under loss scaling.
    products = x.float() * gradient if x.dtype == torch.float16 else x * gradient
    return products.sum(dim=tuple(range(2, x.ndim)), dtype=torch.float32) if x.ndim > 2 else products.float()
