"""How small the model must become, and whether it can."""

import math
from dataclasses import dataclass

import numpy as np

from prunekit.analysis import Analysis
from prunekit.cost.widths import RESOURCES
from prunekit.errors import BudgetError
from prunekit.graph import Group
from prunekit.graph.reasons import OUTPUT
from prunekit.utils.options import check_choice, check_fraction, check_whole

NOUNS = {"flops": "FLOPs", "params": "parameters", "activations": "activations"}


def floors(analysis: Analysis, round_to: int) -> np.ndarray:
    """The fewest units that each group may be left with."""

    def floor(group: Group) -> int:
        step = group.stride(round_to)
        return group.size if group.frozen_because else min(group.size, math.ceil(group.fewest / step) * step)

    return np.array([floor(group) for group in analysis.groups], int)


@dataclass(frozen=True)
class Budget:
    keep: float = 0.5
    resource: str = "flops"
    round_to: int = 8

    def __post_init__(self) -> None:
        check_fraction("keep", self.keep)
        check_choice("resource", self.resource, RESOURCES)
        check_whole("round_to", self.round_to, least=1)

    def is_met(self, analysis: Analysis, counts: np.ndarray | None = None) -> bool:
        return analysis.share(self.resource, counts) <= self.keep + 1e-12

    def smallest(self, analysis: Analysis) -> float:
        """The smallest `keep` that can be reached."""
        return analysis.share(self.resource, floors(analysis, self.round_to))

    def check(self, analysis: Analysis) -> None:
        """Raise unless the budget can be met."""
        if not self.is_met(analysis, floors(analysis, self.round_to)):
            raise BudgetError(self._explain(analysis))

    def _explain(self, analysis: Analysis) -> str:
        noun, smallest = NOUNS[self.resource], self.smallest(analysis)
        reach = f"the smallest model has {math.ceil(smallest * 1000) / 10:g}% of the {noun}"
        lines = [f"keep={self.keep:g} cannot be reached: {'nothing is prunable, so ' * (smallest == 1)}{reach}."]
        counts = analysis.counts()
        held = analysis.costs[self.resource].savings(counts) * counts
        frozen = [place for place, group in enumerate(analysis.groups) if group.frozen_because]
        if frozen:
            place = max(frozen, key=lambda place: (not analysis.groups[place].is_frozen_by(OUTPUT), held[place]))
            group = analysis.groups[place]
            lines.append(
                f"{len(frozen)} of {len(counts)} groups are frozen; the largest is '{group.name}', "
                f"which {group.frozen_because}."
            )
        unrounded = analysis.share(self.resource, floors(analysis, 1))
        if unrounded < smallest:
            lines.append(f"round_to={self.round_to} also sets a floor: round_to=1 reaches {unrounded:.1%}.")
        return "\n".join([*lines, "Raise keep, or run `prunekit inspect` to see every frozen group."])
