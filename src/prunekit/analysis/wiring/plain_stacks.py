"""Finding the parts of a model that run the same ops in every call, and so need no watching after the first."""

import inspect
from collections.abc import Callable, Iterator
from itertools import chain, repeat
from typing import Any

from torch import nn

from prunekit.utils.hooks import WrappedMethod
from prunekit.utils.torch_compat import forward_hooks, global_forward_hooks, own_children

_FAMILIES = ("conv", "linear", "batchnorm", "normalization", "activation", "pooling", "dropout")
_HOMES = {f"torch.nn.modules.{family}" for family in _FAMILIES}


class PlainStack:
    """An `nn.Sequential` of torch's own layers, and of further such stacks."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        inner = list(module.modules())[1:]
        self._live_children = [own_children(each).values() for each in module.modules() if own_children(each)]
        self._children = list(chain(*self._live_children))
        self._hooks = [*global_forward_hooks(), *(hooks for each in inner for hooks in forward_hooks(each))]
        self._attributes = [vars(each) for each in inner]

    def is_unchanged(self, forward: Callable[..., Any]) -> bool:
        """False if a part has been swapped, or has a hook or a `forward` of the user's, which may do anything."""
        own_forwards = filter(None, map(dict.get, self._attributes, repeat("forward")))
        return (
            getattr(forward, "__func__", None) is nn.Sequential.forward
            and not any(self._hooks)
            and all(map(_is_prunekits, own_forwards))
            and list(chain(*self._live_children)) == self._children
        )


def _is_prunekits(forward: object) -> bool:
    return isinstance(forward, WrappedMethod) and forward.shadowed is None


def plain_stacks(module: nn.Module) -> Iterator[PlainStack]:
    """The outermost ones."""
    if len(own_children(module)) > 1 and _is_plain(module):
        yield PlainStack(module)
    else:
        for child in module.children():
            yield from plain_stacks(child)


def _is_plain(module: nn.Module) -> bool:
    if inspect.getattr_static(type(module), "forward", None) is nn.Sequential.forward:
        return type(module).__iter__ is nn.Sequential.__iter__ and all(map(_is_plain, module.children()))  # type: ignore[attr-defined]
    return type(module).__module__ in _HOMES and not own_children(module) and not hasattr(module, "dim")
