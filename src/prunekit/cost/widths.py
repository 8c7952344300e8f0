"""Cost as a function of the groups' widths, so that a cut can be priced without being made."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import nn

from prunekit.cost.counting import Cost
from prunekit.graph import Graph
from prunekit.graph.groups import Units
from prunekit.graph.pass_state import CallCost
from prunekit.graph.structure import Branch

RESOURCES = ("flops", "params", "activations")


@dataclass
class CostModel:
    """The sum of `factor * counts[left] * counts[right]`. The index one past the last group stands for 1.

    Attributes:
        owner: The position in the graph's layers of each term's layer, or -1. Formats 1 and 2 have none.
        power: How each term grows with that layer's positions: not at all, linearly, or as attention does.
    """

    left: np.ndarray
    right: np.ndarray
    factor: np.ndarray
    owner: np.ndarray | None = None
    power: np.ndarray | None = None

    def __call__(self, counts: np.ndarray, scales: np.ndarray | None = None) -> float:
        """`scales` is the share of its positions that each layer still runs on: 0 if it has been removed."""
        sizes = np.append(counts, 1)
        terms = sizes[self.left] * sizes[self.right]
        if scales is not None:
            own = np.append(scales, 1)[self.owner]
            terms = terms * (own > 0) * own**self.power
        return float(self.factor @ terms)

    def through(self, dense: float, expected: float, counted: float) -> "CostModel":
        """With all savings scaled, so that it gives `counted` where it gave `expected`, and still `dense`."""
        scale = (dense - counted) / (dense - expected)
        factor = scale * self.factor
        factor[0] += (1 - scale) * dense  # the constant term
        return replace(self, factor=factor)

    def savings(self, counts: np.ndarray) -> np.ndarray:
        """What each group saves by losing one unit."""
        sizes = np.append(counts, 1)
        by_left = np.bincount(self.left, self.factor * (sizes[self.right] - (self.left == self.right)), len(sizes))
        return (by_left + np.bincount(self.right, self.factor * sizes[self.left], len(sizes)))[:-1]


class _Product(NamedTuple):
    """An amount that scales with the lengths of up to two axes, and with the positions of the layer that owns it."""

    amount: float
    axes: list[Units]
    owner: int
    power: int


def cost_models(
    graph: Graph, model: nn.Module, calls: Sequence[CallCost], samples: int, dense: Cost
) -> dict[str, CostModel]:
    """One model for each resource, from the layer calls of a pass over `samples` samples and its counted cost."""
    flops, activations, positions = [], [], {name: position for position, name in enumerate(graph.layers)}
    for call in calls:
        layer = graph.layers[call.layer]
        if call.channels:
            group_indices = graph.group_of[layer.outputs]
            sides = [layer.outputs[np.isin(group_indices, group_indices[list(call.channels)])]]
        else:  # a grouped convolution loses whole groups, so its cost follows one side only
            sides = [layer.outputs] if layer.groups > 1 else [layer.outputs, layer.inputs]
        flops.append(_Product(2 * call.macs / samples, sides, positions[call.layer], 2 if call.channels else 1))
        activations.append(_Product(call.activations / samples, [layer.outputs], positions[call.layer], 1))
    branches = graph.structure.branches if graph.structure else []
    flops += _unpriced_in_branches(branches, flops, positions, dense)
    # A parameter goes with the innermost residual branch that it lies in.
    owners = {
        path: positions.get(branch.layers[0], -1)
        for branch in sorted(branches, key=lambda branch: -len(branch.layers))
        for path in branch.modules
    }

    def owner_of(key: str) -> int:
        path = key.rpartition(".")[0]
        return owners[path] if path in owners else owner_of(path) if path else -1

    params = [
        _Product(parameter.numel(), list(graph.tensors.get(key, {}).values()), owner_of(key), 0)
        for key, parameter in model.named_parameters()
    ]
    return {
        "flops": _expand(graph, flops, dense.flops),
        "params": _expand(graph, params, dense.params),
        "activations": _expand(graph, activations, dense.activations),
    }


def _unpriced_in_branches(
    branches: Sequence[Branch], priced: Sequence[_Product], positions: Mapping[str, int], dense: Cost
) -> list[_Product]:
    """FLOPs that no width changes, such as an attention's whose heads must stay. They still go with their branch."""
    found, sets = [], [set(branch.layers) for branch in branches]
    for branch in {tuple(branch.layers): branch for branch in branches}.values():
        owners = [positions[name] for name in branch.layers if name in positions]
        if owners and not any(other < set(branch.layers) for other in sets):
            inside = tuple(f"{path}." for path in branch.modules)
            counted = sum(cost.flops for path, cost in dense.layers.items() if f"{path}.".startswith(inside))
            if (rest := counted - sum(product.amount for product in priced if product.owner in owners)) >= 1:
                found.append(_Product(rest, [], owners[0], 0))
    return found


def _expand(graph: Graph, products: Iterable[_Product], total: int) -> CostModel:
    """The rest of `total` is constant."""
    one = len(graph.groups)
    sizes = np.append(graph.counts(graph.all_alive()), 1)

    def share_per_unit(units: Units) -> dict[int, float]:
        group_indices, entries = np.unique(graph.group_of[units], return_counts=True)
        return dict(zip(group_indices.tolist(), entries / sizes[group_indices] / len(units), strict=True))

    terms: dict[tuple[int, ...], float] = defaultdict(float, {(one, one, -1, 0): total})
    for amount, axes, owner, power in products:
        first, second, *_ = [*map(share_per_unit, axes), {one: 1.0}, {one: 1.0}]
        terms[one, one, -1, 0] -= amount
        for left, left_share in first.items():
            for right, right_share in second.items():
                terms[left, right, owner, power] += amount * left_share * right_share
    lefts, rights, owners, powers = np.array(list(terms)).T.copy()
    return CostModel(lefts, rights, np.array(list(terms.values())), owners, powers)
