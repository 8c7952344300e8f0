"""Refitting the layers that lose inputs, on a scratch copy, so that their outputs stay what they were."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from prunekit.analysis import Analysis
from prunekit.errors import TrainingError, warn
from prunekit.graph.groups import Units
from prunekit.pruning.calibration import Calibration
from prunekit.pruning.calibration.layer_inputs import Consumer
from prunekit.pruning.calibration.patches import as_matrix, inputs_first
from prunekit.pruning.calibration.samples import Batch
from prunekit.pruning.reconstruction.folding import FoldedRegression, column_table, folded
from prunekit.pruning.reconstruction.result import Repair
from prunekit.pruning.reconstruction.ridge_fit import FitRows
from prunekit.pruning.reconstruction.sampling import RowSampler, RowsByLayer
from prunekit.pruning.reconstruction.statistics import Moments, Regression
from prunekit.surgery.tensors import named_tensors
from prunekit.utils.model_copies import scratch_copy
from prunekit.utils.names import listing

WIDEST = 12288  # columns of X; its X'X takes 1.2 GB
_PASS_BYTES = 2**30  # of X'X that one pass gathers, unless one decision needs more
KINDS = ("conv", "conv_transpose", "linear", "matmul")  # of the layers that are a product of patches and weights


def consumers_of(analysis: Analysis, places: set[int]) -> list[str]:
    """The layers that read these groups. A grouped convolution is none: what it keeps is not touched by a cut."""
    graph = analysis.graph
    return [
        name
        for name, layer in graph.layers.items()
        if layer.kind in KINDS and layer.groups == 1 and places & {*graph.groups_in(layer.inputs)}
    ]


class Reconstruction:
    """A scratch copy of the model that is cut and refitted step by step. It shares the tensors that have not changed.

    Args:
        positions: How many output positions to take from each sample; or that, for each layer's name.

    Attributes:
        model, analysis: The copy, as pruned so far.
        readers: Those of the given `readers` whose statistics can be gathered.
        left_out: How many patches were not finite.
        rows_seen: By layer, how many patches stood behind its last statistics.
    """

    def __init__(
        self,
        calibration: Calibration,
        analysis: Analysis,
        readers: Sequence[Consumer],
        positions: int | Callable[[str], int],
    ) -> None:
        self.calibration = calibration
        self.model, self.analysis = scratch_copy(calibration.dense, share_parameters=True), replace(analysis)
        self.sampler = RowSampler(
            calibration, analysis.graph, positions if callable(positions) else lambda _: positions
        )
        self._alive_at_first, self._changed = analysis.alive, set[str]()
        self.left_out, self.rows_seen = 0, dict[str, int]()
        self.readers = [reader for reader in readers if self._columns(reader) <= WIDEST]

    def branch(self) -> "Reconstruction":
        """A copy to try a cut on."""
        other = copy.copy(self)
        other.model, other.analysis = scratch_copy(self.model, share_parameters=True), replace(self.analysis)
        other._changed = set(self._changed)
        return other

    def units(self, reader: Consumer) -> Units:
        """The unit of each column of the reader's patches, today."""
        return np.repeat(self.analysis.left(self.analysis.graph.layers[reader.name].inputs), reader.taps)

    def stays(self, units: Units) -> Tensor:
        """A mask of the entries that the copy still has, among those that an axis had at first."""
        return torch.from_numpy(self.analysis.alive[units[self._alive_at_first[units]]])

    def folding(self, reader: Consumer) -> np.ndarray | None:
        units = self.units(reader)
        return column_table(units) if len(units) > WIDEST else None

    def _columns(self, reader: Consumer) -> int:
        table = self.folding(reader)
        return len(self.units(reader) if table is None else table)

    def _widths(self, reader: Consumer) -> list[int]:
        return [len(self.analysis.left(self.analysis.graph.layers[name].outputs)) for name in reader.layers]

    def fits_one_pass(self, readers: Collection[Consumer]) -> bool:
        return sum(8 * self._columns(reader) ** 2 for reader in readers) <= _PASS_BYTES

    def keys_that_change(self, readers: Sequence[Consumer], places: Collection[int] = ()) -> set[str]:
        """The tensors that change when these readers are refitted and the groups at `places` are cut."""
        graph = self.analysis.graph
        keys = {key for reader in readers for key in (*reader.weights, *reader.biases, *reader.norm_means)}
        if places:
            is_cut = np.isin(graph.group_of, list(places))
            keys.update(key for key, axes in graph.tensors.items() if any(is_cut[u].any() for u in axes.values()))
        return keys

    def remember_dense_outputs(self) -> None:
        """One pass, so that the later ones run the pruned copy alone."""
        readers = [reader for reader in self.readers if reader.follows_dense]
        for batch, calls in self.sampler.rows(self.calibration.dense, readers, (), with_shortcuts=True):
            self._remember(batch, calls, readers)

    def _remember(self, batch: Batch, calls: RowsByLayer, readers: Sequence[Consumer]) -> None:
        for name in (name for reader in readers for name in reader.layers):
            self.calibration.cache.put((batch.key, name), [rows.outputs + rows.shortcut for rows in calls[name]])

    def measure(
        self,
        readers: Sequence[Consumer],
        *,
        against_dense: bool,
        changing: Collection[str] | None = None,
        remember: Sequence[Consumer] = (),
        on_rows: Callable[[Consumer, FitRows], None] | None = None,
    ) -> dict[str, Regression]:
        """By reader: its patches in the copy, against the dense model's outputs or else the copy's own.

        Args:
            changing: The keys of all tensors that may yet change, so that later passes can skip what precedes them.
            remember: Readers for which this pass does the work of `remember_dense_outputs`. The copy must be dense.
            on_rows: Gets the rows that have targets, for a fit that needs more than their sums.
        """
        tables, sums = {reader.name: self.folding(reader) for reader in readers}, {}
        for reader in readers:
            has_targets = against_dense and tables[reader.name] is None  # its own outputs follow from X'X
            outputs = sum(self._widths(reader)) * has_targets
            sums[reader.name] = Moments(self._columns(reader), outputs, self.calibration.device)

        def add_alone(name: str, patches: Tensor | None) -> None:
            if patches is not None:
                x = patches if (table := tables[name]) is None else folded(patches, table)
                sums[name].add(x, x[:, :0])

        for batch, calls in self.sampler.rows(
            self.model,
            [*readers, *(reader for reader in remember if reader.name not in sums)],
            sums,
            with_shortcuts=against_dense or bool(remember),
            changing=changing,
            take_patches=None if against_dense or changing else add_alone,
        ):
            self._remember(batch, calls, remember)
            for reader in readers:
                if not len(sums[reader.name].y):
                    for rows in calls[reader.name]:
                        add_alone(reader.name, rows.patches)
                    continue
                for fit_rows in self._with_targets(batch, reader, calls):
                    sums[reader.name].add(fit_rows.patches, fit_rows.targets)
                    if on_rows:
                        on_rows(reader, fit_rows)
            calls.clear()
        found = {}
        for reader in readers:
            moments = sums[reader.name].finish(self.calibration.ranks)
            self.left_out += moments.left_out
            if moments.rows:
                found[reader.name] = self._regression(reader, moments)
                self.rows_seen |= dict.fromkeys(reader.layers, moments.rows)
            if moments.left_out > moments.rows or not (moments.xx.trace() + moments.y.sum()).isfinite():
                raise TrainingError(
                    f"Most of what '{reader.name}' reads or writes on the calibration data is NaN or infinite. "
                    "Check the weights, the learning rate and the data. Nothing was changed."
                )
        return found

    def _with_targets(self, batch: Batch, reader: Consumer, calls: RowsByLayer) -> Iterator[FitRows]:
        """Each call's rows. At the end of a residual branch, the target makes the sum that of the dense model."""
        own, wanted = [calls[name] for name in reader.layers], []
        for name in reader.layers:
            if reader.follows_dense:
                stays, device = self.stays(self.analysis.graph.layers[name].outputs), self.calibration.device
                wanted.append([dense[:, stays].to(device) for dense in self.calibration.cache.get((batch.key, name))])
            else:
                wanted.append([rows.outputs for rows in calls[name]])
        for rows, targets in zip(zip(*own, strict=False), zip(*wanted, strict=False), strict=False):
            patches = rows[0].patches
            assert patches is not None
            if all(len(target) == len(patches) for target in targets):
                shortcuts = torch.cat([torch.zeros_like(part.outputs) + part.shortcut for part in rows], 1)
                yield FitRows(patches, torch.cat(targets, 1) - shortcuts, shortcuts)

    def _regression(self, reader: Consumer, moments: Moments) -> Regression:
        units, widths = self.units(reader), self._widths(reader)
        # From the calls, since a weight may be computed; and from any rank that made one.
        weight, bias = moments.x.new_zeros(len(units), sum(widths)), moments.x.new_zeros(sum(widths))
        witnesses = torch.zeros_like(bias)
        for name, end, width in zip(reader.layers, np.cumsum(widths), widths, strict=True):
            if name in self.sampler.last_seen:
                own, (its_weight, its_bias) = slice(end - width, end), self.sampler.last_seen[name]
                weight[:, own] = as_matrix(its_weight, self.analysis.graph.layers[name].kind).to(weight.device)
                bias[own], witnesses[own] = 0 if its_bias is None else its_bias.detach().to(bias.device), 1
        self.calibration.ranks.add_up(weight, bias, witnesses)
        bias /= witnesses
        weight /= witnesses
        if (table := self.folding(reader)) is not None:
            moments.xy, moments.y, moments.yy = moments.xx.clone(), moments.x.clone(), moments.xx.diagonal().clone()
            return FoldedRegression.of(moments, weight, units, table, has_bias=reader.can_shift)
        if len(moments.y):
            moments.xy.addr_(moments.x, bias, alpha=-1)
            moments.yy += (moments.rows * bias - 2 * moments.y) * bias
            moments.y -= moments.rows * bias
        else:
            moments.xy, moments.y = moments.xx @ weight, moments.x @ weight
            moments.yy = (moments.xy * weight).sum(0)
        return Regression(moments, weight, units, reader.can_shift, bias)

    def refit(self, reader: Consumer, regression: Regression, alive: np.ndarray) -> None:
        """Give the reader's layers their best weights on the units that are `alive`. Call it ahead of `cut`."""
        if reader.weights:
            self.assign(reader, *regression.refit(alive))

    @torch.no_grad()
    def assign(self, reader: Consumer, weight: Tensor, shift: Tensor) -> None:
        """Give the reader's layers this matrix of weights, and add `shift` to their outputs."""
        weight, shift = map(self.calibration.ranks.agree_on_tensor, (weight, shift))
        shifted = (reader.biases or reader.norm_means) if reader.can_shift else []
        tensors, start = self.own_tensors([*reader.weights, *shifted]), 0
        for place, name in enumerate(reader.layers):
            view = inputs_first(tensors[reader.weights[place]], self.analysis.graph.layers[name].kind)
            own = slice(start, start := start + view.shape[-1])
            view.copy_(weight[:, own].reshape(view.shape))
            if shifted:
                tensors[shifted[place]].add_(shift[own].to(view), alpha=1 if reader.biases else -1)

    def own_tensors(self, keys: Sequence[str]) -> dict[str, Tensor]:
        """These tensors of the copy, no longer shared with the model, to write into. They join the result."""
        self.sampler.note_change(keys)
        self._changed.update(keys)
        places, tensors = named_tensors(self.model), {}
        for key in keys:
            module, name, tensor = places[key]
            if isinstance(tensor, nn.Parameter):
                tensor = nn.Parameter(tensor.detach().clone(), requires_grad=tensor.requires_grad)
                setattr(module, name, tensor)
            tensors[key] = tensor
        return tensors

    def refit_to_own_outputs(self, readers: Sequence[Consumer], alive: np.ndarray) -> None:
        """Refit each reader to what it gives today, so that one pass serves many. Call it ahead of `cut`."""
        waiting = [reader for reader in readers if reader.weights]
        while waiting:  # the last layers first, so that those still waiting see inputs that no refit has touched
            together = [waiting.pop()]
            while waiting and self.fits_one_pass([*together, waiting[-1]]):
                together.append(waiting.pop())
            regressions = self.measure(together, against_dense=False)
            for reader in together:
                if reader.name in regressions:
                    self.refit(reader, regressions.pop(reader.name), alive)

    def cut(self, alive: np.ndarray) -> None:
        if len(units := np.flatnonzero(self.analysis.alive & ~alive)):
            self.sampler.note_change(self.analysis.remove(self.model, units).kept)

    def warn_of_gaps(self, consumers: Sequence[str]) -> None:
        """Of rows that were left out, and of those `consumers` that no statistics were gathered for."""
        if self.left_out:
            warn(f"{self.left_out} patches with NaN or infinite values were left out of the calibration.")
        if unmeasured := [name for name in consumers if name not in self.rows_seen]:
            warn(
                f"These layers lose inputs and are not refitted: {listing(unmeasured)}. They did not run on the "
                f"calibration data, or have over {WIDEST:,} inputs. Fine-tune the model, or exclude them."
            )

    def result(self, also: Sequence[str] = ()) -> Repair:
        tensors = named_tensors(self.model)
        values = {key: tensors[key].tensor.detach() for key in sorted({*self._changed, *also})}
        return Repair(np.flatnonzero(self._alive_at_first & ~self.analysis.alive), values)
