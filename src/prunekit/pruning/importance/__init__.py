"""Scores that say which units a model needs least."""

from prunekit.pruning.importance.base import Importance, checked_scores, parameter_slices
from prunekit.pruning.importance.fisher import FisherScores
from prunekit.pruning.importance.magnitude import magnitudes

__all__ = ["FisherScores", "Importance", "checked_scores", "magnitudes", "parameter_slices"]
