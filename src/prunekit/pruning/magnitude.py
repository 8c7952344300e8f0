"""Pruning by the size of the weights, with no data."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from prunekit.plan import Plan
from prunekit.pruning.allocation import evenly
from prunekit.pruning.analysis import Analysis, trace
from prunekit.pruning.budget import Budget
from prunekit.pruning.sparing import settle_groups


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
    settle_groups(analysis, budget)
    analysis.remove(model, evenly(analysis, budget, magnitudes(model, analysis)))
    return Plan.of(model, analysis.input_shapes)


def magnitudes(model: nn.Module, analysis: Analysis) -> np.ndarray:
    """Each unit's squared weights, in every parameter but the biases, each parameter having an equal say."""
    scores = np.zeros(len(analysis.alive))
    for key, parameter in model.named_parameters():
        for axis, units in {} if key.endswith("bias") else analysis.graph.tensors.get(key, {}).items():
            slices = parameter.detach().movedim(axis, 0).reshape(parameter.shape[axis], -1)
            squares = torch.linalg.vector_norm(slices.float(), dim=1).square().nan_to_num(0, 0).cpu().numpy()
            np.add.at(scores, analysis.left(units), squares / (squares.mean() or 1))
    return scores
