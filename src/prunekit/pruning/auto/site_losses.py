"""What the model's outputs lose by each cut at a site: a removed branch, merged tokens or a lower resolution.

Every site gets a quick probe. Most are never chosen, so only those that an allocation chooses are measured again,
with the repairs that the real cut would make.
"""

import numpy as np
import torch

from prunekit.analysis.sites import DEPTH, TOKENS, Site
from prunekit.pruning.allocation import Options
from prunekit.pruning.auto.outputs import OutputError, comparable_outputs
from prunekit.pruning.calibration import Calibration
from prunekit.pruning.calibration.readers import Reader
from prunekit.pruning.calibration.reconstruction import Reconstruction
from prunekit.pruning.calibration.replay import Replay
from prunekit.surgery.edits import removed_paths
from prunekit.utils.isolation import isolated

_UNKNOWN = 1e3  # the loss of a cut that cannot be measured: it is made only where nothing else meets the budget
_HOPE = 0.6  # the share of a probe's loss that is expected to be left after the repairs, until that is measured
_TOKEN_POWER = 2.0  # how the loss grows with the share of the tokens that is merged: the most alike go first
_TOKEN_CHECKS = 3
_HEALING_SAMPLES = 64
# Many small cuts together lose about this many times their sum. Merges and a resolution are measured whole.
_COMPOUNDING = 2.0


class SiteLosses:
    """For the sites of `dense`, the uncut copy, that may go up to the levels `highest`.

    Args:
        error: On samples that no refit sees, if there are any.
    """

    def __init__(self, dense: Reconstruction, error: OutputError | None, highest: np.ndarray) -> None:
        self.dense, self.error, self.today = dense, error, dense.analysis.levels
        sites = dense.analysis.sites.sites if dense.analysis.sites else []
        self.sites = {index: sites[index] for index in np.flatnonzero(highest > self.today).tolist()}
        self._names = np.array(list(dense.analysis.traced_graph.layers))
        outputs = [name for out in comparable_outputs(dense.analysis.graph, dense.survey) for name in out.layers]
        self._judged = {*outputs, *dense.survey.structure.upstream(outputs)} if error and error.can_tell else set()
        self._replay: Replay | None = None
        self._losses = {index: self._first_guess(index, site) for index, site in self.sites.items()}
        self._healed: set[tuple[int, int]] = set()
        self._checked_merges: list[dict[int, int]] = []

    def options(self, is_hopeful: bool) -> dict[int, Options]:
        """By each site's index. With `is_hopeful`, a cut whose repairs have not been tried is expected to heal well."""
        found = {}
        for index, site in self.sites.items():
            levels = np.arange(self.today[index], len(site.edits))
            losses = self._losses[index][levels] / (1 if site.kind == DEPTH else _COMPOUNDING)
            if is_hopeful and site.kind == DEPTH:
                losses *= [1 if (index, level) in self._healed else _HOPE for level in levels]
            found[index] = Options(levels, np.minimum.accumulate(losses[::-1])[::-1])
        return found

    def _first_guess(self, index: int, site: Site) -> np.ndarray:
        today, last = self.today[index], len(site.edits) - 1
        steps = np.maximum(np.arange(last + 1) - today, 0)
        if not self._is_judged(site):
            return _UNKNOWN * steps
        if site.kind == TOKENS:
            probed = max(today + 1, last // 2)
            curve = np.array([0, *(parts for edits in site.edits for _, parts in edits.values())]) ** _TOKEN_POWER
            curve = np.maximum(curve - curve[today], 0)
            return curve / curve[probed] * self._loss(self._cut({index: probed}))
        if site.kind == DEPTH:
            return np.array([0, self._loss_when_zeroed(site) or self._loss(self._cut({index: 1}))])
        return np.array([step and self._loss(self._cut({index: level})) for level, step in enumerate(steps)])

    def _loss_when_zeroed(self, site: Site) -> float:
        """As the branch's removal, but from stored activations. 0 where zeros give NaN, as under weight norm."""
        assert self.error is not None
        work, inside = self.dense, removed_paths(site.edits[1])
        keys = [key for key, _ in work.model.named_parameters() if key.startswith(inside)]
        self._replay = self._replay or self.error.replay(work.model)
        with work.trial(keys), torch.no_grad():
            for tensor in work.own_tensors(keys).values():
                tensor.zero_()
            return float(np.nan_to_num(self.error.loss(self._replay, changing=keys), posinf=0))

    def _is_judged(self, site: Site) -> bool:
        """A branch of a head on RoIs, say, has no part in the outputs that can be compared."""
        layers = self._names[site.layers].tolist()
        return self._judged.issuperset(layers) if site.kind == DEPTH else not self._judged.isdisjoint(layers)

    @isolated()
    def refine(self, levels: np.ndarray) -> bool:
        """Measure the cuts that have been chosen more closely. False if there was nothing more to learn."""
        new = (index for index, site in self.sites.items() if levels[index] > self.today[index])
        chosen = {index: int(levels[index]) for index in new if self._is_judged(self.sites[index])}
        merges = {index: level for index, level in chosen.items() if self.sites[index].kind == TOKENS}
        unhealed = [cut for cut in chosen.items() if self.sites[cut[0]].kind == DEPTH and cut not in self._healed]
        for index, level in unhealed:
            # On so few samples a refit can do harm, which on all of them it does not.
            self._losses[index][level] = min(self._losses[index][level], self._loss(self._healed_cut(index, level)))
            self._healed.add((index, level))
        if not merges or merges in self._checked_merges or len(self._checked_merges) == _TOKEN_CHECKS:
            return bool(unhealed)
        # Each merge leaves less that is alike for the next, so together they lose more than their sum.
        self._checked_merges.append(merges)
        factor = self._loss(self._cut(merges)) / sum(self._losses[index][level] for index, level in merges.items())
        for index, site in self.sites.items():
            self._losses[index] *= factor if site.kind == TOKENS else 1
        return True

    def _cut(self, changes: dict[int, int], samples: Calibration | None = None) -> Reconstruction:
        dense, levels = self.dense, self.today.copy()
        levels[list(changes)] = list(changes.values())
        work = Reconstruction(dense.gatherer, dense.analysis, dense.survey, samples)
        work.cut(dense.analysis.alive, levels)
        return work

    def _healed_cut(self, index: int, level: int) -> Reconstruction:
        site, samples = self.sites[index], self.dense.calibration.first(_HEALING_SAMPLES)
        work = self._cut({index: level}, samples)
        readers = [reader for reader in work.readers if _can_follow_dense(reader)]
        behind = [reader for reader in readers if not reader.upstream.isdisjoint(self._names[site.layers])]
        # Up to the end of the next branch, which can put back into the stream what this one gave.
        end = next((position for position, reader in enumerate(behind[:4]) if reader.shortcuts), 0)
        work.refit_to_dense(behind[: end + 1])
        return work

    def _loss(self, work: Reconstruction) -> float:
        assert self.error is not None
        loss = self.error.loss(self.error.replay(work.model))
        return loss + 1e-12 if loss < _UNKNOWN else _UNKNOWN  # as is NaN


def cut_positions(work: Reconstruction, levels: np.ndarray) -> None:
    """Merge tokens and lower the resolution in a copy whose other cuts have been made and repaired.

    Its rows are then no longer the dense model's, so what is refitted is the layers behind the pooling. Moving
    BatchNorm's statistics to the lower resolution gains nothing.
    """
    if not np.array_equal(levels, work.analysis.levels):
        work.cut(work.analysis.alive, levels)
        work.refit_to_dense([reader for reader in work.readers if _can_follow_dense(reader) and reader.positions == 1])


def _can_follow_dense(reader: Reader) -> bool:
    return bool(reader.weights) and reader.follows_dense and not reader.is_computed
