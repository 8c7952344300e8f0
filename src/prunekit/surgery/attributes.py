"""The attributes in which a layer repeats the sizes of its tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from prunekit.surgery.origins import origin_of
from prunekit.utils.torch_compat import ConvNd, NormBase

# Names under which other layers keep the length of their one-dimensional tensors.
_WIDTH_NAMES = ("num_features", "num_channels", "num_parameters")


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
        return {"normalized_shape": tuple(weight)}
    lengths = {shape[0] for shape in shapes.values() if len(shape) == 1}
    if len(lengths) != 1:
        return {}
    (width,) = lengths
    if isinstance(module, nn.GroupNorm):
        return {"num_channels": width, "num_groups": width * module.num_groups // module.num_channels}
    if isinstance(module, NormBase):
        return {"num_features": width}
    old_widths = {len(getattr(module, name)) for name, shape in shapes.items() if len(shape) == 1}
    return {name: width for name in _WIDTH_NAMES if vars(module).get(name) in tuple(old_widths)}


def _is_convolution(module: nn.Module) -> bool:
    return isinstance(module, ConvNd) or {"in_channels", "out_channels", "groups"} <= vars(module).keys()


def _convolution(conv: Any, weight: Sequence[int]) -> dict[str, Any]:
    # A grouped convolution loses whole groups, so each keeps its size.
    dense = origin_of(conv, "weight")
    groups = max(1, weight[0] * dense["groups"] // dense["dense"][0])
    whole, per_group = weight[0], weight[1] * groups
    if getattr(conv, "transposed", False):
        return {"in_channels": whole, "out_channels": per_group, "groups": groups}
    return {"in_channels": per_group, "out_channels": whole, "groups": groups}
