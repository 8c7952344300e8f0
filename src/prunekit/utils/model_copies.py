"""Copies of a model that can be run and cut without leaving a mark on it."""

import copy
import functools
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from prunekit.utils.closures import Rebinding
from prunekit.utils.computed_weights import HALF, RUNS_IN_FLOAT32
from prunekit.utils.failures import raise_machine_failure, suppress_model_errors
from prunekit.utils.hooks import Hook, unwrapped
from prunekit.utils.torch_compat import (
    BOUND_TO_ORIGINAL,
    COMPILED_CHILD,
    NormBase,
    bare_attributes,
    forward_hooks,
    has_compiled_steps,
    is_compile_wrapper,
    lazy_clone,
    uncompiled,
)

M = TypeVar("M", bound=nn.Module)

_PLAIN = (bool, int, float, str, type(None))
_COPY_THEMSELVES = (torch.jit.ScriptModule, torch.fx.GraphModule)


class SharedByCopies:
    """Base of stand-ins for the Trainer and its like, which copies share."""


_SHARED = (Dataset, DataLoader, torch.optim.Optimizer, SharedByCopies)
_NOT_PLAIN_OBJECTS = (Enum, nn.Module, logging.Logger, threading.Thread, threading.Condition, threading.Event)
_COMPILED_METHODS = ("forward", "training_step", "validation_step", "test_step", "predict_step")


def scratch_copy(model: M, *, share_parameters: bool = False) -> M:
    """A deep copy without prunekit's hooks and wrappers, the Trainer, or gradients.

    Unlike `copy.deepcopy` it cannot fail on a lock, a file or a stored activation: what cannot be copied is shared.
    """
    return copy_model(model, {id(parameter): parameter for parameter in model.parameters() if share_parameters})


def copy_model(
    model: M, memo: dict[int, Any], others: Sequence[object] = (), in_place_of: Callable[[Any], Any] | None = None
) -> M:
    """`scratch_copy`, by a `memo` that names the copies which exist already and gains the new ones.

    Args:
        others: Objects to copy along, such as callbacks. Their copies refer to the model's copy.
        in_place_of: Gives what stands for a value that cannot be copied, or None to copy its parts.
    """
    copied = functools.partial(_copy, memo=memo, in_place_of=in_place_of)
    ordinary: list[Any] = [*(module for module in model.modules() if not isinstance(module, _COPY_THEMSELVES)), *others]
    with torch.inference_mode(False):
        for owner in ordinary:
            is_wrapper = isinstance(owner, nn.Module) and is_compile_wrapper(owner)
            memo[id(owner)] = object.__new__(_Uncompiled if is_wrapper else type(owner))
        attributes = [_attributes(owner) if isinstance(owner, nn.Module) else unwrapped(owner) for owner in ordinary]
        values = [value for own in attributes for value in own.values()]
        owned = [*model.modules(), *model.parameters(), *(value for value in values if isinstance(value, list | dict))]
        functions = Rebinding(set(map(id, owned)), memo)
        functions.prepare(values)
        for module, own in zip(ordinary, attributes, strict=True):
            vars(memo[id(module)]).update({name: copied(value) for name, value in own.items()})
        functions.finish(copied)
        clone: M = copy.deepcopy(model, memo)
    for module in clone.modules():
        for hooks in forward_hooks(module):
            for key in [key for key, hook in hooks.items() if isinstance(hook, Hook)]:
                del hooks[key]
    return clone


class _Uncompiled(nn.Module):
    """Stands where `torch.compile`'s wrapper stood, which is bound to the original module and cannot be copied."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return uncompiled(self)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        inner = uncompiled(self)
        return inner if name == COMPILED_CHILD else getattr(inner, name)


def _attributes(module: nn.Module) -> dict[str, Any]:
    if is_compile_wrapper(module):
        return bare_attributes(module)
    return {
        name: None if name in BOUND_TO_ORIGINAL and not isinstance(value, SharedByCopies) else value
        for name, value in unwrapped(module).items()
        if not (name in _COMPILED_METHODS and has_compiled_steps(module))
    }


def _copy(value: Any, memo: dict[int, Any], in_place_of: Callable[[Any], Any] | None) -> Any:
    if type(value) in _PLAIN:
        return value
    if id(value) in memo:
        return memo[id(value)]
    if type(value) in (OrderedDict, dict, set) and not value:  # every module has a dozen, and deepcopy is slow
        return memo.setdefault(id(value), type(value)())
    if isinstance(value, _SHARED):
        return value
    if isinstance(value, torch.Tensor) and not value.is_leaf:
        return value.detach().clone()
    known = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except Exception as error:
        raise_machine_failure(error)
        if isinstance(value, nn.Module | nn.Parameter):  # sharing one would let a scratch run change it
            raise
    for key in list(memo)[known:]:  # copies that were left half made
        del memo[key]
    if type(value) in (list, tuple):
        return memo.setdefault(id(value), type(value)(_copy(item, memo, in_place_of) for item in value))
    if isinstance(value, dict):
        clone = memo[id(value)] = copy.copy(value)
        clone.update({key: _copy(item, memo, in_place_of) for key, item in value.items()})
        return clone
    if in_place_of is None:
        return value
    if (stand_in := in_place_of(value)) is not None:
        return stand_in
    if (clone := blank(value)) is None:
        return value
    memo[id(value)] = clone
    vars(clone).update({name: _copy(item, memo, in_place_of) for name, item in vars(value).items()})
    return clone


def blank(value: Any) -> Any:
    """An object of the same class with no attributes yet. None unless its attributes are all there is to it."""
    kind = type(value)
    # The end of a copy with `__del__` would close the original's files.
    if not hasattr(value, "__dict__") or hasattr(kind, "__del__") or isinstance(value, _NOT_PLAIN_OBJECTS):
        return None
    if any(vars(base).get("__slots__") for base in kind.__mro__):
        return None
    try:
        return object.__new__(kind)
    except TypeError:  # it has a native base
        return None


def working_copy(model: M) -> M:
    """A scratch copy in eval mode and in at least float32, to trace, count or rehearse on."""
    clone = scratch_copy(model)
    with torch.inference_mode(False):
        if any(parameter.dtype in HALF for parameter in clone.parameters()):
            clone.float()
    set_mode(clone, training=False)
    return clone


def analysis_copy(model: M) -> M:
    """A working copy that takes almost no memory, to be run by `Program.run` alone.

    Each parameter shares the original's memory until either is written to. Half precision is upcast op by op.
    """
    with torch.inference_mode(False):
        clone = copy_model(model, {id(old): new for old in model.parameters() if (new := _shared(old)) is not None})
        if any(parameter.dtype in HALF for parameter in clone.parameters()):
            if any(isinstance(module, torch.jit.ScriptModule) for module in clone.modules()):
                clone.float()  # its ops do not pass through Python
            else:
                vars(clone)[RUNS_IN_FLOAT32] = True
    set_mode(clone, training=False)
    return clone


def _shared(parameter: nn.Parameter) -> nn.Parameter | None:
    """A copy-on-write clone. None where that is not safe, as for memory that NumPy or another process also holds."""
    # Other backends write through such a clone into the original (pytorch issues 148408 and 150569).
    if type(parameter) is nn.Parameter and parameter.device.type in ("cpu", "cuda"):
        with suppress_model_errors(RuntimeError):
            if parameter.untyped_storage().resizable():
                return nn.Parameter(lazy_clone(parameter.detach()), parameter.requires_grad)
    return None


def set_mode(model: nn.Module, *, training: bool) -> None:
    """Choose the training or the eval path. Norm layers stay in eval, since BatchNorm refuses one value a channel."""
    for module in model.modules():
        module.training = training and not isinstance(module, NormBase)
