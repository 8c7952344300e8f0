"""How small the model must become, and whether it can."""

import math
from dataclasses import dataclass

import numpy as np

from prunekit.cost.widths import RESOURCES
from prunekit.errors import BudgetError, warn
from prunekit.graph import Group
from prunekit.graph.rules.mixing import EMBEDDING
from prunekit.graph.tracer import OUTPUT
from prunekit.keys import listing
from prunekit.options import check_choice, check_fraction, check_whole
from prunekit.pruning.analysis import Analysis

NOUNS = {"flops": "FLOPs", "params": "parameters", "activations": "activations"}


def stride(group: Group, round_to: int) -> int:
    """The fewest units whose channels are a multiple of `round_to`."""
    return round_to // math.gcd(round_to, group.unit_width)


def floors(analysis: Analysis, round_to: int) -> np.ndarray:
    """The fewest units that each group may be left with."""

    def floor(group: Group) -> int:
        step = stride(group, round_to)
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
        """Raise unless the budget can be met. Where it allows, freeze the groups that are risky to cut."""
        for group in analysis.groups:
            group.release()
        if not self.is_met(analysis, floors(analysis, self.round_to)):
            raise BudgetError(self._explain(analysis))
        self._spare_attention(analysis)
        at_risk = _beside_unseen_layers(analysis)
        for place, path in at_risk.items():
            analysis.groups[place].spare(f"is as wide as '{path}', which was never used and may need it")
        if not self.is_met(analysis, floors(analysis, self.round_to)):
            for place in at_risk:
                analysis.groups[place].release()
            warn(
                f"These layers or parameters were never used while the model was traced, and stay as they are: "
                f"{listing(analysis.graph.unseen)}. If they later meet pruned channels, that step will fail. "
                "To prevent it, exclude the layers that feed them."
            )

    def _spare_attention(self, analysis: Analysis) -> None:
        """Narrower heads change the attention's scale, so they are a last resort before other groups starve."""
        sizes = np.array([group.size for group in analysis.groups], int)
        narrows = np.array([group.narrows_attention for group in analysis.groups], bool)
        if self.is_met(analysis, np.where(narrows, sizes, np.maximum(floors(analysis, self.round_to), sizes // 5))):
            for place in np.flatnonzero(narrows & (analysis.counts() == sizes)):
                analysis.groups[place].spare(f"{EMBEDDING}, which this budget does not need")

    def _explain(self, analysis: Analysis) -> str:
        noun, smallest = NOUNS[self.resource], self.smallest(analysis)
        reach = f"the smallest model has {math.ceil(smallest * 1000) / 10:g}% of the {noun}"
        lines = [f"keep={self.keep:g} cannot be reached: {'nothing is prunable, so ' * (smallest == 1)}{reach}."]
        counts = analysis.counts()
        held = analysis.costs[self.resource].savings(counts) * counts
        frozen = [place for place, group in enumerate(analysis.groups) if group.frozen_because]
        if frozen:
            place = max(frozen, key=lambda place: (analysis.groups[place].frozen_because != OUTPUT, held[place]))
            group = analysis.groups[place]
            lines.append(
                f"{len(frozen)} of {len(counts)} groups are frozen; the largest is '{group.name}', "
                f"which {group.frozen_because}."
            )
        unrounded = analysis.share(self.resource, floors(analysis, 1))
        if unrounded < smallest:
            lines.append(f"round_to={self.round_to} also sets a floor: round_to=1 reaches {unrounded:.1%}.")
        return "\n".join([*lines, "Raise keep, or run `prunekit inspect` to see every frozen group."])


def _beside_unseen_layers(analysis: Analysis) -> dict[int, str]:
    graph = analysis.graph
    owners = {width: path for path, widths in reversed(graph.unseen.items()) for width in widths}
    sides = [units for layer in graph.layers.values() for units in (layer.inputs, layer.outputs)]
    return {place: owners[len(units)] for units in sides if len(units) in owners for place in graph.groups_in(units)}
