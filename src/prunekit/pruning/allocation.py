"""From a priority for every unit to the units that go."""

from typing import NamedTuple

import numpy as np

from prunekit.analysis import Analysis
from prunekit.graph.groups import Units
from prunekit.pruning.budget import Budget

# How far below the budget a cut may land, as a share of the dense cost, while a smaller cut is on offer.
_SLACK = 0.02


class _Block(NamedTuple):
    priority: float
    place: int
    units: Units


def _queues(analysis: Analysis, budget: Budget, priority: np.ndarray) -> dict[int, Units]:
    """The units that each group can still lose, lowest priority first. An infinite priority never goes."""
    lowest = budget.floors(analysis)
    spare = analysis.counts() - lowest
    useful = budget.savings(analysis, lowest) > 1e-12 * analysis.costs[budget.resource](analysis.counts())
    queues = {}
    for place in np.flatnonzero((spare > 0) & useful).tolist():
        group = analysis.groups[place]
        units = group.first + np.flatnonzero(analysis.alive[group.units])
        if np.isfinite(priority[units]).all():
            queues[place] = units[np.argsort(priority[units], kind="stable")][: spare[place]]
    return queues


def lowest_until(analysis: Analysis, budget: Budget, priority: np.ndarray, target: float) -> Units:
    """The units of lowest priority, in blocks that leave rounded widths, until the share `target` is left."""
    counts = analysis.counts()
    blocks = []
    for place, queue in _queues(analysis, budget, priority).items():
        step = analysis.groups[place].stride(budget.round_to)
        parts = np.split(queue, range(counts[place] % step or step, len(queue), step))
        means = np.maximum.accumulate([priority[part].mean() for part in parts])
        blocks += [_Block(mean, place, part) for mean, part in zip(means.tolist(), parts, strict=True)]
    blocks.sort(key=lambda block: block.priority)
    lowest = budget.keep - min(_SLACK, budget.keep / 10)
    choice = _Choice(analysis, budget.resource, target, lowest).fill(blocks, skip_large=False)
    if choice.share() < lowest:
        finer = _Choice(analysis, budget.resource, target, lowest).fill(blocks, skip_large=True)
        choice = max(choice, finer, key=_Choice.share)
    return np.concatenate([block.units for block in choice.taken] or [np.zeros(0, int)])


class _Choice:
    """Blocks that bring the share of the cost down to `target`, and if they can no further than `lowest`."""

    def __init__(self, analysis: Analysis, resource: str, target: float, lowest: float) -> None:
        self.analysis, self.resource, self.counts = analysis, resource, analysis.counts()
        self.target, self.lowest = target + 1e-12, lowest
        self.taken: list[_Block] = []

    def share(self, place: int = 0, change: int = 0) -> float:
        return self.analysis.share(self.resource, self.counts + change * (np.arange(len(self.counts)) == place))

    def fill(self, blocks: list[_Block], *, skip_large: bool) -> "_Choice":
        skipped: dict[int, _Block] = {}
        for block in blocks:
            if self.share() <= self.target:
                break
            if block.place in skipped or (skip_large and self.share(block.place, -len(block.units)) < self.lowest):
                skipped.setdefault(block.place, block)
            else:
                self._take(block)
        if skipped and self.share() > self.target:
            self._take(max(skipped.values(), key=lambda block: self.share(block.place, -len(block.units))))
        self._give_back()
        return self

    def _take(self, block: _Block) -> None:
        self.taken.append(block)
        self.counts[block.place] -= len(block.units)

    def _give_back(self) -> None:
        """The last block may have been large enough to make some before it needless, and some may save nothing."""
        closed = set()
        for index in reversed(range(len(self.taken))):
            _, place, units = self.taken[index]
            share = self.share()
            if place in closed or self.share(place, len(units)) > (self.target if share < self.lowest else share):
                closed.add(place)
            else:
                self.counts[place] += len(self.taken.pop(index).units)


def lowest_few(analysis: Analysis, budget: Budget, priority: np.ndarray, channels: int) -> Units:
    """The paper's way: this many channels, one unit at a time. A group goes on until its width is rounded."""
    counts, groups = analysis.counts(), analysis.groups
    queues = {place: queue.tolist() for place, queue in _queues(analysis, budget, priority).items()}
    gone: list[int] = []
    while open_places := [place for place, queue in queues.items() if queue]:
        begun = [p for p in open_places if counts[p] < groups[p].size and counts[p] % groups[p].stride(budget.round_to)]
        is_met = budget.is_met(analysis, counts)
        if (is_met and not begun) or (not is_met and channels <= 0):
            break
        place = min(begun or open_places, key=lambda place: priority[queues[place][0]])
        gone.append(queues[place].pop(0))
        counts[place] -= 1
        channels -= groups[place].unit_width
    return np.array(gone, int)


def evenly(analysis: Analysis, budget: Budget, scores: np.ndarray) -> Units:
    """Meet the budget by taking about the same share of every group: its units with the lowest scores."""
    priority = np.zeros(len(scores))
    for group in analysis.groups:
        priority[group.units] = (scores[group.units].argsort(kind="stable").argsort() + 1) / group.size
    return lowest_until(analysis, budget, priority, budget.keep)
