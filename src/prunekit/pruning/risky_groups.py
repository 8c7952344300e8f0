"""Keeping the groups that are risky to cut whole, where the budget can do without them."""

from collections import defaultdict

import numpy as np

from prunekit.analysis import Analysis
from prunekit.checkpoint.keys import common_prefixes
from prunekit.errors import warn
from prunekit.graph import Group
from prunekit.graph.reasons import HELD_EMBEDDING, RISK, FreezeReason
from prunekit.pruning.budget import Budget
from prunekit.utils.log import logger
from prunekit.utils.names import listing

_STARVED = 5  # a group that is left with less than one unit in so many


def choose_prunable_groups(analysis: Analysis, budget: Budget) -> None:
    """Decide which groups this budget may cut. Raises if it cannot be met even with all of them."""
    release_held_groups(analysis.groups)
    budget.check(analysis)
    _keep_embeddings(analysis, budget)
    at_risk = _beside_unseen_layers(analysis)
    for index, path in at_risk.items():
        _keep_whole(analysis.groups[index], f"is as wide as '{path}', which was never used and may need it")
    if not budget.is_met(analysis, budget.furthest(analysis)):
        release_held_groups([analysis.groups[index] for index in at_risk])
        warn(
            f"These layers or parameters were never used while the model was traced, and stay as they are: "
            f"{listing(analysis.graph.unseen)}. If they later meet pruned channels, that step will fail. "
            "To prevent it, exclude the layers that feed them."
        )


def name_holding_outputs(analysis: Analysis) -> None:
    """A model may return hidden states that nobody reads. They cost it its widest groups."""
    if paths := list(dict.fromkeys(path for group in analysis.groups for path in group.held_by if path)):
        logger.info(
            f"Hidden layers keep their width because the model returns {listing(list(map(repr, paths)))}. "
            f"If you do not need that width, pass ignore_outputs={paths}."
        )


def _keep_whole(group: Group, because: str) -> None:
    group.freeze_reason = group.freeze_reason or FreezeReason(RISK, because)


def release_held_groups(groups: list[Group]) -> None:
    """Make prunable again the groups that are only held until a budget needs them."""
    for group in groups:
        if group.is_frozen_by(RISK):
            group.freeze_reason = None


def _keep_embeddings(analysis: Analysis, budget: Budget) -> None:
    """Cutting an embedding changes every LayerNorm's statistics, so it waits until the other groups would starve."""
    sizes = np.array([group.size for group in analysis.groups], int)
    is_embedding = np.array([group.is_embedding or group.narrows_attention for group in analysis.groups], bool)
    least = np.maximum(budget.floors(analysis), sizes // _STARVED)
    if budget.is_met(analysis, np.where(is_embedding, sizes, least)):
        for index in np.flatnonzero(is_embedding & (analysis.counts() == sizes)):
            _keep_whole(analysis.groups[index], HELD_EMBEDDING.text)


def _beside_unseen_layers(analysis: Analysis) -> dict[int, str]:
    """The groups that a module or parameter which was never used may need, each with its path."""
    graph, found = analysis.graph, {}
    owners = defaultdict(list)
    for path, widths in graph.unseen.items():
        for width in widths:
            owners[width].append(path)
    for units in (units for layer in graph.layers.values() for units in (layer.inputs, layer.outputs)):
        for index in graph.groups_in(units):
            if near := [path for path in owners.get(len(units), ()) if path.startswith(_reach(graph.groups[index]))]:
                found[index] = near[0]
    return found


def _reach(group: Group) -> str:
    """The prefix of the modules that could meet the group. Heads never leave their attention module."""
    return common_prefixes(group.members)[-1] if group.heads and not group.is_embedding else ""
