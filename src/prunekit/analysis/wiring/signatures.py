"""Telling whether two ops of two steps do the same to channels, whatever the batch size and the widths are.

Each tensor has a *lineage*, a number that is equal for two tensors whose channels are certain to lie alike. An op's
*signature* is its name and its axes, with its inputs' lineages. A step whose signatures have all been seen ties no
channels that were not tied before.
"""

import functools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from prunekit.analysis.wiring.step_log import Entry, Value, traced_key
from prunekit.graph import Graph
from prunekit.graph.layers import KINDS, input_position, weight_axes
from prunekit.graph.op import RULES
from prunekit.graph.rules.elementwise import broadcast, factory, is_pointwise, same_as_input
from prunekit.graph.rules.reshaping import repeat, reshape
from prunekit.graph.rules.spatial import resample
from prunekit.utils.ops import SIZED_SPLITS

_INDEXING = {"getitem", "setitem", "narrow", "select"}
_AXES = range(-6, 6)  # a whole number among an op's arguments may name an axis if it lies here


def sign(entry: Entry, graph: Graph | None) -> tuple[int | None, bool]:
    """Fill in the entry's outputs. Returns its signature, and whether it may tie channels that can be pruned."""
    name, inputs = entry.name, entry.inputs
    if entry.is_module:
        for address, value in entry.output.items():
            value.lineage, value.may_shrink = stable_hash(f"{name}{address}"), True
        return hash((stable_hash(name), *[value.lineage for value in inputs])), True
    sized = [value for value in inputs if value.shape or value.lineage]
    may_shrink = any(value.may_shrink for value in inputs)
    is_static = bool(sized) and all(value.is_static for value in sized)
    signature, lineage = None, 0
    if any(value.lineage for value in inputs):
        is_elementwise = _is_elementwise(name) or (name == "view_as" and len(set(inputs)) == 1)
        axes, bounds = numbers_of(name, entry.args, entry.kwargs)
        if len(set(sized)) > 1 or not is_elementwise:
            signature = _signature(entry, axes)
        lineage = _lineage_of_result(entry, signature, is_elementwise)
        if signature is not None and name in _INDEXING:  # new bounds need a check, and do not make what follows new
            signature = hash((signature, zlib.crc32(bounds.encode())))
    writes_prunable = may_shrink and _writes_prunable(entry, graph)
    for position, value in enumerate(entry.outputs):
        value.lineage, value.may_shrink, value.is_static = lineage and lineage + position, writes_prunable, is_static
    return signature, signature is not None and may_shrink and not is_static


@functools.cache
def has_flat_arguments(name: str) -> bool:
    """True for layers, norms and elementwise ops, which take no list of tensors and name no axis."""
    return name in KINDS or name.endswith("_norm") or _is_elementwise(name)


@functools.cache
def may_make_channels(name: str) -> bool:
    """True for the ops that are told their result's sizes, one of which the code may have read from a feature."""
    return RULES.get(name) in (factory, repeat)


def numbers_of(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[str, str]:
    """The axes that an op names. And an index's bounds, but for those on the first axis, which follow the batch."""
    axes: list[Any] = []
    bounds = []
    if name in _INDEXING:
        index = list(_flat(args[1:2]))
        axes = [":" if type(item) is slice and item == slice(None) else type(item).__name__ for item in index]
        if name in ("narrow", "select") and len(args) > 1:
            axes.append(args[1])
        bounds = [item for item in (*index[1:], *args[2:]) if type(item) in (int, slice)]
    elif name in SIZED_SPLITS:  # the sizes follow a cut, and may become as small as an axis's number
        axes = [args[2] if len(args) > 2 else kwargs.get("dim", 0)]
    elif not (has_flat_arguments(name) or RULES.get(name) in (reshape, repeat, factory, resample)):  # those take sizes
        axes = [item for item in _flat([*args, *kwargs.values()]) if type(item) is int and item in _AXES]
    return repr(axes), repr(bounds)


@functools.lru_cache(maxsize=2**16)
def stable_hash(text: str) -> int:
    """Python's own hash of a string differs between processes, and signatures go into checkpoints."""
    return zlib.crc32(text.encode()) + 1


def _signature(entry: Entry, axes: str) -> int:
    inputs = entry.inputs
    # Where coordinates and indices come from changes with each batch, and says nothing of channels.
    if RULES.get(entry.name) is resample:
        inputs = inputs[:1]
    elif not _is_elementwise(entry.name):
        inputs = [value for value in inputs if value.dtype.is_floating_point]
    return hash((stable_hash(entry.name + axes), len(entry.outputs[0].shape), *[value.lineage for value in inputs]))


def _lineage_of_result(entry: Entry, signature: int | None, is_elementwise: bool) -> int:
    """It holds as little history as it can, or a stream that skips blocks at random would be new in every step."""
    known: list[Value] = [value for value in entry.inputs if value.lineage]
    if signature is None:
        return known[0].lineage
    alike = [value for value in known if value.shape == entry.outputs[0].shape and not value.is_static]
    if is_elementwise and alike:  # it has tied them all, and the oldest is the stream itself
        return min(alike, key=lambda value: value.serial).lineage
    weights = [value.lineage for value in known if value.is_static]
    is_layer = entry.name in KINDS or entry.name.endswith("_norm")
    if weights and is_layer and not entry.inputs[input_position(entry.name)].is_static:
        return hash((stable_hash(entry.name), *weights))
    return signature


def _writes_prunable(entry: Entry, graph: Graph | None) -> bool:
    """False for a layer whose outputs stay whole, so that the loss code behind a head needs no check."""
    at = input_position(entry.name) + 1
    if entry.name not in KINDS or graph is None or len(entry.inputs) <= at or not entry.inputs[at].weight:
        return True
    kind, axes = KINDS[entry.name], graph.tensors.get(traced_key(graph, entry.inputs[at].weight), {})
    return weight_axes(kind)[1] in axes or (kind == "conv_transpose" and bool(axes))


@functools.cache
def _is_elementwise(name: str) -> bool:
    return RULES[name] in (broadcast, same_as_input) if name in RULES else is_pointwise(name)


def _flat(items: Sequence[Any]) -> Iterator[Any]:
    for item in items:
        if type(item) in (list, tuple):
            yield from _flat(item)
        else:
            yield item
