"""For each group, the order in which its units should go, and what the model's outputs lose at each width."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from prunekit.graph.groups import Units
from prunekit.pruning.auto.outputs import OutputError
from prunekit.pruning.calibration.elimination import Elimination, removal_order
from prunekit.pruning.calibration.readers import Reader
from prunekit.pruning.calibration.reconstruction import Reconstruction
from prunekit.pruning.calibration.ridge_fit import RidgeFit
from prunekit.pruning.calibration.statistics import Regression
from prunekit.pruning.importance.magnitude import magnitudes

PROBES = (0.3, 0.7)  # the shares of a group's units that are really cut, to measure the outputs
_WORST = 1e6  # the loss of a cut whose outputs are not finite


@dataclass(frozen=True)
class Curve:
    """What a group is worth.

    Attributes:
        units: In the order in which they go.
        losses: The model's, once 0, 1, ... of them have gone.
        has_rows: Whether the samples gave any of its readers enough rows. If not, the size of the weights is the order.
    """

    units: Units
    losses: np.ndarray
    has_rows: bool


class Sensitivity:
    """Measures curves on `work`, which must still be the dense model, and stays so.

    Args:
        error: On the samples that probes run on. Without it, a curve is the share of its readers' outputs that is lost.
        output_weights: By layer, how much each of its output channels counts.
    """

    def __init__(self, work: Reconstruction, error: OutputError | None, output_weights: dict[str, Tensor]) -> None:
        self.work, self.error, self.output_weights = work, error, output_weights
        self._replay = error.replay(work.model) if error else None

    def curve(self, group_index: int, spare: int, regressions: Mapping[Reader, Regression]) -> Curve:
        """For a group that can lose `spare` units, from its readers' regressions. Take the groups in forward order."""
        analysis, ranks = self.work.analysis, self.work.calibration.ranks
        group = analysis.groups[group_index]
        units = group.first + np.flatnonzero(analysis.alive[group.units])
        order, lost = ranks.agree(self._order(units, spare, regressions))
        # Noise over signal, which keeps growing where the share that is lost levels off.
        lost = lost / np.maximum(1 - lost, 0.01) + 1e-9 * np.arange(spare + 1)
        probes = sorted({int(np.clip(round(share * len(units)), 1, spare)) for share in PROBES})
        measured = np.array([self._probe(group_index, units[order[:gone]], regressions) for gone in probes])
        return Curve(units[order], _through(lost, probes, measured), bool(regressions))

    @functools.cached_property
    def _magnitudes(self) -> np.ndarray:
        return magnitudes(self.work.calibration.dense, self.work.analysis)

    def _counts(self, reader: Reader, regression: Regression) -> Tensor:
        """The factors that put the squared errors of the reader's outputs into the units of the model's."""
        found = [self.output_weights[name] for name in reader.layers if name in self.output_weights]
        if len(found) == len(reader.layers):
            counts = torch.cat(found)
            counts = counts + 0.01 * counts.mean()  # a channel may have been silent in those few samples only
        else:
            means = [weights.mean() for weights in self.output_weights.values()]
            counts = torch.stack(means).min() if means else torch.ones(())
        return counts.to(regression.moments.device) / regression.moments.rows

    def _order(
        self, units: Units, spare: int, regressions: Mapping[Reader, Regression]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The positions in `units` of those that go first, and the share of the readers' outputs that is then lost."""
        counts = {reader: self._counts(reader, regression) for reader, regression in regressions.items()}
        energy = float(sum((regressions[reader].old_variances * own).sum() for reader, own in counts.items()))
        if not energy > 0:
            sizes = np.square(self._magnitudes[units]) + 1e-30
            order = np.argsort(sizes, kind="stable")[:spare]
            return order, np.cumsum([0, *sizes[order]]) / sizes.sum()
        fits, fixed = [], next(iter(regressions.values())).weight.new_zeros(len(units))
        for reader, regression in regressions.items():
            weight = (regression.by_column() * (counts[reader] / energy).sqrt()).flatten(1)
            if reader.weights:
                fits.append(Elimination.of(regression, *regression.inverse(), weight, units))
            else:
                table = regression.indices(regression.columns_of(units))
                products = weight[table] @ weight[table].mT
                fixed += (regression.moments.xx[table[:, :, None], table[:, None, :]] * products).sum((1, 2))
        order, errors = removal_order(fits, fixed, spare)
        return order, errors / max(1, errors[-1])

    def _probe(self, group_index: int, units: Units, regressions: Mapping[Reader, Regression]) -> float:
        """The loss once these units have gone and their readers are refitted."""
        if self.error is None or self._replay is None:
            return 0.0
        work, alive = self.work, self.work.analysis.alive.copy()
        alive[units] = False
        if work.zeros_stand_for_cut([group_index], regressions):
            keys = [key for reader in regressions for key in reader.keys]
            with work.trial(keys):
                _refit(work, regressions, alive)
                return self.error.loss(self._replay, changing=keys)
        trial = Reconstruction(work.gatherer, work.analysis, work.survey)
        _refit(trial, regressions, alive)
        trial.cut(alive)
        return self.error.loss(self.error.replay(trial.model))


def _refit(work: Reconstruction, regressions: Mapping[Reader, Regression], alive: np.ndarray) -> None:
    for reader, regression in regressions.items():
        if reader.weights:
            solution = RidgeFit(regression, alive).result(match_variances=bool(reader.activations))
            work.assign(reader, regression, *solution)


def _through(lost: np.ndarray, probes: list[int], measured: np.ndarray) -> np.ndarray:
    """The curve `lost`, bent to go through the losses that were `measured` at the `probes`."""
    if not measured.any():  # the outputs that can be compared do not depend on the group, as with a head on RoIs
        return lost
    measured = np.maximum.accumulate(np.nan_to_num(measured, nan=_WORST, posinf=_WORST))
    losses = np.interp(lost, lost[[0, *probes]], [0, *measured])
    losses[probes[-1] :] = measured[-1] * lost[probes[-1] :] / lost[probes[-1]]
    return losses
