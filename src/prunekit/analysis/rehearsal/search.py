"""Which cuts to try, and which group is at fault when one fails."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np
from torch import nn

from prunekit.analysis.rehearsal.attributes import AttributeSearch
from prunekit.analysis.rehearsal.trial import Failure, Route, try_cut
from prunekit.graph.reasons import EMBEDDING, REHEARSAL, FreezeReason
from prunekit.graph.resolve import Resolution

_RAISED_FLOORS = (2, 8, 32)
_SMALL = 4  # units
_UNREPEATABLE = FreezeReason(REHEARSAL, "cannot be rehearsed: two runs of the model disagree")

Counts = dict[int, int]  # how many units a group keeps, by its index in the graph


def _unequal_counts(sizes: list[int]) -> list[int]:
    """A random count for each group, as far as possible different for groups of one size."""
    generator = np.random.default_rng(0)
    turns = {size: cycle(generator.permutation(range(max(1, size // 4), max(2, size))).tolist()) for size in set(sizes)}
    return [next(turns[size]) for size in sizes]


def _separating_sets(items: list[int]) -> list[set[int]]:
    """The whole set, and a few subsets such that, for any two items, some subset has the first and not the second."""
    bits = range(max(0, len(items) - 1).bit_length())
    halves = [{item for at, item in enumerate(items) if at >> bit & 1 == side} for bit in bits for side in (0, 1)]
    return [set(items), *halves] if items else []


class TrialSearch:
    """Tries cuts of a resolution's groups on a copy of the model, and limits the groups by what fails."""

    def __init__(self, model: nn.Module, resolution: Resolution, routes: Sequence[Route]) -> None:
        self.model, self.resolution, self.graph, self.routes = model, resolution, resolution.graph, list(routes)
        self._attributes = AttributeSearch(model, resolution)
        self._sizes = [group.size for group in self.graph.groups]
        self._repeatable: list[Route] = []
        self._results: dict[tuple[int, ...], Failure | None] = {}

    def passes_at_once(self) -> bool:
        """Whether the first trial passes, in which every group is cut."""
        return not self._fails(_unequal_counts(self._sizes))

    def can_cut(self, index: int) -> bool:
        """Whether this group can lose a unit while the others stay whole, if need be with other attributes."""
        counts = {index: self._sizes[index] - 1}
        while failure := self._try(counts, self.routes[:1]):
            if not self._mend(counts, failure):
                return False
        return True

    def prove(self) -> None:
        """Freeze the groups that cannot be cut, and raise the floor of those that cannot be cut far."""
        before = None
        # What is frozen, or follows a group, after one trial must pass the others too. Known results are reused.
        while before != (state := (self._attributes.changes, [(g.fewest, g.freeze_reason) for g in self.graph.groups])):
            before = state
            self._run_trials()

    def _run_trials(self) -> None:
        groups = self.graph.groups
        # Unequal widths show a hidden coupling, one unit less a rounding, and the floor a small dependence on it.
        self._settle(_unequal_counts(self._sizes), at_floor=False)
        self._settle([size - 1 for size in self._sizes], at_floor=False)
        if self._fails([group.fewest for group in groups]):
            # Single channels trouble `squeeze()` and batch statistics, often in every block: too many to find singly.
            for group in groups:
                group.fewest = max(group.fewest, min(group.size, 2 if group.unit_width == 1 else 1))
            self._settle([group.fewest for group in groups], at_floor=True)
        free = [group for group in groups if not group.freeze_reason]
        # Where small groups outnumber the widths that they can take, the first trial left some of them equal.
        alike = Counter(group.size for group in free if group.size <= _SMALL)
        for whole in _separating_sets([g.first for g in free if g.is_cropped or alike[g.size] >= g.size]):
            self._settle([g.size if g.first in whole else g.fewest for g in groups], at_floor=True)

    def _for_prunable(self, wanted: list[int]) -> Counts:
        groups = enumerate(self.graph.groups)
        return {
            index: wanted[index] for index, group in groups if not group.freeze_reason and wanted[index] < group.size
        }

    def _fails(self, wanted: list[int]) -> bool:
        counts = self._for_prunable(wanted)
        return bool(counts and self._try_every_route(counts))

    def _try_every_route(self, counts: Counts) -> Failure | None:
        trial = (self._attributes.changes, len(self.routes), *(counts.get(at, 0) for at in range(len(self._sizes))))
        if trial not in self._results:
            self._results[trial] = self._try(counts, self.routes)
        return self._results[trial]

    def _settle(self, wanted: list[int], *, at_floor: bool) -> None:
        counts = self._for_prunable(wanted)
        while counts and self.routes and (failure := self._try_every_route(counts)):
            if self._drop_if_unrepeatable(failure.route):
                counts = {index: count for index, count in counts.items() if index in self._for_prunable(wanted)}
                continue
            index, failure, fails_alone = self._culprit(counts, failure)
            if fails_alone and not at_floor and self._mend({index: counts[index]}, failure):
                continue
            group = self.graph.groups[index]
            floor = self._higher_floor(index, counts[index]) if at_floor else None
            if floor is None:
                text = f"{EMBEDDING}, and {failure.reason.text}" if group.is_embedding else failure.reason.text
                group.freeze_reason = replace(failure.reason, text=text)
                del counts[index]
            else:
                group.fewest = counts[index] = floor

    def _mend(self, counts: Counts, failure: Failure) -> bool:
        """Whether other attributes cure this failure of a single group's cut. A later one may remain."""
        (index,) = counts
        if self.graph.groups[index].narrows_attention:
            return False  # a stored head size stays, and with it the scale
        return self._attributes.mend(index, lambda: not self._try_again(counts, failure))

    def _drop_if_unrepeatable(self, route: Route) -> bool:
        """A route that fails with nothing cut can prove nothing, so the groups that need its proof are frozen."""
        if any(route is known for known in self._repeatable) or not self._try({}, [route]):
            return False
        self.routes = [other for other in self.routes if other is not route]
        alone = route.layers.difference(*(other.layers for other in self.routes))
        layers = [layer for name, layer in self.graph.layers.items() if name in alone]
        unproven = {
            index for at in layers for units in (at.inputs, at.outputs) for index in self.graph.groups_in(units)
        }
        for index, group in enumerate(self.graph.groups):
            if index in unproven or not self.routes:
                group.freeze_reason = group.freeze_reason or _UNREPEATABLE
        return True

    def _try(self, counts: Counts, routes: Sequence[Route], most_layers: float = math.inf) -> Failure | None:
        alive = self.graph.all_alive()
        for index, count in counts.items():
            group = self.graph.groups[index]
            alive[group.first + np.random.default_rng(index).permutation(group.size)[count:]] = False
        failure = try_cut(self.model, self.graph, alive, routes, most_layers)
        if failure is None and most_layers == math.inf:
            self._repeatable += routes
        return failure

    def _try_again(self, counts: Counts, failure: Failure) -> Failure | None:
        """Try other counts on the route that failed, and stop just past the layer at which it did."""
        return self._try(counts, [failure.route], failure.layers_run + 1)

    def _culprit(self, counts: Counts, failure: Failure) -> tuple[int, Failure, bool]:
        """A group whose cut brings the failure about, that failure, and whether the group fails on its own."""
        near = [layer for layer in self.graph.layers.values() if layer.weight in failure.weights]
        sides = [*(layer.inputs for layer in reversed(near)), *(layer.outputs for layer in near)]
        suspects = dict.fromkeys(index for units in sides for index in self.graph.groups_in(units) if index in counts)
        for index in list(suspects)[:4]:
            if alone := self._try_again({index: counts[index]}, failure):
                return index, alone, True
        # The shortest run of groups that fails ends in a culprit, even one that only fails beside others.
        order = list(counts)
        passes, fails = 0, len(order)
        while fails - passes > 1:
            middle = (passes + fails) // 2
            if found := self._try_again({index: counts[index] for index in order[:middle]}, failure):
                fails, failure = middle, found
            else:
                passes = middle
        index = order[fails - 1]
        return index, failure, fails == 1 or bool(self._try_again({index: counts[index]}, failure))

    def _higher_floor(self, index: int, failed: int) -> int | None:
        """A width that works, and so does the next."""
        for floor in _RAISED_FLOORS:
            fits = failed < floor < self.graph.groups[index].size
            if fits and not any(self._try({index: count}, self.routes) for count in (floor, floor + 1)):
                return floor
        return None
