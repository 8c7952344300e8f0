"""Choosing every group's width: the least summed loss within a budget, for any cost of the widths."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from prunekit.analysis import Analysis
from prunekit.pruning.auto.sensitivity import Curve
from prunekit.pruning.budget import Budget

_ROUNDS = 3  # of exchanges between groups
_REACH = np.unique(np.round(1.4 ** np.arange(30)).astype(int))  # how many blocks a move may take: 1, 2, 3, 4, 5, 8...


class Options(NamedTuple):
    """The unit counts that a group may have, falling from today's, and the loss at each, which does not fall."""

    counts: np.ndarray
    losses: np.ndarray


def choose_widths(curves: Mapping[int, Curve], analysis: Analysis, budget: Budget, share: float) -> np.ndarray:
    """How many units each group is to keep, for this `share` of the budget's resource."""
    counts, options = analysis.counts(), {}
    for place, curve in sorted(curves.items()):
        step, now = analysis.groups[place].stride(budget.round_to), counts[place]
        lower = np.arange((now - 1) // step * step, now - len(curve.units) - 1, -step)
        options[place] = Options(np.array([now, *lower]), curve.losses[[0, *(now - lower)]])
    cost = analysis.costs[budget.resource]
    dense = cost(analysis.full_counts())
    return allocate(options, counts, lambda counts: cost(counts) / dense, share)


def allocate(
    options: Mapping[int, Options], counts: np.ndarray, cost: Callable[[np.ndarray], float], limit: float
) -> np.ndarray:
    """`counts`, with the groups in `options` narrowed until `cost` is within `limit`, or as far as they go.

    Blocks go in the order of the loss that they add for the cost that they save. A move may take several blocks, since
    on a staircase one alone saves nothing. Then groups trade blocks while the summed loss falls.
    """
    search = _Search(options, counts, cost, limit + 1e-12)
    best = search.given_back(search.narrowed(dict.fromkeys(options, 0)))
    for _ in range(_ROUNDS):
        before = best
        for place in options:
            for blocks in (-1, -2, -4, 1, 2):
                best = search.exchanged(best, place, blocks)
        if best is before:
            break
    return search.counts(best)


_Choice = dict[int, int]  # how many blocks each group has lost


class _Search:
    def __init__(
        self, options: Mapping[int, Options], counts: np.ndarray, cost: Callable[[np.ndarray], float], limit: float
    ) -> None:
        self.options, self.start, self.cost, self.limit = options, counts, cost, limit

    def counts(self, choice: _Choice) -> np.ndarray:
        counts = self.start.copy()
        counts[list(choice)] = [self.options[place].counts[blocks] for place, blocks in choice.items()]
        return counts

    def loss(self, choice: _Choice) -> float:
        return sum(self.options[place].losses[blocks] for place, blocks in choice.items())

    def fits(self, choice: _Choice) -> bool:
        return self.cost(self.counts(choice)) <= self.limit

    def _cost_with(self, counts: np.ndarray, place: int, blocks: int) -> float:
        counts = counts.copy()
        counts[place] = self.options[place].counts[blocks]
        return self.cost(counts)

    def _best_move(self, counts: np.ndarray, now: float, place: int, gone: int, most_loss: float) -> tuple[float, int]:
        """The lowest loss for the cost saved that this group offers, and the blocks that it has then lost."""
        losses, best = self.options[place].losses, (np.inf, gone)
        last = len(losses) - 1
        for blocks in [*(gone + _REACH[gone + _REACH < last]).tolist(), last] if gone < last else []:
            added = losses[blocks] - losses[gone]
            if added >= most_loss or added / (now - self.limit) >= best[0]:
                break
            if (saved := now - self._cost_with(counts, place, blocks)) > 1e-12:
                best = min(best, (added / min(saved, now - self.limit), blocks))  # saving more earns nothing
        return best

    def narrowed(self, choice: _Choice, held: int | None = None, most_loss: float = np.inf) -> _Choice:
        """With more blocks gone, until it fits, or nothing is left to take for less than `most_loss`."""
        choice, counts = dict(choice), self.counts(choice)
        now, moves = self.cost(counts), {place: (0.0, -1) for place in choice if place != held}
        is_current, has_checked_all = set[int](), False
        while now > self.limit and moves:
            # Savings seldom grow as others shrink, so only the group that looks best is priced again.
            place = min(moves, key=lambda place: moves[place][0])
            if place not in is_current:
                moves[place] = self._best_move(counts, now, place, choice[place], most_loss)
                is_current.add(place)
                continue
            rate, blocks = moves[place]
            if rate == np.inf and not has_checked_all:
                moves, has_checked_all = {p: move if p in is_current else (0.0, -1) for p, move in moves.items()}, True
                continue
            if rate == np.inf:  # only several groups together save anything
                open_places = [p for p in moves if choice[p] + 1 < len(self.options[p].counts)]
                if not open_places or most_loss < np.inf:
                    break
                place = min(open_places, key=lambda p: self.options[p].losses[choice[p] + 1])
                blocks = choice[place] + 1
            most_loss -= self.options[place].losses[blocks] - self.options[place].losses[choice[place]]
            choice[place], counts[place] = blocks, self.options[place].counts[blocks]
            now, is_current, has_checked_all = self.cost(counts), set(), False
        return choice

    def given_back(self, choice: _Choice) -> _Choice:
        """With every block back that the budget has room for, the most valuable first."""
        choice, counts = dict(choice), self.counts(choice)
        open_places = {place for place, blocks in choice.items() if blocks}
        while open_places:
            place = max(open_places, key=lambda p: (np.diff(self.options[p].losses)[choice[p] - 1], -p))
            if self._cost_with(counts, place, choice[place] - 1) > self.limit:
                open_places.remove(place)
                continue
            choice[place] -= 1
            counts[place] = self.options[place].counts[choice[place]]
            if not choice[place]:
                open_places.remove(place)
        return choice

    def exchanged(self, choice: _Choice, place: int, blocks: int) -> _Choice:
        """With this group `blocks` narrower and the others making up for it, if that is better."""
        if not 0 <= choice[place] + blocks < len(self.options[place].counts):
            return choice
        other = {**choice, place: choice[place] + blocks}
        if blocks < 0:
            other = self.narrowed(other, held=place, most_loss=self.loss(choice) - self.loss(other))
        if not self.fits(other):
            return choice
        other = self.given_back(other)
        return other if self.loss(other) < self.loss(choice) * (1 - 1e-9) else choice
