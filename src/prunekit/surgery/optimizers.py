"""Carrying an optimizer over to shrunk parameters."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from prunekit.errors import UnsupportedError
from prunekit.surgery.tensors import AxisIndices, select

State = dict[Tensor, dict[str, Any]]


def sliced_state(optimizer: Optimizer, cuts: Mapping[Tensor, AxisIndices]) -> State:
    """The state that each cut parameter will have, keyed by the old parameter. Changes nothing."""
    return {
        old: {name: _slice(optimizer, name, value, old, axes) for name, value in optimizer.state[old].items()}
        for old, axes in cuts.items()
        if old in optimizer.state
    }


def _slice(optimizer: Optimizer, name: str, value: Any, old: Tensor, axes: AxisIndices) -> Any:
    if not isinstance(value, Tensor) or value.ndim == 0:
        return value
    if value.ndim == old.ndim and all(size in (1, full) for size, full in zip(value.shape, old.shape, strict=True)):
        # Adafactor's factors have size 1 along the axis that they average.
        return select(value, {axis: kept for axis, kept in axes.items() if value.shape[axis] == old.shape[axis]})
    if value.numel() == 1:
        return value
    if value.ndim == old.ndim - 1 and name.endswith(("_row", "_col", "_r", "_c")):
        # Other libraries' Adafactor drops the averaged axis: the last for rows, the one before for columns.
        dropped = old.ndim - (1 if name.endswith(("_row", "_r")) else 2)
        if value.shape == old.shape[:dropped] + old.shape[dropped + 1 :]:
            return select(value, {axis - (axis > dropped): kept for axis, kept in axes.items() if axis != dropped})
    raise UnsupportedError(
        f"{type(optimizer).__name__} keeps '{name}' with shape {tuple(value.shape)} for a parameter of shape "
        f"{tuple(old.shape)}, so it cannot be cut with it. Prune with SGD, Adam, AdamW or Adafactor."
    )


def replace_parameters(optimizer: Optimizer, new: Mapping[Tensor, Tensor], state: State) -> None:
    """Swap the parameters in place, so that groups keep their order and schedulers carry on."""
    for group in optimizer.param_groups:
        group["params"][:] = [new.get(parameter, parameter) for parameter in group["params"]]
    for old, values in state.items():
        del optimizer.state[old]
        optimizer.state[new[old]] = values


def drop_parameters(optimizer: Optimizer, gone: Collection[Tensor]) -> None:
    """A group may be left empty, so that schedulers carry on."""
    for group in optimizer.param_groups:
        staying = [position for position, parameter in enumerate(group["params"]) if parameter not in gone]
        for key in group.keys() & {"params", "param_names"}:
            group[key][:] = [group[key][position] for position in staying]
    for parameter in gone:
        optimizer.state.pop(parameter, None)
