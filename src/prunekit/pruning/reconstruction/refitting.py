"""Refitting the layers that lose inputs, on a scratch copy, so that their outputs stay what they were."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from prunekit.analysis import Analysis
from prunekit.errors import TrainingError
from prunekit.graph.groups import Units
from prunekit.pruning.calibration import Calibration
from prunekit.pruning.calibration.layer_inputs import Consumer, layer_inputs
from prunekit.pruning.calibration.passes import LayerPass, SeenCall, choose_path
from prunekit.pruning.calibration.patches import SampledPositions, as_matrix, inputs_first
from prunekit.pruning.calibration.samples import Batch
from prunekit.pruning.reconstruction.folding import FoldedRegression, column_table, folded
from prunekit.pruning.reconstruction.statistics import Moments, Regression
from prunekit.surgery.tensors import slots
from prunekit.utils.model_copies import scratch_copy

WIDEST = 12288  # columns of X; its X'X takes 1.2 GB
_PASS_BYTES = 2**30  # of X'X that one pass gathers, unless one decision needs more


@dataclass
class Repair:
    """The units that go, and the values that tensors take once they have gone, by state_dict key."""

    units: Units
    values: dict[str, Tensor]

    @torch.no_grad()
    def write(self, model: nn.Module, averages: Sequence[nn.Module] = ()) -> None:
        """Into a model that has been cut. Averages of its weights move by as much, so they stay averages."""
        own, others = slots(model), [slots(average) for average in averages]
        for key, value in self.values.items():
            tensor = own[key].tensor
            for average in (places[key].tensor for places in others):
                moved = value + (average.to(value) - tensor) if isinstance(tensor, nn.Parameter) else value
                average.copy_(moved)
            tensor.copy_(value)


class _Rows(NamedTuple):
    patches: Tensor | None
    outputs: Tensor


class Reconstruction:
    """A scratch copy of the model that is cut and refitted step by step.

    Attributes:
        model, analysis: The copy, as pruned so far.
        readers: The layers that read the groups at `places`, and whose statistics can be gathered.
        left_out: How many patches were not finite.
    """

    def __init__(self, calibration: Calibration, analysis: Analysis, places: set[int], positions: int) -> None:
        self.calibration, self.positions = calibration, positions
        self.model, self.analysis = scratch_copy(calibration.dense), replace(analysis)
        self._alive_at_first, self._changed = analysis.alive, set[str]()
        self.left_out = 0
        self._last_seen: dict[str, tuple[Tensor, Tensor | None]] = {}  # each layer's weight and bias in the last pass
        graph = analysis.graph
        # A grouped convolution loses whole groups, and what it keeps is not touched by that.
        self.consumers = [
            name
            for name, layer in graph.layers.items()
            if layer.groups == 1 and places & {*graph.groups_in(layer.inputs)}
        ]
        self.readers = [
            reader for reader in layer_inputs(calibration, self.consumers) if self._columns(reader) <= WIDEST
        ]

    def units(self, reader: Consumer) -> Units:
        """The unit of each column of the reader's patches, today."""
        return np.repeat(self.analysis.left(self.analysis.graph.layers[reader.name].inputs), reader.taps)

    def _folding(self, reader: Consumer) -> np.ndarray | None:
        units = self.units(reader)
        return column_table(units) if len(units) > WIDEST else None

    def _columns(self, reader: Consumer) -> int:
        table = self._folding(reader)
        return len(self.units(reader) if table is None else table)

    def _widths(self, reader: Consumer) -> list[int]:
        return [len(self.analysis.left(self.analysis.graph.layers[name].outputs)) for name in reader.layers]

    def fits_one_pass(self, readers: Sequence[Consumer]) -> bool:
        return sum(8 * self._columns(reader) ** 2 for reader in readers) <= _PASS_BYTES

    def remember_dense_outputs(self) -> None:
        """One pass, so that the later ones run the pruned copy alone."""
        readers = [reader for reader in self.readers if reader.follows_dense]
        for batch, calls in self._passes(self.calibration.dense, readers, lambda name: False):
            for name, rows in calls.items():
                self.calibration.cache.put((batch.index, name), [row.outputs for row in rows])

    def _passes(
        self, model: nn.Module, readers: Sequence[Consumer], needs_patches: Callable[[str], bool]
    ) -> Iterator[tuple[Batch, dict[str, list[_Rows]]]]:
        calls: dict[str, list[_Rows]] = defaultdict(list)

        def visit(seen: SeenCall) -> None:
            axis = self.analysis.graph.layers[seen.name].batch_axis
            spots = SampledPositions(seen.window, seen.output, axis, batch, self.positions, seen.number)
            patches = spots.patches(seen.call.input) if needs_patches(seen.name) else None
            calls[seen.name].append(_Rows(patches, spots.outputs(seen.output)))
            self._last_seen[seen.name] = seen.call.weight, seen.call.bias

        self._last_seen.clear()
        for training in sorted({reader.training for reader in readers}):
            choose_path(model, training=training)
            wanted = {name: r.calls for r in readers if r.training == training for name in r.layers}
            layer_pass = LayerPass(model, wanted, visit)
            for batch in self.calibration:
                layer_pass.run(batch)
                yield batch, calls
                calls.clear()

    def measure(self, readers: Sequence[Consumer], *, against_dense: bool) -> dict[str, Regression]:
        """By reader: its patches in the copy, against the dense model's outputs or else the copy's own."""
        tables, sums = {reader.name: self._folding(reader) for reader in readers}, {}
        for reader in readers:
            columns = self._columns(reader)
            outputs = sum(self._widths(reader)) if tables[reader.name] is None else columns
            sums[reader.name] = Moments(columns, outputs, self.calibration.device)
        for batch, calls in self._passes(self.model, readers, sums.__contains__):
            for reader in readers:
                from_dense, table = against_dense and reader.follows_dense, tables[reader.name]
                targets = [self._targets(batch, name, calls[name], from_dense) for name in reader.layers]
                for rows, *parts in zip(calls[reader.name], *targets, strict=False):
                    assert rows.patches is not None
                    if table is not None:
                        channels = folded(rows.patches, table)
                        sums[reader.name].add(channels, channels)
                    elif all(len(part) == len(rows.patches) for part in parts):
                        sums[reader.name].add(rows.patches, torch.cat(parts, 1))
        found = {}
        for reader in readers:
            moments = sums[reader.name].finish(self.calibration.ranks)
            self.left_out += moments.left_out
            if moments.left_out > moments.rows or not moments.xx.diagonal().isfinite().all():
                raise TrainingError(
                    f"Most of what '{reader.name}' reads or writes on the calibration data is NaN or infinite. "
                    "Check the weights, the learning rate and the data. Nothing was changed."
                )
            if moments.rows:
                found[reader.name] = self._regression(reader, moments)
        return found

    def _targets(self, batch: Batch, name: str, calls: list[_Rows], from_dense: bool) -> list[Tensor]:
        if not from_dense:
            return [rows.outputs for rows in calls]
        units = self.analysis.graph.layers[name].outputs
        stays = torch.from_numpy(self.analysis.alive[units[self._alive_at_first[units]]])
        return [
            dense[:, stays].to(self.calibration.device) for dense in self.calibration.cache.get((batch.index, name))
        ]

    def _regression(self, reader: Consumer, moments: Moments) -> Regression:
        units, widths = self.units(reader), self._widths(reader)
        # From the calls, since a weight may be computed; and from any rank that made one.
        weight, bias = moments.x.new_zeros(len(units), sum(widths)), moments.x.new_zeros(sum(widths))
        witnesses = torch.zeros_like(bias)
        for name, end, width in zip(reader.layers, np.cumsum(widths), widths, strict=True):
            if name in self._last_seen:
                own, (its_weight, its_bias) = slice(end - width, end), self._last_seen[name]
                weight[:, own] = as_matrix(its_weight, self.analysis.graph.layers[name].kind).to(weight.device)
                bias[own], witnesses[own] = 0 if its_bias is None else its_bias.detach().to(bias.device), 1
        self.calibration.ranks.add_up(weight, bias, witnesses)
        bias /= witnesses
        weight /= witnesses
        if (table := self._folding(reader)) is not None:
            return FoldedRegression.of(moments, weight, units, table, has_bias=bool(reader.biases))
        moments.xy.addr_(moments.x, bias, alpha=-1)
        moments.y -= moments.rows * bias
        return Regression(moments, weight, units, has_bias=bool(reader.biases))

    @torch.no_grad()
    def refit(self, reader: Consumer, regression: Regression, alive: np.ndarray) -> None:
        """Give the reader's layers their best weights on the units that are `alive`. Call it ahead of `cut`."""
        if not reader.weights:
            return
        weight, shift = map(self.calibration.ranks.agree_on_tensor, regression.refit(alive))
        tensors, start = slots(self.model), 0
        for place, name in enumerate(reader.layers):
            view = inputs_first(tensors[reader.weights[place]].tensor, self.analysis.graph.layers[name].kind)
            own = slice(start, start := start + view.shape[-1])
            view.copy_(weight[:, own].reshape(view.shape))
            if reader.biases:
                bias = tensors[reader.biases[place]].tensor
                bias += shift[own].to(bias)
        self._changed.update(reader.weights, reader.biases)

    def cut(self, alive: np.ndarray) -> None:
        if len(units := np.flatnonzero(self.analysis.alive & ~alive)):
            self.analysis.remove(self.model, units)

    def result(self, also: Sequence[str] = ()) -> Repair:
        tensors = slots(self.model)
        values = {key: tensors[key].tensor.detach() for key in sorted({*self._changed, *also})}
        return Repair(np.flatnonzero(self._alive_at_first & ~self.analysis.alive), values)
