"""Following a model's forward pass from outside."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from prunekit.utils.hooks import wrap_method
from prunekit.utils.torch_compat import uncompiled

_WITHOUT_FORWARD = ("lightning.", "pytorch_lightning.", "torch.nn.modules.module")


class StopForward(BaseException):
    """Ends a pass that has gone far enough. Not an Exception, so that it passes the model's own `except` clauses."""


def has_forward(model: nn.Module) -> bool:
    model = uncompiled(model)  # `torch.compile`'s wrapper has its forward on the instance
    return isinstance(model, torch.jit.ScriptModule) or not type(model).forward.__module__.startswith(_WITHOUT_FORWARD)


class CallStack:
    """The paths of the modules that are running, outermost first."""

    def __init__(self) -> None:
        self.paths: list[str] = []

    @property
    def innermost(self) -> str:
        return self.paths[-1] if self.paths else ""

    def run(self, path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.paths.append(path)
        try:
            return forward(*args, **kwargs)
        finally:
            self.paths.pop()


@contextmanager
def around_every_forward(model: nn.Module, around: Callable[..., Any]) -> Iterator[None]:
    """Route each forward through `around(path, inner, *args, **kwargs)`. Hooks would miss `self.forward(x)`."""
    with ExitStack() as stack:
        for path, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.callback(wrap_method(module, "forward", functools.partial(around, path), order=1))
        yield


_side_passes: list[None] = []  # not a ContextVar, which autograd's threads would not see


@contextmanager
def side_pass() -> Iterator[None]:
    """Mark a backward pass that only looks at gradients, so that it is not taken for the step's own."""
    _side_passes.append(None)
    try:
        yield
    finally:
        _side_passes.pop()


def in_side_pass() -> bool:
    return bool(_side_passes)


def autograd_nodes(tensor: Tensor) -> Iterator[Any]:
    """Each node of the graph that leads to `tensor`, once."""
    waiting, seen = [tensor.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [following for following, _ in node.next_functions]
