"""Keeping the groups that are risky to cut whole, where the budget can do without them."""

import numpy as np

from prunekit.analysis import Analysis
from prunekit.errors import warn
from prunekit.graph import Group
from prunekit.graph.reasons import RISK, FreezeReason
from prunekit.graph.rules.mixing import EMBEDDING
from prunekit.pruning.budget import Budget, floors
from prunekit.utils.names import listing


def choose_prunable_groups(analysis: Analysis, budget: Budget) -> None:
    """Decide which groups this budget may cut. Raises if it cannot be met even with all of them."""
    _release(analysis.groups)
    budget.check(analysis)
    _keep_head_sizes(analysis, budget)
    at_risk = _beside_unseen_layers(analysis)
    for place, path in at_risk.items():
        _keep_whole(analysis.groups[place], f"is as wide as '{path}', which was never used and may need it")
    if not budget.is_met(analysis, floors(analysis, budget.round_to)):
        _release([analysis.groups[place] for place in at_risk])
        warn(
            f"These layers or parameters were never used while the model was traced, and stay as they are: "
            f"{listing(analysis.graph.unseen)}. If they later meet pruned channels, that step will fail. "
            "To prevent it, exclude the layers that feed them."
        )


def _keep_whole(group: Group, because: str) -> None:
    group.freeze_reason = group.freeze_reason or FreezeReason(RISK, because)


def _release(groups: list[Group]) -> None:
    for group in groups:
        if group.is_frozen_by(RISK):
            group.freeze_reason = None


def _keep_head_sizes(analysis: Analysis, budget: Budget) -> None:
    """Narrower heads change the attention's scale, so they are a last resort before other groups starve."""
    sizes = np.array([group.size for group in analysis.groups], int)
    narrows = np.array([group.narrows_attention for group in analysis.groups], bool)
    if budget.is_met(analysis, np.where(narrows, sizes, np.maximum(floors(analysis, budget.round_to), sizes // 5))):
        for place in np.flatnonzero(narrows & (analysis.counts() == sizes)):
            _keep_whole(analysis.groups[place], f"{EMBEDDING}, which this budget does not need")


def _beside_unseen_layers(analysis: Analysis) -> dict[int, str]:
    graph = analysis.graph
    owners = {width: path for path, widths in reversed(graph.unseen.items()) for width in widths}
    sides = [units for layer in graph.layers.values() for units in (layer.inputs, layer.outputs)]
    return {place: owners[len(units)] for units in sides if len(units) in owners for place in graph.groups_in(units)}
