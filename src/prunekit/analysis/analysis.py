"""Everything that a pruner needs to know about a model: its proven groups, their costs, and what is left of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import nn
from torch.optim import Optimizer

from prunekit.cost.widths import CostModel
from prunekit.graph import Graph, Group
from prunekit.graph.groups import Units
from prunekit.surgery import shrink
from prunekit.surgery.cut import Cut


@dataclass
class Analysis:
    graph: Graph
    costs: dict[str, CostModel]  # by resource
    input_shapes: list[list[int]]
    alive: np.ndarray

    @property
    def groups(self) -> list[Group]:
        return self.graph.groups

    def counts(self) -> np.ndarray:
        """How many units each group has today."""
        return self.graph.counts(self.alive)

    def share(self, resource: str, counts: np.ndarray | None = None) -> float:
        """The cost at these counts, or today's, as a fraction of the cost when traced."""
        dense = self._dense[resource]
        return self.costs[resource](self.counts() if counts is None else counts) / dense if dense else 1.0

    @cached_property
    def _dense(self) -> dict[str, float]:
        return {resource: cost(self.graph.counts(self.graph.all_alive())) for resource, cost in self.costs.items()}

    def left(self, units: Units) -> Units:
        """The unit of each position that an axis still has."""
        return units[self.alive[units]]

    def remove(self, model: nn.Module, units: Units, optimizers: Iterable[Optimizer] = ()) -> Cut:
        """Cut these units out of the model and the optimizers' state."""
        alive = self.alive.copy()
        alive[units] = False
        cut = self.graph.cut(self.alive, alive)
        shrink(model, cut.kept, optimizers)
        self.alive = alive
        return cut
