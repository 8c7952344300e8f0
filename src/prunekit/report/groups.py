"""What a report says about a model's groups: which are frozen, and which have been cut as far as they can be."""

from collections.abc import Iterable

import numpy as np

from prunekit.analysis import Analysis
from prunekit.graph import Group
from prunekit.report.record import AT_FLOOR, FROZEN, Frozen
from prunekit.utils.names import without_compile_wrapper


def frozen_among(groups: Iterable[Group]) -> list[Frozen]:
    return [Frozen(group.name, group.width, group.frozen_because) for group in groups if group.frozen_because]


def layer_limits(analysis: Analysis, floors: np.ndarray | None) -> dict[str, str]:
    """`LayerRow.limit`, by module path. `floors` are the budget's, if they are known."""
    counts, limits = analysis.counts(), {}
    for layer in analysis.graph.layers.values():
        if not (prunable := analysis.graph.groups_in(layer.outputs)):
            limits[without_compile_wrapper(layer.module)] = FROZEN
        elif floors is not None and (counts[prunable] <= floors[prunable]).all():
            limits[without_compile_wrapper(layer.module)] = AT_FLOOR
    return limits
