"""Everything that a pruner needs to know about a model: its proven groups, their costs, and what is left of them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer

from prunekit.analysis.sites import Sites
from prunekit.cost.widths import RESOURCES
from prunekit.graph import Graph, Group
from prunekit.graph.groups import Units
from prunekit.graph.layers import weight_axes
from prunekit.program import Program
from prunekit.surgery import apply_cut
from prunekit.surgery.cut import Cut
from prunekit.surgery.edits import removed_paths
from prunekit.surgery.origins import origin_of
from prunekit.surgery.tensors import named_tensors


@dataclass
class Analysis:
    """A model's groups and their costs.

    Attributes:
        costs: By resource: the cost as a function of how many units each group has.
        alive: Which units are left.
        dense_counts: The counts of which a budget is a share, if the model had been pruned before it was traced.
        program: One sample's inference, on which cost was measured. It is not stored in a checkpoint.
        routes: All that were rehearsed, with that one first. Nor are they stored.
        sites: Where it can be cut otherwise than by width, once a pruner has looked for that.
        levels: How far each site has been cut. Where counts are asked for, these may follow them in one array.
        uncut_graph: The graph with the layers that have since been removed, if any have.
    """

    graph: Graph
    costs: dict[str, Any]
    input_shapes: list[list[int]]
    alive: np.ndarray
    dense_counts: np.ndarray | None = None
    program: Program | None = None
    routes: list[Any] | None = None
    sites: Sites | None = None
    levels: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    uncut_graph: Graph | None = None

    @property
    def groups(self) -> list[Group]:
        return self.graph.groups

    @property
    def is_steered(self) -> bool:
        """Whether the cost depends on the sample, so that it is a mean."""
        return bool(self.graph.structure and self.graph.structure.is_steered)

    def counts(self) -> np.ndarray:
        """How many units each group has today."""
        return self.graph.counts(self.alive)

    def counts_without(self, units: Units) -> np.ndarray:
        """How many units each group would have if these went."""
        return self.counts() - np.bincount(self.graph.group_of[units], minlength=len(self.groups) + 1)[:-1]

    def full_counts(self) -> np.ndarray:
        """How many units each group has in the dense model."""
        return self._traced_counts if self.dense_counts is None else self.dense_counts

    @cached_property
    def _traced_counts(self) -> np.ndarray:
        return self.graph.counts(self.graph.all_alive())

    def share(self, resource: str, counts: np.ndarray | None = None) -> float:
        """The cost at these counts, or today's, as a fraction of the dense model's."""
        dense = self.costs[resource](self.full_counts())
        return self.cost(resource, counts) / dense if dense else 1.0

    def cost(self, resource: str, counts: np.ndarray | None = None) -> float:
        """At these counts, or today's."""
        return self.cost_function(resource)(self.counts() if counts is None else counts)

    def cost_function(self, resource: str) -> Callable[[np.ndarray], float]:
        """`cost`, for a search that asks for the same levels again and again."""
        sites, of_widths = self.sites or Sites([], 0, 0, {}), self.costs[resource]
        effects = cache(lambda levels: sites.scales(np.array(levels)))

        def cost(choice: np.ndarray) -> float:
            counts, levels = self.split(choice)
            if not levels.any():
                return float(of_widths(counts))
            scales, merging = effects(tuple(levels.tolist()))
            return float(of_widths(counts, scales) + (resource == "flops") * (merging[:-1] @ counts + merging[-1]))

        return cost

    def split(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The groups' counts and the sites' levels, which are today's unless they follow the counts."""
        size = len(self.groups)
        return counts[:size], counts[size:] if len(counts) > size else self.levels

    @property
    def traced_graph(self) -> Graph:
        """With every layer that was traced. Costs and sites refer to its layers."""
        return self.uncut_graph or self.graph

    def count_earlier_cuts(self, model: nn.Module) -> None:
        """Make shares relative to `model` as it was built, where it had been pruned before it was traced."""
        slots, counts = named_tensors(model), self._traced_counts.astype(float)
        # A layer that writes one group alone tells its dense width exactly, so those have the last word.
        for layer in sorted(
            self.graph.layers.values(), key=lambda layer: -len(np.unique(self._group_indices(layer.outputs)))
        ):
            slot, axis = slots[layer.weight], weight_axes(layer.kind)[1] if layer.groups == 1 else 0
            if slot.tensor.ndim > axis and len(written := self._group_indices(layer.outputs)):
                growth = origin_of(slot.module, slot.name)["dense"][axis] / slot.tensor.shape[axis]
                counts[written] = self._traced_counts[written] * growth
        self.dense_counts = counts.round().astype(int)

    def _group_indices(self, units: Units) -> np.ndarray:
        return self.graph.group_of[units[units > 0]]

    def describe_cuts(self) -> list[str]:
        """A phrase for each kind that has been cut, if that is more than width."""
        if self.sites is None or not self.levels.any():
            return []
        phrases = self.sites.describe(self.levels)
        if narrowed := int((self.counts() < self.full_counts()).sum()):
            phrases.append(f"channels, in {narrowed} of {len(self.groups)} groups")
        return phrases

    def describe_input(self) -> str:
        """What the cost is counted on, if that is a sequence or a mean."""
        if self.is_steered:
            return "as a mean over its samples"
        main = self.graph.structure.inputs[0] if self.graph.structure and self.graph.structure.inputs else None
        if main is None or main.batch_axis is None:
            return ""
        if len(main.shape) == 2 and ("int" in main.dtype or any(x.rank == 1 for x in self.graph.layers.values())):
            return f"at a length of {main.shape[1 - main.batch_axis]:,}"
        return f"on an input of shape {main.shape}" if len(main.shape) == 3 else ""

    def storable(self) -> "Analysis":
        """Without the parts that are not plain data."""
        return replace(self, costs={name: self.costs[name] for name in RESOURCES}, program=None, routes=None)

    def left(self, units: Units) -> Units:
        """The unit of each position that an axis still has."""
        return units[self.alive[units]]

    def remove(
        self, model: nn.Module, units: Units, optimizers: Iterable[Optimizer] = (), levels: np.ndarray | None = None
    ) -> Cut:
        """Cut these units out of the model and the optimizers' state, and take the sites to these `levels`."""
        alive, levels = self.alive.copy(), self.levels if levels is None else levels
        alive[units] = False
        cut = self._graph_at(levels).cut(self.alive, alive)
        if self.sites and (levels != self.levels).any():
            cut = replace(cut, edits=self.sites.edits(levels * (levels != self.levels)))
        apply_cut(model, cut, optimizers)
        self.set_state(alive, levels)
        return cut

    def set_state(self, alive: np.ndarray, levels: np.ndarray) -> None:
        """Describe a model that has these units and levels."""
        traced, graph = self.traced_graph, self._graph_at(levels)
        self.alive, self.levels = alive, levels
        self.graph, self.uncut_graph = graph, None if graph.layers is traced.layers else traced

    def _graph_at(self, levels: np.ndarray) -> Graph:
        if np.array_equal(levels, self.levels):
            return self.graph
        graph = replace(self.traced_graph, groups=self.graph.groups)
        if not (gone := removed_paths(self.sites.edits(levels) if self.sites else ())):
            return graph
        return replace(
            graph,
            layers={name: layer for name, layer in graph.layers.items() if not layer.weight.startswith(gone)},
            tensors={key: axes for key, axes in graph.tensors.items() if not key.startswith(gone)},
            boundaries={end: calls for end, calls in graph.boundaries.items() if not f"{end[0]}.".startswith(gone)},
            attributes={key: units for key, units in graph.attributes.items() if not key.startswith(gone)},
        )
