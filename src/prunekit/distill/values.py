"""Picking, replacing and copying parts of what a module takes or returns."""

import copy
from collections.abc import Mapping
from typing import Any

from prunekit.utils.nested import Address, items_of, tensors_in


class Arguments(dict[int | str, Any]):
    """A call's arguments, by position and by keyword."""

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> "Arguments":
        return cls([*enumerate(args), *kwargs.items()])

    def split(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args = tuple(value for key, value in self.items() if isinstance(key, int))
        return args, {key: value for key, value in self.items() if isinstance(key, str)}


def detached_copy(value: Any) -> Any:
    """A deep copy, outside any autograd graph."""
    return copy.deepcopy(value, {id(tensor): tensor.detach().clone() for tensor in tensors_in(value)})


def locate(value: Any, keys: Address) -> tuple[Address, Any]:
    """The item at `keys` and its plain address. A number that is no key is a position. Raises LookupError."""
    address: Address = ()
    for key in keys:
        inside = items_of(value)
        if key not in inside:
            if key in getattr(value, "_fields", ()):
                key = value._fields.index(key)
            elif isinstance(key, int) and -len(inside) <= key < len(inside):
                key = list(inside)[key]
            else:
                raise LookupError(f"its items are {list(inside)}" if inside else f"it is a {type(value).__name__}")
        address, value = (*address, key), inside[key]
    return address, value


def replaced(value: Any, address: Address, new: Any) -> Any:
    """`value` with `new` at `address`. The containers on the way are copied."""
    if not address:
        return new
    key, inside = address[0], items_of(value)
    inside[key] = replaced(inside[key], address[1:], new)
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(list(inside.values()))
    clone = copy.copy(value)
    (clone if isinstance(value, Mapping) else vars(clone))[key] = inside[key]
    return clone
