"""Pruning every group alike, by the size of the weights or by the user's own scores."""

from typing import Any

from prunekit.graph.groups import Units
from prunekit.pruning.allocation import evenly
from prunekit.pruning.importance import Importance, checked_scores, magnitudes
from prunekit.pruning.pruner import OneShotPruner


class UniformPruner(OneShotPruner):
    """Takes about the same share of every group: its units of least importance. The other options are `Pruner`'s."""

    needs_data = False

    def __init__(self, *args: Any, importance: Importance = magnitudes, **options: Any) -> None:
        self.importance = importance
        super().__init__(*args, **options)

    def choose(self, step: int) -> Units:
        scores = self.run.ranks.agree(checked_scores(self.importance, self.model, self.analysis))
        self.confirmed(lambda: self.analysis.counts_without(evenly(self.analysis, self.budget, scores)))
        return evenly(self.analysis, self.budget, scores)
