"""Cost as a function of the groups' widths, so that a cut can be priced without being made."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from prunekit.cost.counting import Cost
from prunekit.graph import Graph
from prunekit.graph.groups import Units
from prunekit.graph.pass_state import CallCost

RESOURCES = ("flops", "params", "activations")


@dataclass
class CostModel:
    """The sum of `factor * counts[left] * counts[right]`. The index one past the last group stands for 1."""

    left: np.ndarray
    right: np.ndarray
    factor: np.ndarray

    def __call__(self, counts: np.ndarray) -> float:
        sizes = np.append(counts, 1)
        return float(self.factor @ (sizes[self.left] * sizes[self.right]))

    def savings(self, counts: np.ndarray) -> np.ndarray:
        """What each group saves by losing one unit."""
        sizes = np.append(counts, 1)
        by_left = np.bincount(self.left, self.factor * (sizes[self.right] - (self.left == self.right)), len(sizes))
        return (by_left + np.bincount(self.right, self.factor * sizes[self.left], len(sizes)))[:-1]


def cost_models(
    graph: Graph, model: nn.Module, calls: Sequence[CallCost], samples: int, dense: Cost
) -> dict[str, CostModel]:
    """One model for each resource, from the layer calls of a pass over `samples` samples and its counted cost."""
    flops, activations = [], []
    for call in calls:
        layer = graph.layers[call.layer]
        if call.channels:
            group_indices = graph.group_of[layer.outputs]
            sides = [layer.outputs[np.isin(group_indices, group_indices[list(call.channels)])]]
        else:  # a grouped convolution loses whole groups, so its cost follows one side only
            sides = [layer.outputs] if layer.groups > 1 else [layer.outputs, layer.inputs]
        flops.append((2 * call.macs / samples, sides))
        activations.append((call.activations / samples, [layer.outputs]))
    params = [
        (p.numel(), list(graph.tensors[key].values())) for key, p in model.named_parameters() if key in graph.tensors
    ]
    return {
        "flops": _expand(graph, flops, dense.flops),
        "params": _expand(graph, params, dense.params),
        "activations": _expand(graph, activations, dense.activations),
    }


def _expand(graph: Graph, products: Iterable[tuple[float, list[Units]]], total: int) -> CostModel:
    """Each product is an amount that scales with the lengths of up to two axes. The rest of `total` is constant."""
    one = len(graph.groups)
    sizes = np.append(graph.counts(graph.all_alive()), 1)

    def share_per_unit(units: Units) -> dict[int, float]:
        group_indices, entries = np.unique(graph.group_of[units], return_counts=True)
        return dict(zip(group_indices.tolist(), entries / sizes[group_indices] / len(units), strict=True))

    terms: dict[tuple[int, int], float] = defaultdict(float, {(one, one): total})
    for amount, axes in products:
        first, second, *_ = [*map(share_per_unit, axes), {one: 1.0}, {one: 1.0}]
        terms[one, one] -= amount
        for left, left_share in first.items():
            for right, right_share in second.items():
                terms[left, right] += amount * left_share * right_share
    lefts, rights = np.array(list(terms)).T
    return CostModel(lefts.copy(), rights.copy(), np.array(list(terms.values())))
