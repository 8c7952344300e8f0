"""Pruning in one call: automatic with data, and by magnitude without."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from prunekit.analysis.sites import DEFAULT_CUTS, WIDTH
from prunekit.checkpoint.plan import Plan
from prunekit.errors import ConfigError
from prunekit.pruning.auto.pruner import AutoPruner, checked_cuts
from prunekit.pruning.importance import Importance, magnitudes
from prunekit.pruning.magnitude import UniformPruner
from prunekit.pruning.resources import Resource


def prune(
    model: nn.Module,
    example_input: Any,
    *,
    keep: float = 0.5,
    resource: str | Resource = "flops",
    round_to: int = 8,
    exclude: Iterable[str] = (),
    data: Iterable[Any] | None = None,
    samples: int = 512,
    cuts: Iterable[str] = DEFAULT_CUTS,
    importance: Importance | None = None,
    min_group_keep: float = 0.0,
    ignore_outputs: Iterable[str] = (),
) -> Plan:
    """Shrink `model` in place to the share `keep` of its cost.

    With `data`, this is `AutoPruner`. Without, every group loses about the same share of its channels, and the model
    is unusable until it is fine-tuned. Parameters are replaced, so build the optimizer afterwards. After an error the
    model is untouched. The options are `Pruner`'s.

    >>> import torch
    >>> net = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
    >>> prune(net, torch.zeros(1, 4), keep=0.5).pruned_shape("0.weight")
    [16, 4]

    Args:
        data: Batches, each in the form of `example_input` or a pair of that and labels, which are not used.
        samples: How many to calibrate on, from all over `data`.
        cuts: What may be cut, as for `AutoPruningCallback`. Without data, it is width alone.
        importance: `importance(model, analysis)` gives one score a unit. By default, the size of its weights.
    """
    options: dict[str, Any] = {
        "keep": keep,
        "resource": resource,
        "round_to": round_to,
        "min_group_keep": min_group_keep,
        "exclude": exclude,
        "ignore_outputs": ignore_outputs,
    }
    if data is not None and importance is not None:
        raise ConfigError("With data, prunekit measures the channels itself. Give data or importance, not both.")
    if data is not None:
        return AutoPruner(model, example_input, samples=samples, cuts=cuts, **options).prune(data)
    if WIDTH not in checked_cuts(cuts):
        raise ConfigError(f'Without data only widths can be cut. Give data, or add "width" to cuts={cuts!r}.')
    return UniformPruner(
        model, example_input, importance=magnitudes if importance is None else importance, **options
    ).prune(())
