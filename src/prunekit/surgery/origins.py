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
_SHRUNK_CHILDREN = "_prunekit_shrunk_children"  # for each child by name, whether it held a shrunk tensor at any depth
_REBUILT = "_prunekit_rebuilt"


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
    records = vars(module).get(ORIGINS, {})
    return all(_shapes(module).get(name) in (None, origin["dense"]) for name, origin in records.items())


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


def masked_origins(model: nn.Module) -> dict[str, Origin]:
    """The origins of the tensors that `torch.nn.utils.prune` has renamed since, by the keys that they get back."""
    return {
        f"{path}.{name}".removeprefix("."): origin
        for path, module in model.named_modules(remove_duplicate=False)
        for name, origin in vars(module).get(ORIGINS, {}).items()
        if f"{name}_orig" in own_parameters(module) and f"{name}_mask" in own_buffers(module)
    }


def has_rebuilt_layers(model: nn.Module) -> bool:
    """Whether new layers have taken the place of shrunk ones, as after folding. Their dense sizes are unknown."""
    return any(vars(parent).get(_REBUILT) or _is_rebuilt(parent) for parent in model.modules())


def remember_rebuilt_layers(model: nn.Module) -> None:
    """Call it before a cut, which would give the new layers records that take their present sizes for dense."""
    for parent in filter(_is_rebuilt, model.modules()):
        vars(parent)[_REBUILT] = True


def _is_rebuilt(parent: nn.Module) -> bool:
    before = vars(parent).get(_SHRUNK_CHILDREN)
    if not before:
        return False
    children = _children(parent)
    lost = {name for name, was_shrunk in before.items() if was_shrunk and not _has_record(children.get(name))}
    new = [child for name, child in children.items() if name in lost or name not in before]
    return bool(lost) and any(_has_weights_of_its_own(child) for child in new)


def _has_weights_of_its_own(module: nn.Module) -> bool:
    """False for a mere wrapper around a layer that has its record."""
    return not _has_record(module) and (bool(_shapes(module)) or any(map(_has_weights_of_its_own, module.children())))


def _has_record(module: nn.Module | None) -> bool:
    return module is not None and (ORIGINS in vars(module) or _SHRUNK_CHILDREN in vars(module))


def _children(parent: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in own_children(parent).items() if child is not None}


def back_up_origins(model: nn.Module) -> bool:
    """Give every parent a copy of its children's records. Returns whether `model` holds a shrunk tensor."""
    children = _children(model)
    shrunk = {name: back_up_origins(child) for name, child in children.items()}
    if any(shrunk.values()) or _SHRUNK_CHILDREN in vars(model):
        vars(model)[_SHRUNK_CHILDREN] = shrunk
    if copies := {name: (vars(x)[ORIGINS], _shapes(x)) for name, x in children.items() if ORIGINS in vars(x)}:
        vars(model)[_CHILDREN] = copies
    return any(shrunk.values()) or not has_dense_shapes(model)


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
