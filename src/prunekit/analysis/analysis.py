"""Everything that a pruner needs to know about a model: its proven groups, their costs, and what is left of them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer

from prunekit.cost.widths import RESOURCES
from prunekit.graph import Graph, Group
from prunekit.graph.groups import Units
from prunekit.graph.layers import weight_axes
from prunekit.program import Program
from prunekit.surgery import apply_cut
from prunekit.surgery.cut import Cut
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
    """

    graph: Graph
    costs: dict[str, Any]
    input_shapes: list[list[int]]
    alive: np.ndarray
    dense_counts: np.ndarray | None = None
    program: Program | None = None

    @property
    def groups(self) -> list[Group]:
        return self.graph.groups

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
        cost = self.costs[resource]
        dense = cost(self.full_counts())
        return cost(self.counts() if counts is None else counts) / dense if dense else 1.0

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

    def storable(self) -> "Analysis":
        """Without the parts that are not plain data."""
        return replace(self, costs={name: self.costs[name] for name in RESOURCES}, program=None)

    def left(self, units: Units) -> Units:
        """The unit of each position that an axis still has."""
        return units[self.alive[units]]

    def remove(self, model: nn.Module, units: Units, optimizers: Iterable[Optimizer] = ()) -> Cut:
        """Cut these units out of the model and the optimizers' state."""
        alive = self.alive.copy()
        alive[units] = False
        cut = self.graph.cut(self.alive, alive)
        apply_cut(model, cut, optimizers)
        self.alive = alive
        return cut
