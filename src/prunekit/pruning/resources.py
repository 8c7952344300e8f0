"""Costs other than the counted ones, in which a budget can be set."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import nn

from prunekit.analysis import Analysis
from prunekit.pruning.budget import Budget

CostFunction = Callable[..., float]


class Resource:
    """Any function of the widths that never rises as a group narrows. Pass an instance as `resource`.

    A subclass gives `name` and `cost_function`. One that is measured, not computed, also has `measure` and `correct`.

    >>> class Tiles(Resource):
    ...     name = "tiles"
    ...
    ...     def cost_function(self, analysis, measurements):
    ...         return lambda counts: analysis.costs["flops"](np.ceil(counts / 16) * 16)
    """

    name = "cost"
    prices_sites = False  # whether the function also takes `CostModel`'s `scales`, so that more than width can be cut

    def cost_function(self, analysis: Analysis, measurements: Any) -> CostFunction:
        """The cost, from how many units each of `analysis.groups` keeps."""
        raise NotImplementedError

    def measure(self, model: nn.Module, analysis: Analysis, *, progress: bool, budget: Budget | None = None) -> Any:
        """Plain data for `cost_function`. One rank measures it, and checkpoints hold it.

        `budget.floors` is the smallest model that the pruner may ask for.
        """
        return None

    def can_reuse(self, measurements: Any) -> bool:
        """Whether a checkpoint's measurements were made with today's options. If not, `measure` is called again."""
        return True

    def correct(self, model: nn.Module, analysis: Analysis, measurements: Any, counts: np.ndarray, keep: float) -> Any:
        """Check `counts`, which meet `keep` by `cost_function`. Returns better measurements, or None."""
        return None
