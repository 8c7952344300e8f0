"""Channel pruning by LASSO, with least-squares reconstruction (He et al., ICCV 2017)."""

import functools
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any

import numpy as np
from torch import nn

from prunekit.analysis import Analysis
from prunekit.errors import BudgetError, ConfigError
from prunekit.pruning.allocation import evenly
from prunekit.pruning.budget import Budget
from prunekit.pruning.calibration import Calibration, Repair
from prunekit.pruning.calibration.lasso_solver import select
from prunekit.pruning.calibration.readers import Reader, readers_of, survey
from prunekit.pruning.calibration.reconstruction import Reconstruction
from prunekit.pruning.calibration.regressions import Gathered, Gatherer, check_memory, columns_of
from prunekit.pruning.importance.magnitude import magnitudes
from prunekit.pruning.pruner import OneShotPruner
from prunekit.pruning.resources import Resource
from prunekit.pruning.risky_groups import choose_prunable_groups
from prunekit.utils.isolation import isolated
from prunekit.utils.options import check_whole, store_plain_numbers
from prunekit.utils.progress import Progress

_SOLVE_FLOPS = 8  # in the time of a forward pass's, for each input of a layer, cubed


@dataclass(frozen=True)
class LassoOptions:
    prune_ratio: float | None = None
    keep: float | None = None
    resource: str = "flops"
    round_to: int = 8
    samples: int = 5000
    positions: int = 10
    refine: bool = True
    min_group_keep: float = 0.0

    def __post_init__(self) -> None:
        ratio = self.prune_ratio
        if (ratio is None) == (self.keep is None):
            raise ConfigError(
                "Give either prune_ratio, the share of channels that every group loses, or keep, the share of the "
                f"cost that remains{'' if ratio is None else ', not both'}."
            )
        if ratio is not None and (isinstance(ratio, bool) or not isinstance(ratio, Real) or not 0 < ratio < 1):
            hint = f" For {ratio}%, write {ratio / 100:g}." if isinstance(ratio, Real) and 1 < ratio < 100 else ""
            raise ConfigError(f"prune_ratio={ratio!r} must be a fraction above 0 and below 1.{hint}")
        check_whole("samples", self.samples, least=1)
        check_whole("positions", self.positions, least=1)
        store_plain_numbers(self)

    def budget(self) -> Budget:
        return Budget(1.0 if self.keep is None else self.keep, self.resource, self.round_to, self.min_group_keep)

    def choose_groups(self, analysis: Analysis) -> None:
        """Decide which groups may be cut. Raises unless the model can be pruned as asked."""
        choose_prunable_groups(analysis, self.budget())
        if self.prune_ratio is None or (self.counts(analysis) < analysis.full_counts()).any():
            return
        if (Budget(round_to=1).floors(analysis) < analysis.counts()).any():
            cause = (
                f"no prunable group is wider than round_to={self.round_to} and min_group_keep allow. Lower round_to."
            )
        else:
            reasons = [f"'{group.name}' {group.frozen_because}" for group in analysis.groups if group.freeze_reason]
            cause = f"nothing is prunable ({'; '.join(reasons[:3])}). Run `prunekit inspect` to see every frozen group."
        raise BudgetError(f"prune_ratio={self.prune_ratio:g} would leave 100% of the model: {cause}")

    def is_met(self, analysis: Analysis) -> bool:
        return bool((self.counts(analysis) == analysis.counts()).all())

    def counts(self, analysis: Analysis) -> np.ndarray:
        """How many units each group is to keep."""
        if self.prune_ratio is None:
            alive = analysis.alive.copy()
            alive[evenly(analysis, self.budget(), np.zeros(len(alive)))] = False
            return analysis.graph.counts(alive)
        # The allowance is for products such as 10 * (1 - 0.9), which fall just short of a whole number.
        wanted = np.array([math.floor(size * (1 - self.prune_ratio) + 1e-9) for size in analysis.full_counts()], int)
        steps = np.array([group.stride(self.round_to) for group in analysis.groups], int)
        return np.clip(wanted // steps * steps, self.budget().floors(analysis), analysis.counts())


@isolated()
def _pruned_copy(
    analysis: Analysis, options: LassoOptions, calibration: Calibration, progress: Progress
) -> Reconstruction:
    """Choose the units that go, and refit their readers, layer by layer."""
    graph, counts, alive = analysis.graph, options.counts(analysis), analysis.alive.copy()
    undecided = set(np.flatnonzero(counts < analysis.counts()).tolist())
    found = survey(calibration, readers_of(graph, undecided))
    check_memory(analysis, found.readers, calibration.device)
    # Rows that the model picks itself, such as RoIs, are sampled by the batch.
    samples = calibration if all(r.follows_dense and r.calls == 1 for r in found.readers) else calibration.whole()
    work = Reconstruction(Gatherer(samples, analysis, lambda _: options.positions), analysis, found)
    reads = {reader: set(graph.groups_in(graph.layers[reader.name].inputs)) for reader in work.readers}
    by_magnitude = magnitudes(calibration.dense, analysis)

    def groups_of(turn: list[Reader]) -> set[int]:
        return undecided & set().union(*(reads[reader] for reader in turn))

    def involved(turn: list[Reader]) -> list[Reader]:
        groups = groups_of(turn)
        return [reader for reader in work.readers if reader in turn or reads[reader] & groups]

    def decide(group_index: int, gathered: dict[Reader, Gathered]) -> None:
        group, count = analysis.groups[group_index], counts[group_index]
        units = group.first + np.flatnonzero(alive[group.units])
        if readers := [reader for reader in gathered if group_index in reads[reader]]:
            refine = options.refine and all(reader.weights for reader in readers)  # a swap counts on the refit
            kept = select([gathered[reader].regression for reader in readers], units, alive, count, refine=refine)
        else:
            kept = units[np.argsort(-by_magnitude[units], kind="stable")[:count]]
        alive[np.setdiff1d(units, calibration.ranks.agree(kept))] = False
        undecided.remove(group_index)

    # Most of the time goes into the solves, which grow with the cube of a layer's inputs.
    passes = calibration.samples * analysis.costs["flops"](analysis.counts())
    effort = {reader: passes / len(reads) + _SOLVE_FLOPS * columns_of(analysis, reader) ** 3 for reader in reads}
    progress.plan(passes + sum(effort.values()))
    after_batch = functools.partial(progress.advance, passes / max(len(samples), 1))
    work.gather([], remember=[reader for reader in reads if reader.follows_dense], after_batch=after_batch)
    for group_index in sorted(undecided.difference(*reads.values())):
        decide(group_index, {})
    work.cut(alive)
    for turn, gathered in work.in_forward_order(work.readers, involved, alive=alive):
        groups, readers = groups_of(turn), list(gathered)
        for group_index in sorted(groups):
            decide(group_index, gathered)
        # A later reader is refitted now, so that the model stays whole, and again in its own turn.
        for reader in readers:
            work.refit(reader, gathered.pop(reader), alive, follows_noise=False)
        # A cut changes the shapes, and so loses the stored activations. It waits for as long as zeros do as well.
        if not work.zeros_stand_for_cut(groups, readers) or any(reader.is_computed for reader in reads):
            work.cut(alive)
        if not all(graph.groups[group_index].is_exact for group_index in groups):  # the cut has moved a norm's outputs
            for reader, own in work.gather(turn, against_dense=True, alive=alive).items():
                work.refit(reader, own, alive, follows_noise=False)
            work.cut(alive)
        progress.advance(sum(effort[reader] for reader in turn))
    work.cut(alive)
    return work


class LassoPruner(OneShotPruner):
    """LASSO pruning without Lightning. The options are those of `LassoPruningCallback`.

    With `distributed`, every process of the default group calls `prune` on its own share of the data.

    >>> import torch
    >>> net = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
    >>> pruner = LassoPruner(net, torch.zeros(1, 4), prune_ratio=0.5)
    >>> pruner.prune(torch.randn(8, 4) for _ in range(20)).pruned_shape("2.weight")
    [2, 16]
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        example_input: Any = None,
        *,
        prune_ratio: float | None = None,
        keep: float | None = None,
        resource: str | Resource = "flops",
        samples: int = 5000,
        positions: int = 10,
        refine: bool = True,
        round_to: int = 8,
        exclude: Iterable[str] = (),
        distributed: bool = False,
        min_group_keep: float = 0.0,
        **options: Any,
    ) -> None:
        name = resource.name if isinstance(resource, Resource) else resource
        self.options = LassoOptions(prune_ratio, keep, name, round_to, samples, positions, refine, min_group_keep)
        self.samples = self.options.samples
        budget = {**asdict(self.options.budget()), "resource": resource}
        del budget["cuts"]  # it cuts width alone, as every pruner does by default
        super().__init__(model, example_input, **budget, exclude=exclude, distributed=distributed, **options)

    def prepare(self) -> None:
        self.options.choose_groups(self.analysis)

    def is_met(self) -> bool:
        return self.options.is_met(self.analysis)

    def choose(self, step: int) -> Repair:
        with (
            self.calibrate(samples=self.options.samples) as calibration,
            Progress(self.run.progress, "LASSO pruning") as progress,
        ):
            if self.options.keep is not None:
                self.confirmed(lambda: self.options.counts(self.analysis))
            work = _pruned_copy(self.analysis, self.options, calibration, progress)
        work.warn_of_gaps()
        return work.result()
