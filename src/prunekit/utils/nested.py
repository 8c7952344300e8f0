"""Reaching the tensors inside whatever a model takes or returns."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

# Where a tensor sits in a module's arguments or result: dict keys and sequence positions, outermost first.
Address = tuple[str | int, ...]

# Objects such as an ImageList are opened, but not the web of objects behind a Trainer.
_OBJECT_DEPTH = 2


def _is_record(value: Any) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, nn.Module) and not callable(value)


def addressed(value: Any, kind: Any = Tensor, _at: Address = (), _depth: int = 0) -> Iterator[tuple[Address, Any]]:
    """Every tensor (or other `kind`) in `value`, in order, with the keys and positions that lead to it."""
    if isinstance(value, kind):
        yield _at, value
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from addressed(item, kind, (*_at, index), _depth)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from addressed(item, kind, (*_at, key), _depth)
    elif _depth < _OBJECT_DEPTH and _is_record(value):
        yield from addressed(vars(value), kind, _at, _depth + 1)


def tensors_in(value: Any) -> list[Tensor]:
    return [tensor for _, tensor in addressed(value)]


def items_of(value: Any) -> dict[Any, Any]:
    """One level of `value`, by key, position or attribute."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return {} if isinstance(value, Tensor) else dict(getattr(value, "__dict__", {}))


def map_nested(function: Callable[[Any], Any], value: Any, kind: Any = Tensor, _depth: int = 0) -> Any:
    """A copy of `value` with `function` applied to every tensor (or other `kind`) in it."""
    if isinstance(value, kind):
        return function(value)
    if next(addressed(value, kind, (), _depth), None) is None:
        return value
    if isinstance(value, list | tuple):
        items = [map_nested(function, item, kind, _depth) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        mapped = {key: map_nested(function, item, kind, _depth) for key, item in value.items()}
        clone: Any = copy.copy(value) if hasattr(value, "__setitem__") else {}
        for key, item in mapped.items():
            clone[key] = item
        return clone
    record = copy.copy(value)
    vars(record).update(map_nested(function, dict(vars(value)), kind, _depth + 1))
    return record
