"""What an importance is, and the weights from which to compute one."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
from torch import Tensor, nn

from prunekit.analysis import Analysis
from prunekit.errors import ConfigError
from prunekit.graph.groups import Units


class Importance(Protocol):
    """A function or an object that gives one score a unit. Within a group, the lowest go first."""

    def __call__(self, model: nn.Module, analysis: Analysis, /) -> np.ndarray | Tensor:
        """`len(analysis.alive)` scores. `scores[group.units]` are those of one of `analysis.groups`."""


def parameter_slices(model: nn.Module, analysis: Analysis) -> Iterator[tuple[str, Units, Tensor]]:
    """For each prunable axis of each parameter: its key, the unit of each position, and one row of values for each."""
    for key, parameter in model.named_parameters():
        for axis, units in analysis.graph.tensors.get(key, {}).items():
            yield key, analysis.left(units), parameter.detach().movedim(axis, 0).reshape(parameter.shape[axis], -1)


def checked_scores(importance: Importance, model: nn.Module, analysis: Analysis) -> np.ndarray:
    if not callable(importance):
        raise ConfigError(f"importance must be a function of the model and its analysis, not {importance!r}.")
    result = importance(model, analysis)
    scores = result.detach().cpu().double().numpy() if isinstance(result, Tensor) else np.asarray(result)
    if scores.shape != analysis.alive.shape:
        raise ConfigError(
            f"importance must return one score a unit, {len(analysis.alive)} in all (`len(analysis.alive)`), "
            f"and returned a {type(result).__name__} of shape {scores.shape}."
        )
    if np.isnan(scores[analysis.alive][1:]).any():
        raise ConfigError(
            "importance returned NaN, by which channels cannot be ranked. Check the weights and the data."
        )
    return scores
