"""Finding the parts of a model that run the same ops in every call, and so need no watching after the first."""

import inspect
from collections.abc import Iterator

from torch import nn

from prunekit.utils.hooks import WrappedMethod
from prunekit.utils.torch_compat import forward_hooks, global_forward_hooks, own_children

_FAMILIES = ("conv", "linear", "batchnorm", "normalization", "activation", "pooling", "dropout")
_HOMES = {f"torch.nn.modules.{family}" for family in _FAMILIES}


class PlainStack:
    """An `nn.Sequential` of torch's own layers, and of further such stacks."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        stacks = [each for each in module.modules() if own_children(each)]
        inner = list(module.modules())[1:]
        self._containers = [own_children(stack) for stack in stacks]
        self._children = [list(children.values()) for children in self._containers]
        self._hooks = [*global_forward_hooks(), *(hooks for each in inner for hooks in forward_hooks(each))]
        self._attributes = [vars(each) for each in module.modules()]

    def is_unchanged(self) -> bool:
        """False if a part has been swapped, or has a hook or a `forward` of the user's, which may do anything."""
        forwards = [attributes["forward"] for attributes in self._attributes if "forward" in attributes]
        return (
            not any(self._hooks)
            and all(type(forward) is WrappedMethod and forward.shadowed is None for forward in forwards)
            and [list(children.values()) for children in self._containers] == self._children
        )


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
