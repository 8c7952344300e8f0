"""How small the model must become, and whether it can."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from prunekit.analysis import Analysis
from prunekit.analysis.sites import WIDTH
from prunekit.errors import BudgetError
from prunekit.graph import Group
from prunekit.graph.reasons import OUTPUT
from prunekit.utils.options import check_fraction, check_whole, store_plain_numbers

_NOUNS = {"flops": "FLOPs", "params": "parameters", "activations": "activations"}


@dataclass(frozen=True)
class Budget:
    """`keep` is a share of the dense model's cost, and `resource` a key of the analysis's `costs`."""

    keep: float = 0.5
    resource: str = "flops"
    round_to: int = 8
    min_group_keep: float = 0.0
    cuts: tuple[str, ...] = (WIDTH,)

    def __post_init__(self) -> None:
        check_fraction("keep", self.keep)
        check_whole("round_to", self.round_to, least=1)
        if self.min_group_keep != 0:
            check_fraction("min_group_keep", self.min_group_keep)
        store_plain_numbers(self)

    @property
    def noun(self) -> str:
        return _NOUNS.get(self.resource, self.resource)

    def floors(self, analysis: Analysis) -> np.ndarray:
        """The fewest units that each group may be left with."""

        def floor(group: Group, dense: int) -> int:
            step, fewest = group.stride(self.round_to), max(group.fewest, self.min_group_keep * dense - 1e-9)
            return group.size if group.freeze_reason or WIDTH not in self.cuts else math.ceil(fewest / step) * step

        return np.minimum(np.array(list(map(floor, analysis.groups, analysis.full_counts())), int), analysis.counts())

    def furthest(self, analysis: Analysis) -> np.ndarray:
        """The floors, and then the highest level that each site may go to."""
        sites, levels = analysis.sites, analysis.levels
        return np.append(
            self.floors(analysis), np.where(sites.are_of(self.cuts), sites.highest(), levels) if sites else levels
        )

    def savings(self, analysis: Analysis, lowest: np.ndarray) -> np.ndarray:
        """What each group saves by going down to `lowest` alone. One unit may save nothing, as on a staircase."""
        cost, counts = functools.partial(analysis.cost, self.resource), analysis.counts()
        today, indices = cost(counts), np.arange(len(counts))
        return np.array([today - cost(np.where(indices == index, lowest, counts)) for index in indices])

    def is_met(self, analysis: Analysis, counts: np.ndarray | None = None) -> bool:
        return analysis.share(self.resource, counts) <= self.keep + 1e-12

    def smallest(self, analysis: Analysis) -> float:
        """The smallest `keep` that can be reached."""
        return analysis.share(self.resource, self.furthest(analysis))

    def check(self, analysis: Analysis) -> None:
        """Raise unless the budget can be met."""
        if not self.is_met(analysis, self.furthest(analysis)):
            raise BudgetError(self._explain(analysis))

    def _explain(self, analysis: Analysis) -> str:
        noun, smallest = self.noun, self.smallest(analysis)
        reach = f"the smallest model has {math.ceil(smallest * 1000) / 10:g}% of the {noun}"
        counts, cause = analysis.counts(), "nothing is prunable, so " if smallest == 1 else ""
        if self.resource == "latency" and smallest > 0.95 and (self.floors(analysis) < counts).any():
            cause = "the time goes to launching the layers, not to their arithmetic, so "
        lines = [f"keep={self.keep:g} cannot be reached: {cause}{reach}."]
        passed_over = analysis.sites.passed_over if analysis.sites else {}
        lines += [f"{kind!r} does not apply: {reason}." for kind, reason in passed_over.items() if kind in self.cuts]
        if WIDTH not in self.cuts:
            return "\n".join([*lines, 'Raise keep, or add "width" to cuts.'])
        held = self.savings(analysis, np.minimum(counts, 1))
        frozen = [index for index, group in enumerate(analysis.groups) if group.freeze_reason]
        if frozen:
            index = max(frozen, key=lambda index: (not analysis.groups[index].is_frozen_by(OUTPUT), held[index]))
            group = analysis.groups[index]
            lines.append(
                f"{len(frozen)} of {len(counts)} groups are frozen; the largest is '{group.name}', "
                f"which {group.frozen_because}."
            )
        if returned := next((group for group in analysis.groups if group.held_by), None):
            lines.append(
                f"'{returned.name}' stays whole because the model returns it, and so do any heads that must add up to "
                f"it: ignore_outputs={[path or '*' for path in returned.held_by]} lets them narrow."
            )
        loosened = {"round_to": replace(self, round_to=1), "min_group_keep": replace(self, min_group_keep=0)}
        for option, budget in loosened.items():
            if (further := budget.smallest(analysis)) < smallest:
                given, loosest = (f"{option}={getattr(each, option):g}" for each in (self, budget))
                # A measured cost is known only down to the smallest model that was timed.
                reaches = "goes further" if self.resource == "latency" else f"reaches {further:.1%}"
                lines.append(f"{given} also sets a floor: {loosest} {reaches}.")
        return "\n".join([*lines, "Raise keep, or run `prunekit inspect` to see every frozen group."])
