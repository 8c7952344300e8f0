"""Channel pruning by LASSO, with least-squares reconstruction (He et al., ICCV 2017)."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any

import numpy as np
from torch import nn
from tqdm.auto import tqdm

from prunekit.analysis import Analysis
from prunekit.errors import BudgetError, ConfigError
from prunekit.pruning.allocation import evenly
from prunekit.pruning.budget import Budget
from prunekit.pruning.calibration import Calibration
from prunekit.pruning.calibration.layer_inputs import Consumer, layer_inputs
from prunekit.pruning.importance.magnitude import magnitudes
from prunekit.pruning.one_shot import OneShotPruner
from prunekit.pruning.reconstruction import Reconstruction, Repair
from prunekit.pruning.reconstruction.lasso_solver import select
from prunekit.pruning.reconstruction.refitting import consumers_of
from prunekit.pruning.reconstruction.statistics import Regression
from prunekit.pruning.resources import Resource
from prunekit.pruning.risky_groups import choose_prunable_groups
from prunekit.utils.options import check_whole, store_plain_numbers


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


def lasso(analysis: Analysis, options: LassoOptions, calibration: Calibration, *, progress: bool = False) -> Repair:
    """Choose the units that go, and refit their consumers, layer by layer. The model itself is not touched."""
    graph, counts = analysis.graph, options.counts(analysis)
    undecided = set(np.flatnonzero(counts < analysis.counts()).tolist())
    consumers = consumers_of(analysis, undecided)
    found = layer_inputs(calibration, consumers)
    # Slices take less memory. Rows that the model picks itself, such as RoIs, are sampled by the batch.
    samples = calibration.subset() if all(r.follows_dense and r.calls == 1 for r in found) else calibration
    work = Reconstruction(samples, analysis, found, options.positions)
    reads = {reader.name: set(graph.groups_in(work.units(reader))) for reader in work.readers}
    by_magnitude = magnitudes(calibration.dense, analysis)
    waiting = list(work.readers)

    def involved(turn: list[Consumer]) -> list[Consumer]:
        places = undecided & set().union(*(reads[reader.name] for reader in turn))
        return [reader for reader in work.readers if reader in turn or reads[reader.name] & places]

    def decide(place: int, alive: np.ndarray, readers: list[Consumer], regressions: dict[str, Regression]) -> None:
        group = analysis.groups[place]
        units = group.first + np.flatnonzero(alive[group.units])
        its_readers = [reader for reader in readers if place in reads[reader.name]]
        if its_readers:
            refine = options.refine and all(reader.weights for reader in its_readers)  # a swap counts on the refit
            kept = select([regressions[r.name] for r in its_readers], units, alive, counts[place], refine=refine)
        else:
            kept = units[np.argsort(-by_magnitude[units], kind="stable")[: counts[place]]]
        alive[np.setdiff1d(units, calibration.ranks.agree(kept))] = False
        undecided.remove(place)

    with tqdm(total=len(waiting), desc="LASSO pruning", unit="layer", disable=not progress, leave=False) as bar:
        work.remember_dense_outputs()
        alive = analysis.alive.copy()
        for place in sorted(undecided.difference(*reads.values())):
            decide(place, alive, [], {})
        work.cut(alive)
        while waiting:
            # Layers that do not feed one another take their turn in the same pass.
            turn, unsettled = waiting[:1], {name for reader in waiting for name in reader.layers}
            for reader in waiting[1:]:
                if not reader.ancestors & unsettled:
                    together = involved([*turn, reader])
                    if together == involved(turn) or work.fits_one_pass(together):
                        turn.append(reader)
            bar.set_postfix_str(turn[0].name)
            readers = involved(turn)
            regressions = work.measure(readers, against_dense=True, changing=work.keys_that_change(waiting, undecided))
            readers = [reader for reader in readers if reader.name in regressions]
            for place in sorted(undecided & set().union(*(reads[reader.name] for reader in turn))):
                decide(place, alive, readers, regressions)
            # A later consumer is refitted now, so that the model stays whole, and again in its own turn.
            for reader in readers:
                work.refit(reader, regressions.pop(reader.name), alive)
            work.cut(alive)
            waiting = [reader for reader in waiting if reader not in turn]
            bar.update(len(turn))
    if calibration.ranks.rank == 0:
        work.warn_of_gaps(consumers)
    return work.result()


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
        budget = {**asdict(self.options.budget()), "resource": resource}
        super().__init__(model, example_input, **budget, exclude=exclude, distributed=distributed, **options)

    def prepare(self) -> None:
        self.options.choose_groups(self.analysis)

    def is_met(self) -> bool:
        return self.options.is_met(self.analysis)

    def choose(self, step: int) -> Repair:
        if self.options.keep is not None:
            self.confirmed(lambda: self.options.counts(self.analysis))
        with self.calibrate(samples=self.options.samples) as calibration:
            return lasso(self.analysis, self.options, calibration, progress=self.run.progress)
