"""The widths that a module keeps only to build layers later, as a block does that folds its branches into one.

No pass reads them, so no rehearsal can find them. They are known by their names, and follow the layers inside the
module. Being worked out from the tensors, they are in no plan.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from prunekit.surgery import attribute_uses as uses
from prunekit.surgery.origins import origin_of
from prunekit.surgery.parent_attributes import DENSE_VALUES, MIRRORED_VALUES
from prunekit.utils.torch_compat import ConvNd, own_buffers, own_parameters

_WIDTH = r"(c|ch|chs|chans|channels?|features?|dims?|planes|size|width)"
_NAMES = {
    "inputs": re.compile(rf"in(p|put)?_?{_WIDTH}|{_WIDTH}_?in|c1|(embed_|num_)?(dims?|channels|chs)|d_model|ed"),
    "outputs": re.compile(rf"out(put)?_?{_WIDTH}|{_WIDTH}_?out|c2|num_features|(head_)?hidden_{_WIDTH}"),
    "groups": re.compile(r"(num_)?groups|g"),
}


class _Widths(NamedTuple):
    inputs: int
    outputs: int
    groups: int


def mirrored_names(module: nn.Module) -> dict[str, str]:
    """The module's attributes of this kind, each with the field of a layer's widths that it repeats."""
    kind: Any = type(module)
    return {name: side for name, side in _mirrored_names(kind).items() if type(vars(module).get(name)) is int}


@functools.lru_cache(maxsize=512)
def _mirrored_names(kind: type) -> dict[str, str]:
    names = uses.read_only_to_rebuild(kind)
    return {name: side for name in names for side, pattern in _NAMES.items() if pattern.fullmatch(name)}


def update_mirrored_widths(module: nn.Module) -> None:
    """Give each such attribute the width of the first layer (for outputs, the last) that had its dense value."""
    for name, side in mirrored_names(module).items():
        if name in vars(module).get(DENSE_VALUES, {}):
            continue
        recorded = vars(module).get(MIRRORED_VALUES, {})
        dense = recorded.get(name, vars(module)[name])
        widths = [getattr(now, side) for was, now in _layer_widths(module) if getattr(was, side) == dense]
        if widths and (width := widths[-1 if side == "outputs" else 0]) != vars(module)[name]:
            vars(module).update({name: width, MIRRORED_VALUES: {**recorded, name: dense}})


def _layer_widths(module: nn.Module) -> Iterator[tuple[_Widths, _Widths]]:
    """The dense widths and today's, of each layer with a weight. A norm counts as a depthwise layer."""
    for layer in module.modules():
        weight = {**own_buffers(layer), **own_parameters(layer)}.get("weight")
        if weight is not None and not nn.parameter.is_lazy(weight) and weight.ndim:
            origin = origin_of(layer, "weight")
            groups = layer.groups if isinstance(layer, ConvNd) else 1
            yield _widths(layer, origin["dense"], origin["groups"]), _widths(layer, list(weight.shape), groups)


def _widths(layer: nn.Module, shape: list[int], groups: int) -> _Widths:
    if len(shape) == 1:
        return _Widths(shape[0], shape[0], shape[0])
    if getattr(layer, "transposed", False) or isinstance(layer, nn.Embedding):
        return _Widths(shape[0], shape[1] * groups, groups)
    return _Widths(shape[1] * groups, shape[0], groups)
