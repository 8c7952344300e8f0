"""Working out `num_heads`, a split size and their like from the shapes of weights that came without their plan."""

import math
from collections import Counter
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from torch import nn

from prunekit.checkpoint.keys import prefixes
from prunekit.errors import CheckpointError
from prunekit.surgery import attribute_uses as uses
from prunekit.surgery.mirrored_widths import mirrored_names
from prunekit.surgery.parent_attributes import constant_buffers, dense_numbers_of, key_of

Shapes = Mapping[str, list[int]]

_KEEP_THE_PLAN = (
    "Load a checkpoint or a .safetensors export, which hold the plan; or keep `Plan.of(pruned)` with `plan.save`, and "
    "apply it before loading. In a `save_pretrained` folder, save it as prunekit_plan.json."
)


class _Axis(NamedTuple):
    key: str  # of its tensor, within the module
    dense: int
    share: Fraction  # that is left
    side: str  # "out" or "in" for a layer's weight, and otherwise empty


def infer_attributes(model: nn.Module, dense: Shapes, new: Shapes, source: str) -> dict[str, int]:
    """The parents' numbers that go with the `new` shapes. Raises if one of them could have several values."""
    changed = [key for key in new if new[key] != dense[key]]
    if not changed:
        return {}
    found = {}
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = key_of(path, "")
        mirrored = mirrored_names(module)  # which follow by themselves
        numbers = {name: n for name, n in dense_numbers_of(module).items() if n > 1 and name not in mirrored}
        if not numbers:
            continue
        # A module without tensors, such as a norm without weights, is judged by those around it.
        around = next(start for start in reversed([*prefixes(prefix)]) if any(key.startswith(start) for key in new))
        if not any(key.startswith(around) for key in changed):
            continue
        axes = [
            _Axis(key.removeprefix(around), size, Fraction(left, size), _side(key, axis, dense, new))
            for key in new
            if key.startswith(around)
            for axis, (size, left) in enumerate(zip(dense[key], new[key], strict=True))
            if size
        ]
        for name, shares in _possible_shares(module, numbers, axes).items():
            values = {numbers[name] * share for share in shares}
            if len(values) != 1 or (value := values.pop()).denominator != 1:
                raise CheckpointError(
                    f"{source} holds pruned weights without their plan, and their shapes do not say what "
                    f"'{prefix}{name}' must become. {_KEEP_THE_PLAN}"
                )
            if value != numbers[name]:
                found[prefix + name] = int(value)
    return found


def refuse_narrower_twin(
    model: nn.Module, dense: Shapes, new: Shapes, attributes: Mapping[str, int], source: str
) -> None:
    """Raise if the shapes fit a dense model that was built narrower, which would compute something else with them.

    Such a model has the same share of every width. It keeps its number of heads and of norm groups, where pruning
    keeps their size, and it derives its scales from its own widths.
    """
    changed = {(was, now) for key in new for was, now in zip(dense[key], new[key], strict=True) if was != now}
    shares = {Fraction(now, was) for was, now in changed}
    if len(shares) != 1:
        return
    share, scales = shares.pop(), [was**power for was, _ in changed for power in (0.5, -0.5)]
    for path, module in model.named_modules():
        keys = [key for key in new if key.startswith(key_of(path, "")) and new[key] != dense[key]]
        if not keys:
            continue
        counts = {
            name: value
            for name, value in dense_numbers_of(module).items()
            if uses.names_head_count(name) and attributes.get(key_of(path, name), value) != value
        }
        if isinstance(module, nn.MultiheadAttention):
            counts["num_heads"] = module.num_heads
        elif isinstance(module, nn.GroupNorm) and 1 < module.num_groups < module.num_channels:
            counts["num_groups"] = module.num_groups
        width = min(was for key in keys for was, now in zip(dense[key], new[key], strict=True) if was != now)
        in_doubt = [name for name, count in counts.items() if width * share % count == 0]
        in_doubt += [
            name
            for name, value in vars(module).items()
            if not counts and type(value) is float and "scal" in name and any(math.isclose(value, s) for s in scales)
        ]
        if in_doubt:
            raise CheckpointError(
                f"{source} has {share} of each of this model's widths, and no plan. It may be pruned, or belong to "
                f"another architecture that was built narrower, and '{key_of(path, in_doubt[0])}' differs between the "
                f"two. If it is dense, build the model at its widths. If it is pruned: {_KEEP_THE_PLAN}"
            )


def _side(key: str, axis: int, dense: Shapes, new: Shapes) -> str:
    """A matrix may be stored as (in, out). Its bias tells, unless both sides are alike before and after the cut."""
    if not key.endswith("weight") or len(dense[key]) < 2 or axis > 1:
        return ""
    bias = key.removesuffix("weight") + "bias"
    is_turned = any(shapes.get(bias) == shapes[key][1:] != shapes[key][:1] for shapes in (dense, new))
    return ("out", "in")[axis ^ is_turned]


def _possible_shares(module: nn.Module, numbers: dict[str, int], axes: list[_Axis]) -> dict[str, set[Fraction]]:
    """For each number that may have changed, the shares of it that may be left."""
    read, sized, buffers = uses.names_read(module), uses.size_arguments(module), constant_buffers(module)
    shares: dict[str, set[Fraction]] = {}
    counts = [name for name in numbers if uses.names_head_count(name) and ("head" in name or name in sized)]
    channels = _shares_of_head_channels(axes) if counts else set()
    is_attention = bool(counts) and (len(channels) == 1 or not read.isdisjoint(counts))
    for name, value in numbers.items():
        attribute = uses.attribute_of(name)
        as_long = [axis for axis in axes if axis.dense == value]
        if name in buffers:
            own = [axis for axis in as_long if "." not in axis.key]
            shares[name] = {axis.share for axis in own or as_long}
        elif is_attention and name in counts:
            shares[name] = _shares_of_heads(value, channels, numbers, axes, read)
        elif is_attention and uses.names_attention_width(name):
            if any(axis.side and axis.share in channels for axis in as_long):
                shares[name] = channels
        elif is_attention and any(value == numbers[count] for count in counts) and uses.names_width(attribute):
            continue  # the size of a head, which equals their number by chance
        elif attribute in sized and uses.names_width(attribute) is not False:
            shares[name] = _shares_of_size(value, axes, sized[attribute], bool(uses.names_width(attribute)))
    return {name: found for name, found in shares.items() if found}


def _shares_of_size(size: int, axes: list[_Axis], names: frozenset[str], is_width: bool) -> set[Fraction]:
    """The shares of a number that `view` or `split` gets, by the tensors whose `names` the same methods use."""
    near = [axis for axis in axes if axis.key.partition(".")[0] in names]
    first = next((axis for axis in near if axis.side == "out"), None)
    if "split" in names and first and first.dense >= 2 * size and (first.share == 1 or first.dense / size in (2, 3)):
        matches = [first]
    else:
        matches = [axis for axis in near if axis.dense == size]
    if not matches:
        return {axis.share for axis in axes if axis.dense == size and is_width}
    is_certain = is_width or all("." not in axis.key and not axis.side for axis in matches)
    return {axis.share for axis in matches} | (set() if is_certain else {Fraction(1)})  # it may match by chance


def _shares_of_head_channels(axes: list[_Axis]) -> set[Fraction]:
    """The share of the heads' channels: by the layers' names, or as more rows write them than read them."""
    if named := {axis.share for axis in axes if axis.side == "out" and uses.names_queries(axis.key)}:
        return named
    surplus: Counter[Fraction] = Counter()
    for axis in axes:
        if axis.side:
            surplus[axis.share] += axis.dense if axis.side == "out" else -axis.dense
    return {share for share, rows in surplus.items() if rows > 0} or set(surplus)


def _shares_of_heads(
    heads: int, channels: set[Fraction], numbers: dict[str, int], axes: list[_Axis], read: frozenset[str]
) -> set[Fraction]:
    """The shares of a head count. Where the embedding lost as much as the heads, each may be narrower instead."""
    inputs = [axis for axis in axes if axis.side == "in"]
    embedding = [axis for axis in inputs if uses.names_queries(axis.key)] or inputs[:1]
    if channels == {1} or all(axis.share not in channels for axis in embedding):
        return channels
    if by_head := {axis.share for axis in axes if axis.dense == heads and not axis.side and axis.share != 1}:
        return by_head  # a bias or a scale for each head
    widths = {axis.dense for axis in axes if axis.side}
    sizes = [value for name, value in numbers.items() if name in read and uses.names_attention_width(name)]
    if any(size * heads in widths for size in sizes):
        return channels  # the code fixes the size of a head
    if any(axis.dense == heads and "table" in axis.key for axis in axes):
        return {Fraction(1)}
    return {Fraction(1), *(share for share in channels if (heads * share).denominator == 1)}
