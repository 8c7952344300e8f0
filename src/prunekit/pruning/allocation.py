"""Meeting a budget: by the least summed loss, where that has been measured, or by a priority for every unit."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from prunekit.analysis import Analysis
from prunekit.graph.groups import Units
from prunekit.pruning.budget import Budget

# How far below the budget a cut may land, as a share of the dense cost, while a smaller cut is on offer.
_SLACK = 0.02
_ROUNDS = 3  # of exchanges between groups
_REACH = np.unique(np.round(1.4 ** np.arange(30)).astype(int))  # how many blocks a move may take: 1, 2, 3, 4, 5, 8...


class Options(NamedTuple):
    """The unit counts that a group may have, falling from today's, and the loss at each, which does not fall."""

    counts: np.ndarray
    losses: np.ndarray


def allocate(
    options: Mapping[int, Options],
    counts: np.ndarray,
    cost: Callable[[np.ndarray], float],
    limit: float,
    *,
    is_rough: bool = False,
) -> np.ndarray:
    """`counts`, with the groups in `options` narrowed until `cost` is within `limit`, or as far as they go.

    Blocks go in the order of the loss that they add for the cost that they save. A move may take several blocks, since
    on a staircase one alone saves nothing. Then groups trade blocks while the summed loss falls, unless `is_rough`.
    """
    search = _Search(options, counts, cost, limit + 1e-12)
    best = search.given_back(search.narrowed(dict.fromkeys(options, 0)))
    for _ in range(0 if is_rough else _ROUNDS):
        before = best
        for key in options:
            for blocks in (-1, -2, -4, 1, 2):
                best = search.exchanged(best, key, blocks)
        if best is before:
            break
    return search.counts(best)


_Blocks = dict[int, int]  # how many blocks each group has lost


class _Search:
    def __init__(
        self, options: Mapping[int, Options], counts: np.ndarray, cost: Callable[[np.ndarray], float], limit: float
    ) -> None:
        self.options, self.start, self.cost, self.limit = options, counts, cost, limit

    def counts(self, choice: _Blocks) -> np.ndarray:
        counts = self.start.copy()
        counts[list(choice)] = [self.options[key].counts[blocks] for key, blocks in choice.items()]
        return counts

    def loss(self, choice: _Blocks) -> float:
        return sum(self.options[key].losses[blocks] for key, blocks in choice.items())

    def fits(self, choice: _Blocks) -> bool:
        return self.cost(self.counts(choice)) <= self.limit

    def _cost_with(self, counts: np.ndarray, key: int, blocks: int) -> float:
        counts = counts.copy()
        counts[key] = self.options[key].counts[blocks]
        return self.cost(counts)

    def _best_move(self, counts: np.ndarray, now: float, key: int, gone: int, most_loss: float) -> tuple[float, int]:
        """The lowest loss for the cost saved that this group offers, and the blocks that it has then lost."""
        losses, best = self.options[key].losses, (np.inf, gone)
        last = len(losses) - 1
        if gone == last:
            return best
        for blocks in [*(gone + _REACH[gone + _REACH < last]).tolist(), last]:
            added = losses[blocks] - losses[gone]
            if added >= most_loss or added / (now - self.limit) >= best[0]:
                break
            if (saved := now - self._cost_with(counts, key, blocks)) > 1e-12:
                best = min(best, (added / min(saved, now - self.limit), blocks))  # saving more earns nothing
        return best

    def narrowed(self, choice: _Blocks, held: int | None = None, most_loss: float = np.inf) -> _Blocks:
        """With more blocks gone, until it fits, or nothing is left to take for less than `most_loss`."""
        choice, counts = dict(choice), self.counts(choice)
        now, moves = self.cost(counts), {key: (0.0, -1) for key in choice if key != held}
        is_current, has_checked_all = set[int](), False
        while now > self.limit and moves:
            # Savings seldom grow as others shrink, so only the group that looks best is priced again.
            key = min(moves, key=lambda key: moves[key][0])
            if key not in is_current:
                moves[key] = self._best_move(counts, now, key, choice[key], most_loss)
                is_current.add(key)
                continue
            rate, blocks = moves[key]
            if rate == np.inf and not has_checked_all:
                moves, has_checked_all = {p: move if p in is_current else (0.0, -1) for p, move in moves.items()}, True
                continue
            if rate == np.inf:  # only several groups together save anything
                open_groups = [p for p in moves if choice[p] + 1 < len(self.options[p].counts)]
                if not open_groups or most_loss < np.inf:
                    break
                key = min(open_groups, key=lambda p: self.options[p].losses[choice[p] + 1])
                blocks = choice[key] + 1
            most_loss -= self.options[key].losses[blocks] - self.options[key].losses[choice[key]]
            choice[key], counts[key] = blocks, self.options[key].counts[blocks]
            now, is_current, has_checked_all = self.cost(counts), set(), False
        return choice

    def given_back(self, choice: _Blocks) -> _Blocks:
        """With every block back that the budget has room for, the most valuable first."""
        choice, counts = dict(choice), self.counts(choice)
        open_groups = {key for key, blocks in choice.items() if blocks}
        while open_groups:
            key = max(open_groups, key=lambda p: (np.diff(self.options[p].losses)[choice[p] - 1], -p))
            if self._cost_with(counts, key, choice[key] - 1) > self.limit:
                open_groups.remove(key)
                continue
            choice[key] -= 1
            counts[key] = self.options[key].counts[choice[key]]
            if not choice[key]:
                open_groups.remove(key)
        return choice

    def exchanged(self, choice: _Blocks, key: int, blocks: int) -> _Blocks:
        """With this group `blocks` narrower and the others making up for it, if that is better."""
        if not 0 <= choice[key] + blocks < len(self.options[key].counts):
            return choice
        other = {**choice, key: choice[key] + blocks}
        if blocks < 0:
            other = self.narrowed(other, held=key, most_loss=self.loss(choice) - self.loss(other))
        if not self.fits(other):
            return choice
        other = self.given_back(other)
        return other if self.loss(other) < self.loss(choice) * (1 - 1e-9) else choice


class _Block(NamedTuple):
    priority: float
    group_index: int
    units: Units


def _queues(analysis: Analysis, budget: Budget, priority: np.ndarray) -> dict[int, Units]:
    """The units that each group can still lose, lowest priority first. An infinite priority never goes."""
    lowest = budget.floors(analysis)
    spare = analysis.counts() - lowest
    useful = budget.savings(analysis, lowest) > 1e-12 * analysis.costs[budget.resource](analysis.counts())
    queues = {}
    for group_index in np.flatnonzero((spare > 0) & useful).tolist():
        group = analysis.groups[group_index]
        units = group.first + np.flatnonzero(analysis.alive[group.units])
        if np.isfinite(priority[units]).all():
            queues[group_index] = units[np.argsort(priority[units], kind="stable")][: spare[group_index]]
    return queues


def lowest_until(analysis: Analysis, budget: Budget, priority: np.ndarray, target: float) -> Units:
    """The units of lowest priority, in blocks that leave rounded widths, until the share `target` is left."""
    counts = analysis.counts()
    blocks = []
    for group_index, queue in _queues(analysis, budget, priority).items():
        step = analysis.groups[group_index].stride(budget.round_to)
        parts = np.split(queue, range(counts[group_index] % step or step, len(queue), step))
        means = np.maximum.accumulate([priority[part].mean() for part in parts])
        blocks += [_Block(mean, group_index, part) for mean, part in zip(means.tolist(), parts, strict=True)]
    blocks.sort(key=lambda block: block.priority)
    lowest = budget.keep - min(_SLACK, budget.keep / 10)
    choice = _Filling(analysis, budget.resource, target, lowest).fill(blocks, skip_large=False)
    if choice.share() < lowest:
        finer = _Filling(analysis, budget.resource, target, lowest).fill(blocks, skip_large=True)
        choice = max(choice, finer, key=_Filling.share)
    return np.concatenate([block.units for block in choice.taken] or [np.zeros(0, int)])


class _Filling:
    """Blocks that bring the share of the cost down to `target`, and if they can no further than `lowest`."""

    def __init__(self, analysis: Analysis, resource: str, target: float, lowest: float) -> None:
        self.analysis, self.resource, self.counts = analysis, resource, analysis.counts()
        self.target, self.lowest = target + 1e-12, lowest
        self.taken: list[_Block] = []

    def share(self, group_index: int = 0, change: int = 0) -> float:
        return self.analysis.share(self.resource, self.counts + change * (np.arange(len(self.counts)) == group_index))

    def fill(self, blocks: list[_Block], *, skip_large: bool) -> "_Filling":
        skipped: dict[int, _Block] = {}
        for block in blocks:
            if self.share() <= self.target:
                break
            if block.group_index in skipped or (
                skip_large and self.share(block.group_index, -len(block.units)) < self.lowest
            ):
                skipped.setdefault(block.group_index, block)
            else:
                self._take(block)
        if skipped and self.share() > self.target:
            self._take(max(skipped.values(), key=lambda block: self.share(block.group_index, -len(block.units))))
        self._give_back()
        return self

    def _take(self, block: _Block) -> None:
        self.taken.append(block)
        self.counts[block.group_index] -= len(block.units)

    def _give_back(self) -> None:
        """The last block may have been large enough to make some before it needless, and some may save nothing."""
        closed = set()
        for position in reversed(range(len(self.taken))):
            _, group_index, units = self.taken[position]
            share = self.share()
            if group_index in closed or self.share(group_index, len(units)) > (
                self.target if share < self.lowest else share
            ):
                closed.add(group_index)
            else:
                self.counts[group_index] += len(self.taken.pop(position).units)


def lowest_few(analysis: Analysis, budget: Budget, priority: np.ndarray, channels: int) -> Units:
    """The paper's way: this many channels, one unit at a time. A group goes on until its width is rounded."""
    counts, groups = analysis.counts(), analysis.groups
    queues = {group_index: queue.tolist() for group_index, queue in _queues(analysis, budget, priority).items()}
    gone: list[int] = []
    while open_groups := [group_index for group_index, queue in queues.items() if queue]:
        begun = [p for p in open_groups if counts[p] < groups[p].size and counts[p] % groups[p].stride(budget.round_to)]
        is_met = budget.is_met(analysis, counts)
        if (is_met and not begun) or (not is_met and channels <= 0):
            break
        group_index = min(begun or open_groups, key=lambda group_index: priority[queues[group_index][0]])
        gone.append(queues[group_index].pop(0))
        counts[group_index] -= 1
        channels -= groups[group_index].unit_width
    return np.array(gone, int)


def evenly(analysis: Analysis, budget: Budget, scores: np.ndarray) -> Units:
    """Meet the budget by taking about the same share of every group: its units with the lowest scores."""
    priority = np.zeros(len(scores))
    for group in analysis.groups:
        priority[group.units] = (scores[group.units].argsort(kind="stable").argsort() + 1) / group.size
    return lowest_until(analysis, budget, priority, budget.keep)
