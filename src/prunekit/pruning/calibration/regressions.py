"""Gathering each reader's regression in a round of passes: its patches against its own outputs or the dense model's."""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from prunekit.analysis import Analysis
from prunekit.errors import TrainingError, UnsupportedError
from prunekit.graph.groups import Units
from prunekit.pruning.calibration.readers import Reader
from prunekit.pruning.calibration.replay import Replay
from prunekit.pruning.calibration.ridge_fit import FitRows
from prunekit.pruning.calibration.samples import Calibration
from prunekit.pruning.calibration.sampling import Affine, DenseTargets, Request, RowTaker
from prunekit.pruning.calibration.statistics import (
    FoldedRegression,
    Moments,
    ProjectedRegression,
    Projection,
    Regression,
)
from prunekit.pruning.calibration.store import Stored, available_memory

WIDEST = 12288  # columns of X, beyond which they are folded; its X'X takes 1.2 GB
WIDEST_TO_ORDER = 600  # the same for a convolution whose statistics only order its channels
WIDEST_IN_FULL = 2048  # the same for one whose refit may use a `Projection`
PASS_BYTES = 2**30  # of X'X that one pass gathers, unless one decision needs more
_SOLVE_BYTES = 32  # for each entry of X'X
_WIDE_OUTPUTS = 4096
FEWEST_ROWS = 32  # fewer say less about a layer than the size of its weights does


def units_of(analysis: Analysis, reader: Reader) -> Units:
    """The unit of each column of the reader's patches, today."""
    return np.tile(analysis.left(analysis.graph.layers[reader.name].inputs), reader.taps)


def widths_of(analysis: Analysis, reader: Reader) -> list[int]:
    return [len(analysis.left(analysis.graph.layers[name].outputs)) for name in reader.layers]


def folding(analysis: Analysis, reader: Reader, *, to_order: bool = False) -> np.ndarray | None:
    """If the reader's columns are to be folded into rows: those of each channel, or else those of each unit."""
    units = units_of(analysis, reader)
    is_plain_conv = analysis.graph.layers[reader.name].kind == "conv"
    if len(units) <= (min(WIDEST, WIDEST_TO_ORDER) if to_order and is_plain_conv and reader.taps > 1 else WIDEST):
        return None
    if reader.taps > 1 and len(units) // reader.taps <= WIDEST:
        return np.arange(len(units)).reshape(reader.taps, -1).T
    counts = np.unique(units, return_counts=True)[1]
    is_even = counts[0] > 1 and (counts == counts[0]).all()
    return np.argsort(units, kind="stable").reshape(len(counts), -1) if is_even else None


def columns_of(analysis: Analysis, reader: Reader, *, to_order: bool = False) -> int:
    """How many the reader's X has."""
    table = folding(analysis, reader, to_order=to_order)
    return len(units_of(analysis, reader) if table is None else table)


def projected_columns(analysis: Analysis, reader: Reader) -> int | None:
    """How many features a `Projection` leaves of the reader's patches, if that is worth it."""
    columns = len(units_of(analysis, reader))
    features = columns // reader.taps + sum(widths_of(analysis, reader))
    is_plain_conv = analysis.graph.layers[reader.name].kind == "conv" and not reader.is_computed
    return features if is_plain_conv and columns > max(WIDEST_IN_FULL, 2 * features) else None


def fit_one_pass(analysis: Analysis, readers: Collection[Reader], *, to_order: bool = False) -> bool:
    return sum(8 * columns_of(analysis, reader, to_order=to_order) ** 2 for reader in readers) <= PASS_BYTES


def check_memory(analysis: Analysis, readers: Sequence[Reader], device: torch.device) -> None:
    """Raise, ahead of the work, if the solve of some layer cannot fit."""
    available = available_memory(torch.device("cpu") if device.type == "mps" else device)
    for reader in readers:
        if (needed := _SOLVE_BYTES * (columns := columns_of(analysis, reader)) ** 2) > available:
            raise UnsupportedError(
                f"'{reader.name}' has {columns:,} inputs, so its refit needs {needed / 1e9:,.1f} GB, and {device} has "
                f"{available / 1e9:,.1f} GB. Add it to exclude, or prune without data. Nothing was changed."
            )


class Gatherer:
    """Gathers regressions from any copy of one model, at the same positions of the same samples.

    Args:
        analysis: Of the dense model.
        positions: How many output positions a reader takes from each sample, given how many columns its X has.

    Attributes:
        left_out: How many patches were not finite.
        rows_seen: By layer, how many patches stood behind its last statistics.
    """

    def __init__(self, calibration: Calibration, analysis: Analysis, positions: Callable[[int], int]) -> None:
        self.calibration, self._dense, self._positions = calibration, analysis, positions
        self._targets = DenseTargets(calibration.store)
        self.left_out, self.rows_seen = 0, dict[str, int]()

    def positions(self, reader: Reader) -> int:
        return self._positions(len(units_of(self._dense, reader)))

    def rows(self, reader: Reader) -> int:
        """About how many rows the reader's X has."""
        return self.calibration.samples * min(reader.positions, reader.calls * self.positions(reader))

    def stays(self, analysis: Analysis, units: Units) -> Tensor:
        """A mask of the entries that a copy still has, among those that an axis has in the dense model."""
        return torch.from_numpy(analysis.alive[units[self._dense.alive[units]]])

    def gather(
        self,
        replay: Replay,
        analysis: Analysis,
        readers: Sequence[Reader],
        *,
        against_dense: bool = False,
        to_order: bool = False,
        projected: bool = False,
        remember: Sequence[Reader] = (),
        changing: Collection[str] | None = None,
        alive: np.ndarray | None = None,
        after_batch: Callable[[], None] = lambda: None,
    ) -> dict[Reader, "Gathered"]:
        """The regressions of those readers that have rows, in the copy that `replay` runs and `analysis` describes.

        Args:
            against_dense: The targets are the dense model's outputs, which have been remembered, and not its own.
            to_order: Fold wide convolutions.
            projected: Let wide convolutions that aim at the dense model have a `ProjectedRegression`.
            remember: The readers whose outputs later rounds will aim at. The copy must be the dense model.
            changing: As for `Replay.round`.
            alive: The units whose outputs count, if some that the copy still has are about to go.
        """
        sums = {reader: self._sums(analysis, reader, against_dense, to_order, projected, alive) for reader in readers}
        kept_bytes = sum(4 * self.rows(reader) * self._kept_width(reader) for reader in remember)
        self.calibration.store.check_room(kept_bytes // self.calibration.ranks.size)
        for training in sorted({reader.training for reader in (*readers, *remember)}):
            own = {reader: each for reader, each in sums.items() if reader.training == training}
            remembered = [] if training else remember
            requests = self._requests(analysis, own, remembered)
            for _, taken in replay.round(functools.partial(RowTaker, requests), training=training, changing=changing):
                for name in (name for reader in remembered for name in reader.layers):
                    self._targets.keep(name, taken)
                for each in own.values():
                    each.add(taken, self._targets)
                taken.rows.clear()
                after_batch()
        found = {reader: self._finished(analysis, sums.pop(reader)) for reader in readers}
        return {reader: gathered for reader, gathered in found.items() if gathered}

    def _is_wide(self, reader: Reader) -> bool:
        columns, widths = len(units_of(self._dense, reader)), widths_of(self._dense, reader)
        is_plain = len(widths) == reader.taps == 1 and not reader.shortcuts and folding(self._dense, reader) is None
        return is_plain and widths[0] > max(_WIDE_OUTPUTS, columns)

    def _kept_width(self, reader: Reader) -> int:
        return len(units_of(self._dense, reader)) if self._is_wide(reader) else sum(widths_of(self._dense, reader))

    def _sums(
        self,
        analysis: Analysis,
        reader: Reader,
        against_dense: bool,
        to_order: bool,
        projected: bool,
        alive: np.ndarray | None,
    ) -> "_Sums":
        device, table = self.calibration.device, folding(analysis, reader, to_order=to_order)
        has_targets = against_dense and reader.follows_dense and table is None  # its own outputs follow from X'X
        outputs = [analysis.graph.layers[name].outputs for name in reader.layers]
        features = projected_columns(analysis, reader) if projected and has_targets else None
        columns = features or columns_of(analysis, reader, to_order=to_order)
        moments = Moments(columns, sum(widths_of(analysis, reader)) * has_targets, device)
        sums = _Sums(reader, moments, self.calibration, table, self.positions(reader), bool(features))
        if table is not None:
            sums.positions = math.ceil(self._positions(len(table)) / table.shape[1])
        if has_targets:
            sums.channels = [_indices(self.stays(analysis, units), device) for units in outputs]
        if alive is not None and not (counts := np.concatenate([alive[analysis.left(x)] for x in outputs])).all():
            sums.counts = torch.from_numpy(counts).to(device)
        return sums

    def _requests(
        self, analysis: Analysis, sums: Mapping[Reader, "_Sums"], remember: Sequence[Reader]
    ) -> dict[str, Request]:
        requests, like = {}, next(self.calibration.dense.parameters())
        for reader in dict.fromkeys((*sums, *remember)):
            is_remembered, own = reader in remember, sums.get(reader)
            keeps_patches = is_remembered and self._is_wide(reader)
            patches = own.positions if own else self.positions(reader) * keeps_patches
            for name in reader.layers:
                layer, factors = analysis.graph.layers[name], reader.shortcuts.get(name)
                wants_shortcut = factors is not None and (is_remembered or bool(own and own.channels))
                requests[name] = Request(
                    reader.calls,
                    layer.batch_axis,
                    self.positions(reader),
                    patches if name == reader.name else 0,
                    is_remembered and not keeps_patches,
                    factors[self.stays(analysis, layer.outputs)].to(like)
                    if wants_shortcut and factors is not None
                    else None,
                )
        return requests

    def _finished(self, analysis: Analysis, sums: "_Sums") -> "Gathered | None":
        reader, moments = sums.reader, sums.moments.finish(self.calibration.ranks)
        self.left_out += moments.left_out
        if moments.left_out > moments.rows or not (moments.xx.trace() + moments.y.sum()).isfinite():
            raise TrainingError(
                f"Most of what '{reader.name}' reads or writes on the calibration data is NaN or infinite. "
                "Check the weights, the learning rate and the data. Nothing was changed."
            )
        if moments.rows:
            self.rows_seen |= dict.fromkeys(reader.layers, moments.rows)
        if moments.rows < FEWEST_ROWS:
            return None
        has_rows = sums.channels and reader.activations and not moments.left_out
        return Gathered(sums.regression(analysis), sums.rows if has_rows else None)


@dataclass
class Gathered:
    """A regression, and its rows on this rank if a fit past an activation needs them."""

    regression: Regression
    rows: list[list[Stored]] | None

    def load_rows(self) -> Iterator[FitRows]:
        return (FitRows(*(stored.load() for stored in parts)) for parts in self.rows or ())


@dataclass
class _Sums:
    """One reader's statistics during a round.

    Attributes:
        channels: If it aims at the dense outputs: for each layer, those of them that it still has, or None for all.
        counts: A mask of its outputs that count, unless all do.
    """

    reader: Reader
    moments: Moments
    calibration: Calibration
    table: np.ndarray | None
    positions: int
    is_projected: bool
    projection: Projection | None = None
    channels: list[Tensor | None] = field(default_factory=list)
    counts: Tensor | None = None
    layers: dict[str, Affine] = field(default_factory=dict)
    rows: list[list[Stored]] = field(default_factory=list)

    @functools.cached_property
    def _table(self) -> Tensor:
        return torch.as_tensor(self.table, device=self.calibration.device)

    def add(self, taken: RowTaker, targets: DenseTargets) -> None:
        layers = self.reader.layers
        self.layers |= {name: taken.layers[name] for name in layers if name in taken.layers}
        if not self.channels:
            for rows in taken.rows.get(self.reader.name, ()):
                assert rows.patches is not None
                x = rows.patches if self.table is None else rows.patches[:, self._table.T].flatten(0, 1)
                self.moments.add(x, x[:, :0])
            return
        calls = zip(*(taken.rows.get(name, ()) for name in layers), strict=False)
        for own, dense in zip(
            calls, zip(*(targets.load(name, taken.batch) for name in layers), strict=False), strict=False
        ):
            if (patches := own[0].patches) is not None and all(len(rows) == len(patches) for rows in dense):
                self._add_with_targets(patches, [rows.shortcut for rows in own], dense)

    def _add_with_targets(self, patches: Tensor, shortcuts: list[Tensor | None], dense: Sequence[Tensor]) -> None:
        """At the end of a residual branch, the target makes the sum that of the dense model."""
        dense = [rows if kept is None else rows[:, kept] for rows, kept in zip(dense, self.channels, strict=True)]
        wanted, added = torch.cat(dense, 1), patches.new_zeros(())
        if self.reader.shortcuts:
            parts = [torch.zeros_like(rows) if own is None else own for own, rows in zip(shortcuts, dense, strict=True)]
            wanted -= (added := torch.cat(parts, 1))
        if self.is_projected:
            matrices = (self.layers[name].matrix for name in self.reader.layers)
            self.projection = self.projection or Projection.of(torch.cat(list(matrices), 1), self.reader.taps)
            patches = self.projection(patches)
        self.moments.add(patches, wanted if self.counts is None else wanted * self.counts)
        if self.reader.activations:
            self.rows.append([self.calibration.store.put(tensor) for tensor in (patches, wanted, added)])

    def regression(self, analysis: Analysis) -> Regression:
        reader, moments, units = self.reader, self.moments, units_of(analysis, self.reader)
        weight, bias = self._weight_and_bias(len(units), widths_of(analysis, reader))
        if self.table is not None:
            return FoldedRegression.of(moments, weight, units[self.table[:, 0]], self._table, bool(reader.shifts))
        projection = self.projection or (Projection.of(weight, reader.taps) if self.is_projected else None)
        weight = projection(weight.T).T if projection else weight
        weight, bias = (tensor.to(moments.device).double() for tensor in (weight, bias))
        if self.channels:
            moments.xy.addr_(moments.x, bias, alpha=-1)
            moments.yy += (moments.rows * bias - 2 * moments.y) * bias
            moments.y -= moments.rows * bias
        else:
            moments.xy, moments.y = moments.xx @ weight, moments.x @ weight
            moments.yy = (moments.xy * weight).sum(0)
        if projection:
            lasting = np.zeros(len(weight), int)
            return ProjectedRegression(moments, weight, lasting, bool(reader.shifts), bias, projection=projection)
        return Regression(moments, weight, units, bool(reader.shifts), bias)

    def _weight_and_bias(self, columns: int, widths: list[int]) -> tuple[Tensor, Tensor]:
        """From the calls, since a weight may be computed; and from any rank that made one."""
        like = next(self.calibration.dense.parameters()).detach()
        weight, (bias, witnesses) = like.new_zeros(columns, sum(widths)), like.new_zeros(2, sum(widths))
        for name, end, width in zip(self.reader.layers, np.cumsum(widths), widths, strict=True):
            if layer := self.layers.get(name):
                own = slice(end - width, end)
                weight[:, own] = layer.matrix
                witnesses[own].fill_(1)
                if layer.bias is not None:
                    bias[own] = layer.bias.detach()
        self.calibration.ranks.add_up(weight, bias, witnesses)
        factors = (1 if self.counts is None else self.counts) / witnesses
        return weight.mul_(factors), bias.mul_(factors)


def _indices(mask: Tensor, device: torch.device) -> Tensor | None:
    return None if mask.all() else mask.nonzero()[:, 0].to(device)
