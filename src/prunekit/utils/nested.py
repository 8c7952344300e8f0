"""Reaching the tensors inside whatever a model takes or returns."""

import copy
import functools
import gc
import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

# Where a tensor sits in a module's arguments or result: dict keys and sequence positions, outermost first.
Address = tuple[str | int, ...]

# Objects such as an ImageList or a decoder's cache are opened, but not the web of objects behind a Trainer.
_OBJECT_DEPTH = 3
_MOST_SEARCHED = 100_000
_HOLD_NO_RESULTS = (nn.Module, nn.Parameter, type, ModuleType, str, int, float)


def _is_record(value: Any) -> bool:
    has_fields = hasattr(value, "__dict__") or hasattr(value, "__slots__")
    return has_fields and not isinstance(value, nn.Module) and not callable(value)


def _fields(record: Any) -> dict[str, Any]:
    """An object's attributes, whether they lie in its dict or in slots."""
    kind: Any = type(record)
    slots = _slot_names(kind) if hasattr(record, "__slots__") else []
    return {
        **{name: getattr(record, name) for name in slots if hasattr(record, name)},
        **getattr(record, "__dict__", {}),
    }


@functools.cache
def _slot_names(kind: Any) -> list[str]:
    return [name for name, _ in inspect.getmembers(kind, inspect.ismemberdescriptor) if not name.startswith("__")]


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
        yield from addressed(_fields(value), kind, _at, _depth + 1)


def tensors_in(value: Any) -> list[Tensor]:
    return [tensor for _, tensor in addressed(value)]


def hidden_tensors(value: Any) -> list[Tensor]:
    """The tensors that `value` holds where `addressed` does not look: in a set, a closure, or an object deep inside."""
    seen, found = {id(tensor) for tensor in tensors_in(value)}, []
    waiting = deque([value])
    while waiting and len(seen) < _MOST_SEARCHED:
        item = waiting.popleft()
        if id(item) in seen or isinstance(item, _HOLD_NO_RESULTS):
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            found.append(item)
        else:
            waiting += (item.__closure__ or ()) if isinstance(item, FunctionType) else gc.get_referents(item)
    return sorted(found, key=lambda tensor: tensor.shape)  # a set's own order changes from run to run


def items_of(value: Any) -> dict[Any, Any]:
    """One level of `value`, by key, position or attribute."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return {} if isinstance(value, Tensor) else _fields(value)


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
    for name, item in map_nested(function, _fields(value), kind, _depth + 1).items():
        if name in getattr(record, "__dict__", {}):
            vars(record)[name] = item
        else:
            object.__setattr__(record, name, item)  # past a frozen dataclass's refusal
    return record
