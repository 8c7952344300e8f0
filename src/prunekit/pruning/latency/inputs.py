"""The input that is timed: growing one sample into a batch, and keeping its form, not its content, in a checkpoint."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from prunekit.errors import ConfigError
from prunekit.graph.samples import count_samples, describe_inputs, take_samples
from prunekit.program import Program, Result, Step, Weight
from prunekit.utils.failures import raise_machine_failure

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size)
_MOST_SIZES = 4  # a longer sequence of whole numbers is data, such as token ids, and not a shape
_LARGEST = 2.0**15  # which float16 holds


def batched(program: Program, model: nn.Module, size: int) -> Program:
    """`program` on `size` samples, its own over and over. For 1, one that cannot be cut down keeps its batch."""
    if size in (1, program.samples):
        return program
    rows = [row % program.samples for row in range(size)]
    axis = next((each.batch_axis for each in describe_inputs(program, model) if each.batch_axis is not None), None)

    def repeated(tensor: Tensor) -> Tensor:
        for along in (axis or 0, 0):
            if tensor.shape[along : along + 1] == (program.samples,):
                return tensor.index_select(along, torch.tensor(rows, device=tensor.device))
        return tensor

    grown = take_samples(program, program.samples, rows) if axis is None else program.mapped(repeated)
    failure = None
    try:
        if count_samples(grown, model) == size:
            grown.run(model)
            return replace(grown, samples=size)
    except Exception as error:
        raise_machine_failure(error)
        failure = error
    cause = f"{type(failure).__name__}: {failure}" if failure else "it has no batch axis"
    raise ConfigError(
        f"Latency(batch_size={size}) cannot repeat the input of shape {program.input_shapes()}: {cause}. "
        "Lower batch_size, or give an example_input with the batch on its first axis."
    ) from failure


def guesses(paths: Sequence[str], shapes: Sequence[Sequence[int]]) -> list[Program]:
    """Calls of the modules at `paths` with noise of these shapes: as arguments, and as a detector's list of images."""
    tensors = [_noise(shape, torch.float32, 0.0, 1.0) for shape in shapes]
    return [Program((Step.calling(path, given),)) for path in paths for given in (tuple(tensors), tensors)]


def to_plain(program: Program) -> list[Any] | None:
    """The program as plain data, with stand-ins of the same shape for its sample. None if it cannot be stored."""
    names = {function: name for name, function in _functions().items()}
    try:
        steps = [
            (step.target, _without_content(step.args, is_data=False), _without_content(step.kwargs, is_data=False))
            if isinstance(step.target, str)
            else ([names[step.target]], step.args, step.kwargs)
            for step in program.steps
        ]
        return [_encode(steps), program.samples]
    except (KeyError, TypeError):
        return None


def from_plain(plain: Sequence[Any]) -> Program:
    steps = [
        Step(target if isinstance(target, str) else _functions()[target[0]], args, kwargs)
        for target, args, kwargs in _decode(plain[0])
    ]
    return Program(tuple(steps), plain[1])


@cache
def _functions() -> dict[str, Any]:
    """Tensor operations alone, so that a checkpoint cannot name any other function."""
    groups = torch.overrides.get_overridable_functions().values()
    return {
        name: function for group in groups for function in group if (name := torch.overrides.resolve_name(function))
    }


def _without_content(value: Any, *, is_data: bool) -> Any:
    """A module's arguments without the texts, paths and numbers of a sample. Sizes and the names of options stay."""
    if isinstance(value, Mapping):
        return {key: _without_content(item, is_data=is_data) for key, item in value.items()}
    if type(value) in (list, tuple):
        is_long = len(value) > _MOST_SIZES and all(type(item) is int for item in value)
        items = [min(item, 1) for item in value] if is_long else value
        return type(value)(_without_content(item, is_data=is_data or type(value) is list) for item in items)
    if type(value) is float:
        return math.copysign(_magnitude(abs(value)), value)
    if type(value) is str and (is_data or not value.isidentifier()):
        return "x" * len(value)
    return value


def _stand_in(tensor: Tensor) -> list[Any]:
    """How to make a tensor that the model takes in this one's stead. It tells only the magnitude of the values."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_complex():
        raise TypeError(tensor.layout)
    shape, values = list(tensor.shape), tensor.detach().cpu().flatten()
    if not len(values) or tensor.dtype == torch.bool:  # as a mask has it at the first position, which is real
        return ["full", shape, tensor.dtype, bool(values[:1].any())]
    low, high = (float(bound) for bound in values.float().nan_to_num(0, 0, 0).aminmax())
    if tensor.is_floating_point() or (tensor.dtype == torch.uint8 and tensor.ndim > 2 and high > 1):
        return ["noise", shape, tensor.dtype, -_magnitude(-low), _magnitude(high)]
    # Any id or mask may be 1. One number for each sample may be a length, by which the time goes.
    largest = 2 ** math.floor(math.log2(high)) if high >= 1 else 0
    return ["full", shape, tensor.dtype, largest if tensor.ndim <= 1 else min(largest, 1)]


def _magnitude(value: float) -> float:
    """The next power of two; 0 for what is not positive."""
    return 2.0 ** math.ceil(math.log2(min(value, _LARGEST))) if value > 0 else 0.0


def _encode(value: Any) -> Any:
    """Anything but a plain value becomes a list that starts with its kind."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor):
        return _stand_in(value)
    if isinstance(value, Result):
        return ["result", value.step, value.address]
    if isinstance(value, Weight):
        return ["weight", value.key]
    if isinstance(value, slice):
        return ["slice", *map(_encode, (value.start, value.stop, value.step))]
    if value is Ellipsis:
        return ["ellipsis"]
    if isinstance(value, Mapping):
        return ["dict", *map(_encode, value.items())]
    if type(value) in (list, tuple):
        return [type(value).__name__, *map(_encode, value)]
    raise TypeError(type(value))


def _decode(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    kind, *parts = value
    if kind in ("list", "tuple", "dict"):
        return {"list": list, "tuple": tuple, "dict": dict}[kind](map(_decode, parts))
    if kind == "slice":
        return slice(*map(_decode, parts))
    makers: dict[str, Any] = {"noise": _noise, "result": Result, "weight": Weight}
    makers["full"] = lambda shape, dtype, fill: torch.full(shape, fill, dtype=dtype, device="cpu")
    makers["tensor"] = torch.as_tensor  # of format 2
    return Ellipsis if kind == "ellipsis" else makers[kind](*parts)


def _noise(shape: Sequence[int], dtype: torch.dtype, low: float, high: float) -> Tensor:
    uniform = torch.rand(tuple(shape), generator=torch.Generator().manual_seed(0), device="cpu")
    if len(shape) == 2:
        uniform = uniform.sort().values  # so that a row of four is a box, which detectors check
    return (low + (high - low) * uniform).to(dtype)
