"""Finding how many samples a program handles, and cutting it down to one."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from prunekit.program import Program, Step
from prunekit.utils.failures import raise_machine_failure
from prunekit.utils.forwards import StopForward
from prunekit.utils.hooks import HookSet
from prunekit.utils.nested import map_nested, tensors_in
from prunekit.utils.torch_compat import ConvNd


def per_sample(program: Program, model: nn.Module) -> list[Program]:
    """Ways to run one sample, best first. The last is the whole batch, with `samples` set to its size."""
    step = next((step for step in program.steps if tensors_in((step.args, step.kwargs))), None)
    if step is None:
        return [program]
    example = max(tensors_in((step.args, step.kwargs)), key=lambda tensor: tensor.ndim)
    holders = [value for value in (*step.args, *step.kwargs.values()) if isinstance(value, list | tuple)]
    first = next((value for value in holders if any(item is example for item in value)), ())
    size, leads = _batch_size(program, model, example)
    by_rows = [_first_of(program, size, Tensor)] if leads and size > 1 else []
    takes_images = any(isinstance(module, nn.Conv2d) for module in model.modules())
    if first and takes_images and all(isinstance(item, Tensor) and item.ndim == 3 for item in first):
        return [_first_of(program, len(first), list | tuple), *by_rows, replace(program, samples=len(first))]
    return [*by_rows, replace(program, samples=size)]


def _first_of(program: Program, size: int, kind: Any) -> Program:
    def first(value: Any) -> Any:
        is_batch = value.shape[:1] == (size,) if isinstance(value, Tensor) else len(value) == size
        return value[:1] if is_batch else value

    def cut(value: Any) -> Any:
        return map_nested(first, value, kind)

    steps = [Step(s.target, tuple(map(cut, s.args)), {k: cut(v) for k, v in s.kwargs.items()}) for s in program.steps]
    return Program(tuple(steps))


def _batch_size(program: Program, model: nn.Module, example: Tensor) -> tuple[int, bool]:
    """How many samples `example` holds, and whether they lie along its first axis."""
    if example.ndim < 2 or not len(example):
        return 1, False

    def look(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise StopForward(module, tensors_in((args, kwargs))[0].shape)

    hooks = HookSet()
    for module in model.modules():
        if isinstance(module, ConvNd | nn.RNNBase | nn.MultiheadAttention):
            hooks.before(module, look)
    try:
        with torch.no_grad():
            program.run(model)
    except StopForward as reached:
        layer, shape = reached.args
        if isinstance(layer, ConvNd):
            rows = shape[0] if len(shape) == len(layer.kernel_size) + 2 else 1
            if rows % len(example):
                return 1, False
        elif shape[:-1] == example.shape[: len(shape) - 1]:
            if len(shape) == 2:
                return 1, False
            if not layer.batch_first:
                return example.shape[1], False
    except Exception as error:
        raise_machine_failure(error)  # any other is reported by the run that follows
    finally:
        hooks.remove()
    return len(example), True
