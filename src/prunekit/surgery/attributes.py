"""The attributes in which a layer repeats the sizes of its tensors."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.weight_norm import WeightNorm

from prunekit.surgery.origins import origin_of
from prunekit.utils.torch_compat import (
    ConvNd,
    NormBase,
    forward_hooks,
    own_buffers,
    own_parameters,
    refresh_flat_weights,
)

# Names under which other layers keep the length of their one-dimensional tensors.
_WIDTH_NAMES = ("num_features", "num_channels", "num_parameters")
# How many channels one group of the dense layer has. With one group left, nothing else says whether it had more.
_GROUP_SIZE = "_prunekit_group_size"


def resized_attributes(module: nn.Module, shapes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    """The attributes that `module` needs once its own tensors have the new `shapes`."""
    weight = shapes.get("weight")
    if weight and _is_convolution(module):
        return _convolution(module, weight)
    if weight and isinstance(module, nn.Linear):
        return {"out_features": weight[0], "in_features": weight[1]}
    if weight and isinstance(module, nn.Embedding):
        return {"embedding_dim": weight[1]}
    if weight and hasattr(module, "normalized_shape"):
        return {"normalized_shape": _normalized_shape(module.normalized_shape, weight)}
    lengths = {shape[0] for shape in shapes.values() if len(shape) == 1}
    if len(lengths) != 1:
        return {}
    (width,) = lengths
    if isinstance(module, nn.GroupNorm):
        size = vars(module).get(_GROUP_SIZE, module.num_channels // module.num_groups)
        return {"num_channels": width, "num_groups": max(1, width // size), _GROUP_SIZE: size}
    if isinstance(module, NormBase):
        return {"num_features": width}
    old_widths = {len(getattr(module, name)) for name, shape in shapes.items() if len(shape) == 1}
    return {name: width for name in _WIDTH_NAMES if vars(module).get(name) in tuple(old_widths)}


def update_derived(model: nn.Module, changed: Collection[nn.Module]) -> None:
    """After the tensors of `changed` are replaced: update the layers that compute their weights, or list them."""
    for module in model.modules():
        is_changed, weight = module in changed, None
        if parametrize.is_parametrized(module):
            sources: Any = module.parametrizations
            is_changed |= any(originals in changed for originals in sources.values())
            if is_changed and "weight" in sources:
                weight = max(sources["weight"].parameters(recurse=False), key=torch.numel, default=None)
        if not is_changed:
            continue
        with torch.no_grad():
            for hook in forward_hooks(module)[0].values():
                if isinstance(hook, WeightNorm):
                    hook(module, ())
                    weight = module.weight if hook.name == "weight" else weight
            if weight is not None:
                vars(module).update(resized_attributes(module, {"weight": weight.shape}))
            if isinstance(module, nn.RNNBase | nn.RNNCellBase):
                _update_recurrent(module)


def _update_recurrent(module: Any) -> None:
    if isinstance(module, nn.RNNCellBase):
        module.input_size, module.hidden_size = module.weight_ih.shape[1], module.weight_hh.shape[1]
        return
    module.input_size = module.weight_ih_l0.shape[1]
    setattr(module, "proj_size" if module.proj_size else "hidden_size", module.weight_hh_l0.shape[1])
    with torch.enable_grad():
        refresh_flat_weights(module)


def _normalized_shape(before: Any, weight: Sequence[int]) -> Any:
    """A norm's new `normalized_shape`. Hand-written ones keep a number or a sequence, and may broadcast the weight."""
    if isinstance(before, int):
        return max(weight)
    return tuple(weight) if not isinstance(before, Sequence) or len(before) == len(weight) else (max(weight),)


def _is_convolution(module: nn.Module) -> bool:
    return isinstance(module, ConvNd) or {"in_channels", "out_channels", "groups"} <= vars(module).keys()


def _convolution(conv: Any, weight: Sequence[int]) -> dict[str, Any]:
    # A grouped convolution loses whole groups, so each keeps its size.
    whole, divided = (
        ("in_channels", "out_channels") if getattr(conv, "transposed", False) else ("out_channels", "in_channels")
    )
    if "weight" in own_parameters(conv) or "weight" in own_buffers(conv):
        dense = origin_of(conv, "weight")
        size, remembered = dense["dense"][0] // dense["groups"], {}
    else:  # a computed weight has no origin
        size = vars(conv).get(_GROUP_SIZE, getattr(conv, whole) // conv.groups)
        remembered = {_GROUP_SIZE: size}
    groups = max(1, weight[0] // size)
    return {whole: weight[0], divided: weight[1] * groups, "groups": groups, **remembered}
