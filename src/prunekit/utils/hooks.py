"""Temporary changes to a user's modules, which can always be undone and never reach a copy."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle


class Hook:
    """Marks a hook as prunekit's. In a deep copy or a pickle of the module it does nothing."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs) if self.function else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


class HookSet:
    """Hooks that come off together."""

    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []

    def before(self, module: nn.Module, function: Callable[..., Any]) -> None:
        """Call `function(module, args, kwargs)` ahead of each forward; it may return new `(args, kwargs)`."""
        self._handles.append(module.register_forward_pre_hook(Hook(function), with_kwargs=True))

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()


Around = Callable[..., Any]


class WrappedMethod:
    """Stands in for a method on one instance, and runs it inside its wrappers, highest `order` outermost."""

    def __init__(self, owner: object, name: str) -> None:
        self.owner, self.name = owner, name
        self.shadowed = vars(owner).get(name)
        self.method = getattr(owner, name)
        self.wrappers: list[tuple[int, Around]] = []
        # Lightning reads the signature, and the code object to see whether a hook is overridden.
        functools.update_wrapper(self, self.method, updated=())
        self.__func__ = getattr(self.method, "__func__", None)  # which `torch.compile` reads

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self.method
        for _, around in sorted(self.wrappers, key=lambda wrapper: wrapper[0]):
            call = functools.partial(around, call)
        return call(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.method, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.owner, self.name)


def wrap_method(owner: object, name: str, around: Around, *, order: int = 0) -> Callable[[], None]:
    """Route `owner.name(...)` through `around(inner, ...)`, and return the function that undoes it.

    Several wrappers share a method: they nest by `order`, whichever came first, and come off in any order.
    """
    attributes = vars(owner)
    current = attributes.get(name)
    wrapped = current if isinstance(current, WrappedMethod) else WrappedMethod(owner, name)
    attributes[name] = wrapped
    entry = (order, around)
    wrapped.wrappers.append(entry)

    def undo() -> None:
        wrapped.wrappers[:] = [other for other in wrapped.wrappers if other is not entry]
        if not wrapped.wrappers and attributes.get(name) is wrapped:
            if wrapped.shadowed is None:
                del attributes[name]
            else:
                attributes[name] = wrapped.shadowed

    return undo


def unwrapped(owner: object) -> dict[str, Any]:
    """An object's attributes, as they would be without `wrap_method`."""
    return {
        name: value.shadowed if isinstance(value, WrappedMethod) else value
        for name, value in vars(owner).items()
        if not (isinstance(value, WrappedMethod) and value.shadowed is None)
    }
