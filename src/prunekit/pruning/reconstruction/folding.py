"""Layers too wide for their X'X, such as VGG's first linear layer with its 25,088 inputs.

Their columns are folded into rows, so that X has one column a channel. The channels that go are predicted from those
that stay, by one map for all positions, and that map is multiplied into the weights.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from prunekit.graph.groups import Units
from prunekit.pruning.reconstruction.statistics import Moments, Regression


def column_table(units: Units) -> np.ndarray | None:
    """One row of columns for each unit; None unless all have equally many."""
    counts = np.unique(units, return_counts=True)[1]
    return np.argsort(units, kind="stable").reshape(len(counts), -1) if (counts == counts[0]).all() else None


def folded(patches: Tensor, table: np.ndarray) -> Tensor:
    return patches[:, torch.from_numpy(table.T.ravel())].view(-1, len(table))


@dataclass
class FoldedRegression(Regression):
    """Its Y is X itself, each channel weighted by the size of the weights that read it."""

    table: np.ndarray = field(kw_only=True)
    directions: Tensor = field(kw_only=True)  # (channel, column, output): those weights, at unit size

    @classmethod
    def of(cls, moments: Moments, weight: Tensor, units: Units, table: np.ndarray, has_bias: bool) -> Regression:
        by_channel = weight[torch.from_numpy(table)]
        sizes = torch.linalg.vector_norm(by_channel, dim=(1, 2))
        moments.xy *= sizes
        moments.y *= sizes
        moments.yy *= sizes.square()
        by_channel /= sizes.where(sizes > 0, 1)[:, None, None]
        return cls(moments, sizes.diag(), units[table[:, 0]], has_bias, table=table, directions=by_channel)

    def refit(self, alive: np.ndarray) -> tuple[Tensor, Tensor]:
        mixture, shift = super().refit(alive)
        by_channel = torch.tensordot(mixture, self.directions, 1).flatten(0, 1)
        return by_channel[self.indices(self.table.ravel().argsort())], shift @ self.directions.sum(1)
