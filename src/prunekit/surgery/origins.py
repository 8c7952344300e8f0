"""Where a shrunk tensor came from.

The record is plain data on the layer itself, so it follows the layer through copies and pickles, under any prefix.
It is what lets a model that is pruned twice have one plan.
"""

from collections.abc import Sequence
from typing import TypedDict

import torch
from torch import nn

from prunekit.surgery.tensors import AxisIndices

ORIGINS = "_prunekit_origins"


class Origin(TypedDict):
    dense: list[int]
    groups: int  # of the dense layer: a grouped convolution with one group left looks like an ordinary one
    base: list[int]  # the shape that `kept` indexes: the dense one, unless weights came without their plan
    kept: dict[int, list[int]]


def origin_of(module: nn.Module, name: str) -> Origin:
    known: Origin | None = vars(module).get(ORIGINS, {}).get(name)
    if known:
        return known
    shape = list(getattr(module, name).shape)
    groups = vars(module).get("groups")
    return Origin(dense=shape, groups=groups if isinstance(groups, int) else 1, base=shape, kept={})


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
