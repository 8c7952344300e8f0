"""Pruning by the size of the weights, with no data."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from prunekit.analysis import trace
from prunekit.checkpoint.plan import Plan
from prunekit.pruning.allocation import evenly
from prunekit.pruning.budget import Budget
from prunekit.pruning.importance.magnitude import magnitudes
from prunekit.pruning.risky_groups import choose_prunable_groups


def prune(
    model: nn.Module,
    example_input: Any,
    *,
    keep: float = 0.5,
    resource: str = "flops",
    round_to: int = 8,
    exclude: Iterable[str] = (),
) -> Plan:
    """Shrink `model` in place to the share `keep` of its cost. Every group loses about the same share of its channels.

    Parameters are replaced, so build the optimizer afterwards. After an error the model is untouched.

    >>> net = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
    >>> prune(net, torch.zeros(1, 4), keep=0.5).pruned_shape("0.weight")
    [16, 4]
    """
    budget = Budget(keep, resource, round_to)
    analysis = trace(model, example_input, exclude=exclude)
    choose_prunable_groups(analysis, budget)
    analysis.remove(model, evenly(analysis, budget, magnitudes(model, analysis)))
    return Plan.of(model, analysis.input_shapes)
