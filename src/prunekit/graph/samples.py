"""What a program's inputs are: where its samples lie, and how to take some samples alone."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from prunekit.program import Program, Step
from prunekit.utils.failures import suppress_model_errors
from prunekit.utils.forwards import StopForward
from prunekit.utils.hooks import HookSet
from prunekit.utils.nested import Address, addressed, map_nested, tensors_in
from prunekit.utils.torch_compat import ConvNd


@dataclass
class Input:
    """One tensor that a model is called with. It holds none of its values.

    Attributes:
        address: The argument's position or name, then the keys and positions within it.
        batch_axis: None if it has none, or is one sample of a list, as a detector's images are.
        is_mask: Whether it may mark the real positions of another input: it is not the first, and has two values.
    """

    address: Address
    shape: list[int]
    dtype: str
    batch_axis: int | None
    is_mask: bool


def describe_inputs(program: Program, model: nn.Module) -> list[Input]:
    """The tensors of the program's first call that has any. It runs the start of `model`, which must be a copy."""
    size, axis, is_list = _batch_layout(program, model)
    inputs: list[Input] = []
    for address, tensor in addressed(_first_arguments(program)):
        has_batch = axis is not None and not (is_list and len(address) > 1)
        axes = [at for at in (axis, 0) if has_batch and at is not None and tensor.shape[at : at + 1] == (size,)]
        dtype = str(tensor.dtype).removeprefix("torch.")
        is_mask = bool(inputs) and tensor.ndim > 1 and len(tensor.unique()) <= 2
        inputs.append(Input(address, list(tensor.shape), dtype, next(iter(axes), None), is_mask))
    return inputs


def per_sample(program: Program, model: nn.Module) -> list[Program]:
    """Ways to run one sample, best first. The last is the whole batch, with `samples` set to its size."""
    if not program.tensors() or program.samples > 1:
        return [program]
    rows, axis = _rows(program, model)
    by_rows = [_first_of(program, rows, Tensor)] if axis == 0 and rows > 1 else []
    if images := _listed_images(program, model):
        return [_first_of(program, images, list | tuple), *by_rows, replace(program, samples=images)]
    return [*by_rows, replace(program, samples=rows)]


def whole_batches(programs: Sequence[Program], model: nn.Module) -> list[Program]:
    """The same, to be counted on all their samples."""
    return [per_sample(program, model)[-1] for program in programs]


def count_samples(program: Program, model: nn.Module) -> int:
    return _batch_layout(program, model)[0]


def take_samples(program: Program, size: int, rows: Sequence[int]) -> Program:
    """The program on some of its `size` samples, which lie along each tensor's first axis or in a list."""

    def of_tensor(tensor: Tensor) -> Tensor:
        if tensor.shape[:1] != (size,):
            return tensor
        # By slices, since an index tensor would have to be sent to the device.
        runs = [list(run) for _, run in itertools.groupby(enumerate(rows), lambda pair: pair[1] - pair[0])]
        parts = [tensor[run[0][1] : run[-1][1] + 1] for run in runs]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def of_argument(value: Any) -> Any:
        if type(value) in (list, tuple) and len(value) == size and all(t.ndim <= 3 for t in tensors_in(value)):
            return type(value)(value[row] for row in rows)  # a detector's images, or its targets
        return map_nested(of_tensor, value)

    return _by_argument(program, of_argument)


def _first_of(program: Program, size: int, kind: Any) -> Program:
    def first(value: Any) -> Any:
        is_batch = value.shape[:1] == (size,) if isinstance(value, Tensor) else len(value) == size
        return value[:1] if is_batch else value

    return _by_argument(program, lambda value: map_nested(first, value, kind))


def _by_argument(program: Program, change: Callable[[Any], Any]) -> Program:
    def changed(step: Step) -> Step:
        kwargs = {key: change(value) for key, value in step.kwargs.items()}
        return replace(step, args=tuple(map(change, step.args)), kwargs=kwargs)

    return Program(tuple(map(changed, program.steps)))


def _first_arguments(program: Program) -> dict[Any, Any]:
    calls = ({**dict(enumerate(step.args)), **step.kwargs} for step in program.steps)
    return next((arguments for arguments in calls if tensors_in(arguments)), {})


def _main_input(program: Program) -> Tensor:
    return max(tensors_in(_first_arguments(program)), key=lambda tensor: tensor.ndim)


def _batch_layout(program: Program, model: nn.Module) -> tuple[int, int | None, bool]:
    """How many samples there are, the main input's axis of them, and whether they are the items of a list."""
    if not program.tensors():
        return 1, None, False
    if images := _listed_images(program, model):
        return images, 0, True
    return *_rows(program, model), False


def _listed_images(program: Program, model: nn.Module) -> int:
    """How many images the main input is one of, if they come in a list."""
    example = _main_input(program)
    lists = [value for value in _first_arguments(program).values() if isinstance(value, list | tuple)]
    items = next((value for value in lists if any(item is example for item in value)), ())
    are_images = all(isinstance(item, Tensor) and item.ndim == 3 for item in items)
    return len(items) if are_images and any(isinstance(module, nn.Conv2d) for module in model.modules()) else 0


def _rows(program: Program, model: nn.Module) -> tuple[int, int | None]:
    """How many samples the main input holds, and along which axis. The first layer that has a layout tells."""
    example = _main_input(program)
    if example.ndim < 2 or not len(example):
        return 1, None

    def look(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise StopForward(module, tensors_in((args, kwargs))[0].shape)

    telling = [module for module in model.modules() if isinstance(module, ConvNd | nn.RNNBase | nn.MultiheadAttention)]
    if not telling:
        return len(example), 0
    hooks = HookSet()
    for module in telling:
        hooks.before(module, look)
    try:
        with torch.no_grad(), suppress_model_errors():  # which the run that follows reports
            program.run(model)
    except StopForward as reached:
        layer, shape = reached.args
        if isinstance(layer, ConvNd):
            rows = shape[0] if len(shape) == len(layer.kernel_size) + 2 else 1
            if rows % len(example):
                return 1, None
        elif shape[:-1] == example.shape[: len(shape) - 1]:
            if len(shape) == 2:
                return 1, None
            if not layer.batch_first:
                return example.shape[1], 1
    finally:
        hooks.remove()
    return len(example), 0
