"""Telling whether two ops of two steps do the same to channels, whatever the batch size and the widths are.

Each tensor has a *lineage*, a number that is equal for two tensors whose channels are certain to lie alike. An op's
*signature* is its name and its axes, with its inputs' lineages. A step whose signatures have all been seen ties no
channels that were not tied before.
"""

import functools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from prunekit.analysis.wiring.step_log import Value
from prunekit.graph.layers import KINDS
from prunekit.graph.op import RULES
from prunekit.graph.rules.elementwise import broadcast, factory, is_pointwise, same_as_input
from prunekit.graph.rules.reshaping import repeat, reshape
from prunekit.graph.rules.spatial import resample
from prunekit.utils.ops import SIZED_SPLITS

INDEXING = {"getitem", "setitem", "narrow", "select"}
_AXES = range(-6, 6)  # a whole number among an op's arguments may name an axis if it lies here


def signature_of(name: str, arguments: tuple[Sequence[Any], dict[str, Any]], inputs: list[Value], ndim: int) -> int:
    args, kwargs = arguments
    if name in INDEXING:
        details: list[Any] = [
            ":" if type(item) is slice and item == slice(None) else type(item).__name__ for item in _flat(args[1:2])
        ]
        details += [args[1]] * (name in ("narrow", "select") and len(args) > 1)
    elif name in SIZED_SPLITS:  # the sizes follow a cut, and may become as small as an axis's number
        details = [args[2] if len(args) > 2 else kwargs.get("dim", 0)]
    elif _takes_axes(name):
        details = [item for item in _flat([*args, *kwargs.values()]) if type(item) is int and item in _AXES]
    else:
        details = []
    # Where coordinates and indices come from changes with each batch, and says nothing of channels.
    if RULES.get(name) is resample:
        inputs = inputs[:1]
    elif not is_elementwise_op(name):
        inputs = [value for value in inputs if value.dtype.is_floating_point]
    return hash((stable_hash(f"{name}{details}"), ndim, *[value.lineage for value in inputs]))


def bounds_of(arguments: Sequence[Any]) -> int:
    """A hash of an index's numbers, but for those on the first axis, which follow the batch."""
    items = list(_flat(arguments[:1]))[1:] + list(arguments[1:])
    return zlib.crc32(repr([item for item in items if type(item) in (int, slice)]).encode())


def _flat(items: Sequence[Any]) -> Iterator[Any]:
    for item in items:
        if type(item) in (list, tuple):
            yield from _flat(item)
        else:
            yield item


@functools.cache
def _takes_axes(name: str) -> bool:
    """False for the ops whose numbers are sizes, which follow the batch and the widths, or plain operands."""
    takes_sizes = RULES.get(name) in (reshape, repeat, factory, resample) or name in KINDS or name.endswith("_norm")
    return not (takes_sizes or is_elementwise_op(name))


@functools.cache
def is_elementwise_op(name: str) -> bool:
    return RULES[name] in (broadcast, same_as_input) if name in RULES else is_pointwise(name)


def lineage_of_result(
    name: str, signature: int | None, is_elementwise: bool, inputs: list[Value], shape: tuple[int, ...]
) -> int:
    """It holds as little history as it can, or a stream that skips blocks at random would be new in every step."""
    known = [value for value in inputs if value.lineage]
    if signature is None:
        return known[0].lineage
    if is_elementwise and (alike := [value for value in known if value.shape == shape and not value.is_static]):
        return min(alike).lineage  # it has tied them all, and the oldest is the stream itself
    weights = [value.lineage for value in known if value.is_static]
    if weights and (name in KINDS or name.endswith("_norm")) and not inputs[0].is_static:
        return hash((stable_hash(name), *weights))
    return signature


@functools.lru_cache(maxsize=2**16)
def stable_hash(text: str) -> int:
    """Python's own hash of a string differs between processes, and signatures go into checkpoints."""
    return zlib.crc32(text.encode()) + 1
