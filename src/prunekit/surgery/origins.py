"""Where a shrunk tensor came from.

The record is plain data on the layer itself, so it follows the layer through copies and pickles, under any prefix.
It is what lets a model that is pruned twice have one plan. The layer's parent keeps a second copy, for when the layer
is replaced by an equal one, as BatchNorm is by SyncBatchNorm.
"""

from collections.abc import Sequence
from typing import TypedDict

import torch
from torch import nn

from prunekit.surgery.tensors import AxisIndices, named_tensors
from prunekit.utils.torch_compat import own_buffers, own_children, own_parameters

ORIGINS = "_prunekit_origins"
_CHILDREN = "_prunekit_child_origins"


class Origin(TypedDict):
    dense: list[int]
    groups: int  # of the dense layer: a grouped convolution with one group left looks like an ordinary one
    base: list[int]  # the shape that `kept` indexes: the dense one, unless weights came without their plan
    kept: dict[int, list[int]]


def origins(model: nn.Module) -> dict[str, Origin]:
    """The origin of every tensor whose size is set, by state_dict key."""
    recover_origins(model)
    slots = named_tensors(model).items()
    return {key: origin_of(module, name) for key, (module, name, x) in slots if not nn.parameter.is_lazy(x)}


def origin_of(module: nn.Module, name: str) -> Origin:
    """The origin of one tensor. A module that replaced another knows it only after `recover_origins`."""
    known: Origin | None = vars(module).get(ORIGINS, {}).get(name)
    if known:
        return known
    shape = list(getattr(module, name).shape)
    groups = vars(module).get("groups")
    return Origin(dense=shape, groups=groups if isinstance(groups, int) else 1, base=shape, kept={})


def has_dense_shapes(module: nn.Module) -> bool:
    """Whether none of the module's own tensors is smaller than it was built."""
    shapes = _shapes(module)
    return all(shapes.get(name) in (None, origin["dense"]) for name, origin in vars(module).get(ORIGINS, {}).items())


def next_origin(before: Origin, shape: Sequence[int], cut: AxisIndices | None) -> Origin:
    """The origin after a cut, or after a resize to `shape` by unknown indices."""
    if cut is None:
        return {**before, "base": list(shape), "kept": {}}
    kept = dict(before["kept"])
    for axis, indices in cut.items():
        chosen = torch.as_tensor(indices).tolist()
        kept[axis] = [kept[axis][index] for index in chosen] if axis in kept else chosen
    return {**before, "kept": kept}


def set_origin(module: nn.Module, name: str, kept: dict[int, list[int]] | None) -> None:
    """Record which dense indices a tensor holds, or with None that they are unknown."""
    before = origin_of(module, name)
    base = list(getattr(module, name).shape) if kept is None else before["dense"]
    vars(module)[ORIGINS] = {**vars(module).get(ORIGINS, {}), name: {**before, "base": base, "kept": kept or {}}}


def back_up_origins(model: nn.Module) -> None:
    """Give every parent a copy of its children's records, with the shapes that they describe."""
    for parent in model.modules():
        copies = {
            name: (vars(child)[ORIGINS], _shapes(child))
            for name, child in own_children(parent).items()
            if child is not None and ORIGINS in vars(child)
        }
        if copies:
            vars(parent)[_CHILDREN] = copies


def recover_origins(model: nn.Module) -> None:
    """Give a module the record of the one that it replaced, if their tensors have the same names and shapes."""
    for parent in model.modules():
        for name, (record, shapes) in vars(parent).get(_CHILDREN, {}).items():
            child = own_children(parent).get(name)
            if child is not None and ORIGINS not in vars(child) and _shapes(child) == shapes:
                vars(child)[ORIGINS] = record


def _shapes(module: nn.Module) -> dict[str, list[int]]:
    own = {**own_parameters(module), **own_buffers(module)}
    return {name: list(x.shape) for name, x in own.items() if x is not None and not nn.parameter.is_lazy(x) and x.ndim}
