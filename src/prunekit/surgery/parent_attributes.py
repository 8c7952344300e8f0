"""The numbers that a module keeps about the widths of its children, such as `num_heads` or a split size.

A key is a module's path and an attribute's name, "blocks.0.attn.num_heads", or "block.sizes[1]" for an item of a
list or tuple. A constant buffer that is not saved, such as BEiT's `k_bias` of zeros, counts as one number: its length.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from prunekit.errors import UnsupportedError
from prunekit.utils.torch_compat import ConvNd, NormBase, own_buffers, own_parameters, unsaved_buffers

DENSE_VALUES = "_prunekit_dense_values"  # on each module whose numbers have changed, by name
MIRRORED_VALUES = "_prunekit_mirrored_values"  # the same for those that mirrored_widths.py changes

_FOLLOW_THEIR_TENSORS = (ConvNd, NormBase, nn.Linear, nn.Embedding, nn.MultiheadAttention, nn.RNNBase)
_LONGEST_SEQUENCE = 16


def key_of(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def constant_buffers(module: nn.Module) -> dict[str, Tensor]:
    """The module's unsaved vectors whose entries are all equal."""
    if isinstance(module, _FOLLOW_THEIR_TENSORS):
        return {}
    unsaved = {name: own_buffers(module).get(name) for name in sorted(unsaved_buffers(module))}
    vectors = {name: x for name, x in unsaved.items() if x is not None and x.ndim == 1 and len(x) and not x.is_meta}
    return {name: x for name, x in vectors.items() if x.is_floating_point() and bool((x == x[0]).all())}


def numbers_of(module: nn.Module) -> dict[str, int]:
    """The numbers of this module alone that could be widths, by name."""
    if isinstance(module, _FOLLOW_THEIR_TENSORS):
        return {}
    found = {name: len(buffer) for name, buffer in constant_buffers(module).items()}
    for name, value in vars(module).items():
        if name == "normalized_shape" and own_parameters(module).get("weight") is not None:
            continue  # it follows that weight
        if type(value) in (list, tuple) and len(value) <= _LONGEST_SEQUENCE:
            found |= {f"{name}[{index}]": item for index, item in enumerate(value) if type(item) is int}
        elif type(value) is int:
            found[name] = value
    return found


def dense_numbers_of(module: nn.Module) -> dict[str, int]:
    """The module's numbers, as `numbers_of` finds them, with their values from before any cut."""
    return {**numbers_of(module), **vars(module).get(MIRRORED_VALUES, {}), **vars(module).get(DENSE_VALUES, {})}


def _value(module: nn.Module, name: str) -> int:
    attribute, _, index = name.removesuffix("]").partition("[")
    value = getattr(module, attribute)
    return len(value) if isinstance(value, Tensor) else value[int(index)] if index else value


def changed_numbers(model: nn.Module) -> dict[str, tuple[int, int]]:
    """By key, the dense value and today's."""
    return {
        key_of(path, name): (dense, _value(module, name))
        for path, module in model.named_modules(remove_duplicate=False)
        for name, dense in vars(module).get(DENSE_VALUES, {}).items()
    }


def locate(model: nn.Module, values: Mapping[str, int]) -> list[tuple[nn.Module, str, int]]:
    """The arguments for `set_number`. Raises if the model lacks one of the numbers."""
    found = []
    for key, value in values.items():
        path, _, name = key.rpartition(".")
        module = model.get_submodule(path)
        if name not in numbers_of(module):
            raise UnsupportedError(
                f"'{key}' must follow the cut, but it is no longer the whole number or the constant buffer that it was "
                f"when the model was traced. Exclude '{path}' from pruning."
            )
        found.append((module, name, value))
    return found


def set_number(module: nn.Module, name: str, value: int) -> None:
    before = vars(module).get(MIRRORED_VALUES, {}).get(name, _value(module, name))
    dense = {name: before, **vars(module).get(DENSE_VALUES, {})}
    vars(module)[DENSE_VALUES] = {other: was for other, was in dense.items() if (other, was) != (name, value)}
    attribute, _, index = name.removesuffix("]").partition("[")
    old: Any = getattr(module, attribute)
    if isinstance(old, Tensor):
        own_buffers(module)[attribute] = old[:1].repeat(value)
    elif index:  # a new list, since the old one may be shared with other modules
        vars(module)[attribute] = type(old)(value if at == int(index) else item for at, item in enumerate(old))
    else:
        vars(module)[attribute] = value
