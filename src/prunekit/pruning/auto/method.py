"""The automatic method, in three steps: `measure` each group, `allocate` a budget, and `apply` that choice.

One measurement serves any number of budgets. All work is on copies.
"""

import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import nn

from prunekit.analysis import Analysis
from prunekit.analysis.sites import DEPTH, WIDTH
from prunekit.pruning import allocation
from prunekit.pruning.auto.effort import Effort
from prunekit.pruning.auto.outputs import OutputError
from prunekit.pruning.auto.sensitivity import Curve, Sensitivity
from prunekit.pruning.auto.site_losses import SiteLosses, cut_positions
from prunekit.pruning.budget import Budget
from prunekit.pruning.calibration import Calibration, Repair
from prunekit.pruning.calibration.batch_norm import align_norms
from prunekit.pruning.calibration.readers import Reader, Survey, readers_of, survey
from prunekit.pruning.calibration.reconstruction import Reconstruction
from prunekit.pruning.calibration.regressions import Gatherer, check_memory, fit_one_pass, folding, units_of, widths_of
from prunekit.pruning.calibration.ridge_fit import RidgeFit
from prunekit.pruning.calibration.statistics import FoldedRegression, Regression
from prunekit.surgery.edits import MERGED, edits_of
from prunekit.utils.isolation import isolated
from prunekit.utils.progress import Progress

HELD_OUT_SHARE, MOST_HELD_OUT = 1 / 8, 256  # of the samples: cuts are tried on them, and no refit sees them
GRADIENT_SAMPLES, NORM_SAMPLES = 16, 32
FEWEST_PROBED, MOST_PROBED = 16, 24  # samples for a probe; between these, all probes together take 3/4 of a pass
ROWS_PER_COLUMN, LEAST_ROWS = 10, 8192  # of the patches that a layer's statistics aim at


@dataclass
class Measurement:
    """What the samples say about a model. `apply` can use it for as long as their `Calibration` is open.

    Attributes:
        curves: For each group that can lose units, by its index.
        gatherer: Holds the dense model's outputs, at which the refits aim.
        by_channel: The folded regressions of wide convolutions, from which their refits start.
        sites: What the cuts beyond width lose.
        held_out: Compares a model with the dense one, on samples that no refit sees.
    """

    analysis: Analysis
    calibration: Calibration
    survey: Survey
    gatherer: Gatherer
    effort: Effort
    curves: dict[int, Curve] = field(default_factory=dict)
    by_channel: dict[Reader, Regression] = field(default_factory=dict)
    held_out: OutputError | None = None
    sites: SiteLosses | None = None


@isolated()  # the caller may be under autocast or inference mode
def measure(
    analysis: Analysis, calibration: Calibration, furthest: np.ndarray, progress: Progress, shares: Sequence[float] = ()
) -> Measurement:
    """The losses up to `furthest`: the groups' floors, and then the sites' highest levels.

    `progress` leaves room for a cut to each of `shares`.
    """
    graph, (floors, highest) = analysis.graph, analysis.split(furthest)
    fitting, held_out = calibration.split(min(int(HELD_OUT_SHARE * calibration.samples), MOST_HELD_OUT))
    found = _refittable(survey(fitting, graph.layers, with_tails=True), analysis, calibration.dense)
    check_memory(analysis, found.readers, calibration.device)
    gatherer = Gatherer(fitting, analysis, lambda n: math.ceil(max(LEAST_ROWS, ROWS_PER_COLUMN * n) / fitting.samples))
    reads = {reader: graph.groups_in(graph.layers[reader.name].inputs) for reader in found.readers}
    spare = analysis.counts() - floors
    readers = {index: [r for r in reads if index in reads[r]] for index in np.flatnonzero(spare).tolist()}
    probed = int(np.clip(0.75 * calibration.samples / max(len(readers), 1), FEWEST_PROBED, MOST_PROBED))
    effort = Effort(analysis, gatherer, readers, calibration.samples - fitting.samples, probed)
    refits = sum(effort.of_refit(found.readers, share) for share in shares)
    probes = effort.of_probes(int((highest > analysis.levels).sum()))
    progress.plan(effort.of_measuring(GRADIENT_SAMPLES) + probes + refits)
    progress.describe("Measuring groups")

    work = Reconstruction(gatherer, analysis, found)
    measurement = Measurement(analysis, calibration, found, gatherer, effort)
    if held_out is None:
        sensitivity = Sensitivity(work, None, {})
    else:
        measurement.held_out = OutputError(held_out, graph, found, with_predictions=True)
        error = OutputError(held_out.some(probed), graph, found)
        widths = {name: n for r in reads for name, n in zip(r.layers, widths_of(analysis, r), strict=True)}
        weights = error.output_weights(fitting.some(GRADIENT_SAMPLES, size=1), graph, widths)
        sensitivity = Sensitivity(work, error, weights)
        progress.advance(effort.of_preparing(GRADIENT_SAMPLES))
    for index, regressions in _regressions_by_group(work, readers, effort, progress):
        measurement.curves[index] = sensitivity.curve(index, int(spare[index]), regressions)
        measurement.by_channel |= {r: own for r, own in regressions.items() if isinstance(own, FoldedRegression)}
        progress.advance(effort.of_curve(index))
    if (highest > analysis.levels).any():
        measurement.sites = SiteLosses(work, sensitivity.error, highest)
        progress.advance(probes)
    return measurement


def _regressions_by_group(
    work: Reconstruction, readers: Mapping[int, list[Reader]], effort: Effort, progress: Progress
) -> Iterator[tuple[int, dict[Reader, Regression]]]:
    """The regression of each group's readers. The first pass also keeps the dense outputs."""
    remember = [reader for reader in work.readers if reader.follows_dense and reader.weights]
    passes = _in_passes(work.analysis, work.readers, readers) if readers else [[]]
    for groups in passes:
        wanted = _readers_of(groups, readers)
        after_batch = functools.partial(progress.advance, effort.of_pass(wanted) / max(len(work.calibration), 1))
        found, remember = work.gather(wanted, to_order=True, remember=remember, after_batch=after_batch), []
        while groups:
            index = groups.pop(0)
            yield index, {reader: found[reader].regression for reader in readers[index] if reader in found}
            found = {reader: found[reader] for reader in _readers_of(groups, readers) if reader in found}


def allocate(measurement: Measurement, budget: Budget, share: float) -> np.ndarray:
    """How many units each group is to keep, and then each site's level, for this `share` of the budget's resource."""
    analysis, curves = measurement.analysis, measurement.curves
    sites = measurement.sites if set(budget.cuts) - {WIDTH} else None
    if not sites and not any(curve.has_rows for curve in curves.values()):  # too few samples to do better than this
        units = allocation.evenly(analysis, replace(budget, keep=share), np.zeros(len(analysis.alive)))
        return np.append(analysis.counts_without(units), analysis.levels)
    counts, floors, options = analysis.counts(), budget.floors(analysis), {}
    for index, curve in sorted(curves.items()):
        step, now = analysis.groups[index].stride(budget.round_to), counts[index]
        lower = np.arange((now - 1) // step * step, max(now - len(curve.units), floors[index]) - 1, -step)
        options[index] = allocation.Options(np.array([now, *lower]), curve.losses[[0, *(now - lower)]])
    dense, cost_of = analysis.costs[budget.resource](analysis.full_counts()), analysis.cost_function(budget.resource)

    def choose(is_rough: bool) -> np.ndarray:
        more = {len(counts) + index: own for index, own in sites.options(is_rough).items()} if sites else {}
        start = np.append(counts, analysis.levels)
        choice = allocation.allocate(options | more, start, lambda x: cost_of(x) / dense, share, is_rough=is_rough)
        return measurement.gatherer.calibration.ranks.agree(choice)

    while sites and sites.refine(analysis.split(choose(is_rough=True))[1]):
        pass
    return choose(is_rough=False)


def expected_loss(measurement: Measurement, choice: np.ndarray) -> float:
    """The sum of the groups' own losses."""
    gone = measurement.analysis.counts() - measurement.analysis.split(choice)[0]
    return sum(float(curve.losses[gone[index]]) for index, curve in measurement.curves.items())


def apply(measurement: Measurement, choice: np.ndarray, progress: Progress) -> tuple[Repair, float]:
    """Make the cuts that `allocate` chose, and bring each layer back toward the dense model's, in forward order.

    Also returns the loss on the held-out samples.
    """
    work, loss = _pruned_copy(measurement, *measurement.analysis.split(choice), progress), 0.0
    work.warn_of_gaps()
    repair = work.result()
    if measurement.held_out:  # on the refit's own samples the figures would flatter
        repair.moved, repair.agreement, loss = measurement.held_out.compare(work.model)
    return repair, loss


@isolated()
def _pruned_copy(
    measurement: Measurement, counts: np.ndarray, levels: np.ndarray, progress: Progress
) -> Reconstruction:
    analysis, gatherer = measurement.analysis, measurement.gatherer
    work, alive = Reconstruction(gatherer, analysis, measurement.survey), analysis.alive.copy()
    for index, gone in enumerate(analysis.counts() - counts):
        if gone:
            alive[measurement.curves[index].units[:gone]] = False
    if analysis.sites:
        work.cut(analysis.alive, np.where(analysis.sites.are_of([DEPTH]), levels, analysis.levels))
    removed = analysis.graph.layers.keys() - work.analysis.graph.layers.keys()
    losing = set(readers_of(analysis.graph, np.flatnonzero(counts < analysis.counts()).tolist()))
    unmatched = [r for r in work.readers if not r.follows_dense or folding(analysis, r) is not None]
    matched = [r for r in work.readers if r.weights and r not in unmatched and _gains(measurement, r, losing | removed)]
    progress.describe("Refitting layers")

    work.refit_to_own_outputs([reader for reader in unmatched if reader.name in losing], alive)
    for reader, regression in measurement.by_channel.items():
        if reader in matched and reader.name in losing:  # a start that few rows can carry, for the ridge to pull toward
            weight, shift = RidgeFit(regression, alive).result(match_variances=bool(reader.activations))
            work.assign(reader, regression, weight, torch.zeros_like(shift))  # a shift would outdate its activation
    work.cut(alive)
    efforts = measurement.effort.of_turns(work.analysis, matched)
    for turn, gathered in work.in_forward_order(matched, projected=True):
        while gathered:
            work.refit(*gathered.popitem(), alive)
        work.cut(alive)
        progress.advance(sum(efforts[reader] for reader in turn))
    align_norms(work, gatherer.calibration.some(NORM_SAMPLES))
    cut_positions(work, levels)
    return work


def _refittable(found: Survey, analysis: Analysis, model: nn.Module) -> Survey:
    """Without grouped convolutions, and layers with no prunable side, which may be excluded or a teacher's."""
    graph = analysis.graph

    def is_refittable(reader: Reader) -> bool:
        first, writes = (
            graph.layers[reader.name],
            (graph.groups_in(graph.layers[name].outputs) for name in reader.layers),
        )
        return first.groups == 1 and bool(graph.groups_in(first.inputs) or all(writes))

    def on_own_rows(reader: Reader) -> Reader:
        """Any cut changes which tokens are merged, and so their order."""
        is_merged = reader.positions > 1 and not reader.upstream.union(reader.layers).isdisjoint(merged)
        return replace(reader, follows_dense=False, shortcuts={}, activations={}) if is_merged else reader

    blocks = tuple(key.removesuffix(MERGED) for key in edits_of(model) if key.endswith(MERGED))
    merged = {name for name, layer in graph.layers.items() if layer.weight.startswith(blocks)}
    return found._replace(readers=[on_own_rows(reader) for reader in found.readers if is_refittable(reader)])


def _readers_of(groups: Collection[int], readers: Mapping[int, list[Reader]]) -> list[Reader]:
    return list(dict.fromkeys(reader for index in groups for reader in readers[index]))


def _in_passes(analysis: Analysis, order: list[Reader], readers: Mapping[int, list[Reader]]) -> Iterator[list[int]]:
    """The groups, by their first readers, and as many at a time as there is memory for those readers' statistics."""
    positions = {reader: position for position, reader in enumerate(order)}
    waiting = sorted(readers, key=lambda index: min((positions[reader] for reader in readers[index]), default=0))
    while waiting:
        if fit_one_pass(analysis, _readers_of(waiting, readers), to_order=True):
            yield waiting
            return
        together = waiting[:1]
        for index in waiting[1:]:
            more = _readers_of([*together, index], readers)
            if fit_one_pass(analysis, more, to_order=True) or more == _readers_of(together, readers):
                together.append(index)
        waiting = [index for index in waiting if index not in together]
        yield together


def _gains(measurement: Measurement, reader: Reader, losing: set[str]) -> bool:
    """A layer that keeps its inputs can only undo earlier errors, which takes several rows for each weight."""
    has_rows = measurement.gatherer.rows(reader) >= 3 * len(units_of(measurement.analysis, reader))
    return reader.name in losing or (has_rows and not reader.is_computed and not losing.isdisjoint(reader.upstream))
