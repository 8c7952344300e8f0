"""For each group, the order in which its units should go, and what the model's outputs lose at each width."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from prunekit.graph.groups import Units
from prunekit.pruning.auto.outputs import OutputError
from prunekit.pruning.calibration.layer_inputs import Consumer
from prunekit.pruning.importance.magnitude import magnitudes
from prunekit.pruning.reconstruction import Reconstruction
from prunekit.pruning.reconstruction.elimination import Elimination, removal_order
from prunekit.pruning.reconstruction.folding import FoldedRegression
from prunekit.pruning.reconstruction.ridge_fit import RidgeFit
from prunekit.pruning.reconstruction.statistics import Regression
from prunekit.utils.progress import Progress

PROBES = (0.3, 0.7)  # the shares of a group's units that are really cut, to measure the outputs
_WORST = 1e6  # the loss of a cut whose outputs are not finite


@dataclass(frozen=True)
class Curve:
    """A group's `units` in the order in which they go, and the `losses` once 0, 1, ... of them have gone."""

    units: Units
    losses: np.ndarray


@dataclass
class _Reader:
    """A layer that reads a group, with `weight` scaled so that squared errors are in the units of the model's."""

    consumer: Consumer
    regression: Regression
    weight: Tensor
    energy: float  # the error if nothing were left
    inverse: tuple[Tensor, float] | None = None


class Sensitivity:
    """Measures curves on `work`, which must still be the dense model, and stays so.

    Args:
        output_weights: By layer, how much each of its output channels counts.
    """

    def __init__(self, work: Reconstruction, error: OutputError, output_weights: dict[str, Tensor]) -> None:
        self.work, self.error, self.output_weights = work, error, output_weights
        self._magnitudes: np.ndarray | None = None

    def curves(
        self, spare: dict[int, int], remember: Sequence[Consumer], progress: Progress
    ) -> Iterator[tuple[int, Curve]]:
        """For the groups at the places in `spare`, each of which can lose that many units."""
        work = self.work
        reads = {reader.name: set(work.analysis.graph.groups_in(work.units(reader))) for reader in work.readers}

        def readers_of(places: Sequence[int]) -> list[Consumer]:
            return [reader for reader in work.readers if reads[reader.name].intersection(places)]

        rounds = list(_in_passes(list(spare), readers_of, work.fits_one_pass))
        progress.stage("Measuring groups", 0.55, units=2)  # the passes take about as long as the groups
        work.sampler.after_batch = lambda: progress.advance(1 / len(rounds) / len(work.calibration))
        for places in rounds:
            consumers = readers_of(places)
            regressions = work.measure(consumers, against_dense=False, remember=remember)
            remember = ()
            readers = {c.name: self._reader(c, regressions.pop(c.name)) for c in consumers if c.name in regressions}
            while places:
                place = places.pop(0)
                own = [readers[consumer.name] for consumer in readers_of([place]) if consumer.name in readers]
                yield place, self._curve(place, spare[place], own)
                progress.advance(1 / len(spare))
                readers = {name: reader for name, reader in readers.items() if reads[name].intersection(places)}

    def _reader(self, consumer: Consumer, regression: Regression) -> _Reader:
        moments, weight = regression.moments, regression.weight
        spread = (moments.yy - moments.y.square() / moments.rows * regression.has_bias).clamp(min=0)
        found = [self.output_weights[name] for name in consumer.layers if name in self.output_weights]
        if len(found) == len(consumer.layers):
            counts = torch.cat(found).to(weight)
            counts = counts + 0.01 * counts.mean()  # a channel may have been silent in those few samples only
            counts = counts.mean().expand_as(spread) if isinstance(regression, FoldedRegression) else counts
        else:
            counts = weight.new_tensor(min((float(w.mean()) for w in self.output_weights.values()), default=1.0))
        counts = counts / moments.rows
        return _Reader(consumer, regression, weight * counts.sqrt(), float((spread * counts).sum()))

    def _curve(self, place: int, spare: int, readers: list[_Reader]) -> Curve:
        analysis, ranks = self.work.analysis, self.work.calibration.ranks
        group = analysis.groups[place]
        units = group.first + np.flatnonzero(analysis.alive[group.units])
        order, lost = ranks.agree(self._order(units, spare, readers))
        # Noise over signal, which keeps growing where the share that is lost levels off.
        lost = lost / np.maximum(1 - lost, 0.01) + 1e-9 * np.arange(spare + 1)
        probes = sorted({int(np.clip(round(share * len(units)), 1, spare)) for share in PROBES})
        measured = np.array([self._probe(units[order[:gone]], readers) for gone in probes])
        return Curve(units[order], _through(lost, probes, measured))

    def _order(self, units: Units, spare: int, readers: list[_Reader]) -> tuple[np.ndarray, np.ndarray]:
        """The places in `units` of those that go first, and the share of the readers' outputs that is then lost."""
        energy = sum(reader.energy for reader in readers)
        if not energy > 0:
            if self._magnitudes is None:
                self._magnitudes = magnitudes(self.work.calibration.dense, self.work.analysis)
            sizes = np.square(self._magnitudes[units]) + 1e-30
            order = np.argsort(sizes, kind="stable")[:spare]
            return order, np.cumsum([0, *sizes[order]]) / sizes.sum()
        fits, fixed = [], readers[0].weight.new_zeros(len(units))
        for reader in readers:
            regression = reader.regression
            if reader.consumer.weights:
                reader.inverse = reader.inverse or regression.inverse()
                fits.append(Elimination(regression, *reader.inverse, reader.weight, units))
            else:
                table = regression.indices(regression.columns_of(units))
                weight = reader.weight[table]
                fixed += (regression.moments.xx[table[:, :, None], table[:, None, :]] * (weight @ weight.mT)).sum(
                    (1, 2)
                )
        order, errors = removal_order(fits, fixed, spare)
        return order, errors / max(energy, errors[-1])

    def _probe(self, units: Units, readers: list[_Reader]) -> float:
        trial = self.work.branch()
        alive = trial.analysis.alive.copy()
        alive[units] = False
        for reader in readers:
            if isinstance(reader.regression, FoldedRegression):
                trial.refit(reader.consumer, reader.regression, alive)
            elif reader.consumer.weights:
                fit = RidgeFit(reader.regression, alive)
                if reader.consumer.activations:
                    fit.match_variances()
                trial.assign(reader.consumer, *fit.result())
        trial.cut(alive)
        return self.error.loss(trial.model)


def _through(lost: np.ndarray, probes: list[int], measured: np.ndarray) -> np.ndarray:
    """The curve `lost`, bent to go through the losses that were `measured` at the `probes`."""
    if not measured.any():  # the outputs that can be compared do not depend on the group, as with a head on RoIs
        return lost
    measured = np.maximum.accumulate(np.nan_to_num(measured, nan=_WORST, posinf=_WORST))
    losses = np.interp(lost, lost[[0, *probes]], [0, *measured])
    losses[probes[-1] :] = measured[-1] * lost[probes[-1] :] / lost[probes[-1]]
    return losses


def _in_passes(
    places: list[int],
    readers_of: Callable[[Sequence[int]], list[Consumer]],
    fit: Callable[[list[Consumer]], bool],
) -> Iterator[list[int]]:
    """As many groups at a time as there is memory for their readers' statistics."""
    while places:
        together = [places[0]]
        for place in places[1:]:
            readers = readers_of([*together, place])
            if fit(readers) or len(readers) == len(readers_of(together)):
                together.append(place)
        places = [place for place in places if place not in together]
        yield together
