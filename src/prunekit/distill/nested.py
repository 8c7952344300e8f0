"""Tensors inside dicts, lists, tuples and simple objects."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from prunekit.cut import Address


class Arguments(dict[int | str, Any]):
    """A call's arguments, by position and by keyword."""

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> "Arguments":
        return cls([*enumerate(args), *kwargs.items()])

    def split(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args = tuple(value for key, value in self.items() if isinstance(key, int))
        return args, {key: value for key, value in self.items() if isinstance(key, str)}


def items(value: Any) -> dict[Any, Any] | None:
    """A container's items, or None for anything else. An object with tensors as attributes is a container."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, Tensor | nn.Module | type) or not hasattr(value, "__dict__"):
        return None
    if dataclasses.is_dataclass(value) or any(isinstance(item, Tensor) for item in vars(value).values()):
        return dict(vars(value))
    return None


def with_items(container: Any, new: dict[Any, Any]) -> Any:
    if isinstance(container, list | tuple):
        return getattr(container, "_make", type(container))(list(new.values()))
    if isinstance(container, Mapping) and not hasattr(container, "__setitem__"):
        return new
    clone = copy.copy(container)
    store = clone if isinstance(clone, Mapping) else vars(clone)
    for key, item in new.items():
        store[key] = item  # type: ignore[index]
    return clone


def tensors(value: Any, address: Address = ()) -> Iterator[tuple[Address, Tensor]]:
    if isinstance(value, Tensor):
        yield address, value
    else:
        for key, item in (items(value) or {}).items():
            yield from tensors(item, (*address, key))


def map_tensors(function: Callable[[Tensor], Any], value: Any, other: Callable[[Any], Any] | None = None) -> Any:
    """`value` in new containers, with `function` applied to its tensors and `other` to everything else in it."""
    if isinstance(value, Tensor):
        return function(value)
    inside = items(value)
    if inside is None:
        return other(value) if other else value
    return with_items(value, {key: map_tensors(function, item, other) for key, item in inside.items()})


def detached_copy(value: Any) -> Any:
    """A deep copy, outside any autograd graph."""
    return map_tensors(lambda tensor: tensor.detach().clone(), value, copy.deepcopy)


def locate(value: Any, keys: Address) -> tuple[Address, Any]:
    """The item at `keys` and its plain address. A number that is no key is a position. Raises LookupError."""
    address: Address = ()
    for key in keys:
        inside = items(value) or {}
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
    inside = items(value) or {}
    return with_items(value, {**inside, address[0]: replaced(inside[address[0]], address[1:], new)})
