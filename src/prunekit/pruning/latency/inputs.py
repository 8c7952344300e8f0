"""The input that is timed: growing one sample into a batch, and keeping it in a checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from prunekit.errors import ConfigError
from prunekit.graph.samples import per_sample
from prunekit.program import Program, Result, Step, Weight
from prunekit.utils.failures import raise_machine_failure

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size)


def batched(program: Program, model: nn.Module, size: int) -> Program:
    """`program` on `size` copies of its sample. One that cannot be cut down to a sample keeps its own batch."""
    if size in (1, program.samples):
        return program

    def rows(tensor: Tensor) -> Tensor:
        return tensor.repeat_interleave(size, 0) if tensor.shape[:1] == (1,) else tensor

    def items(value: Any) -> Any:
        return value * size if isinstance(value, list | tuple) and len(value) == 1 else value

    steps = [
        Step(s.target, tuple(map(items, s.args)), {k: items(v) for k, v in s.kwargs.items()}) for s in program.steps
    ]
    failure = None
    for candidate in (program.mapped(rows), Program(tuple(steps))):
        try:
            if per_sample(candidate, model)[-1].samples == size:
                candidate.run(model)
                return replace(candidate, samples=size)
        except Exception as error:
            raise_machine_failure(error)
            failure = error
    cause = f"{type(failure).__name__}: {failure}" if failure else "its first axis is not a batch of one"
    raise ConfigError(
        f"Latency(batch_size={size}) cannot repeat the input of shape {program.input_shapes()}: {cause}. "
        "Lower batch_size, or give an example_input with the batch on its first axis."
    ) from failure


def guesses(paths: Sequence[str], shapes: Sequence[Sequence[int]]) -> list[Program]:
    """Calls of the modules at `paths` with noise of these shapes: as arguments, and as a detector's list of images."""
    tensors = [_noise(shape, torch.float32, 0.0, 1.0) for shape in shapes]
    return [Program((Step.calling(path, given),)) for path in paths for given in (tuple(tensors), tensors)]


def to_plain(program: Program) -> list[Any] | None:
    """For a weights-only checkpoint, which gets the images' shapes and not their content. None if it cannot be."""
    names = {function: name for name, function in _functions().items()}
    try:
        steps = [
            (s.target if isinstance(s.target, str) else [names[s.target]], s.args, s.kwargs) for s in program.steps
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


def _encode(value: Any) -> Any:
    """Anything but a plain value becomes a list that starts with its kind."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor):
        if value.ndim > 2 and value.numel() and (value.is_floating_point() or value.dtype == torch.uint8):
            return ["noise", list(value.shape), value.dtype, float(value.min()), float(value.max())]
        return ["tensor", value.detach().to("cpu", copy=True).as_subclass(Tensor)]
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
    makers: dict[str, Any] = {"noise": _noise, "result": Result, "weight": Weight, "tensor": torch.as_tensor}
    return Ellipsis if kind == "ellipsis" else makers[kind](*parts)


def _noise(shape: Sequence[int], dtype: torch.dtype, low: float, high: float) -> Tensor:
    uniform = torch.rand(tuple(shape), generator=torch.Generator().manual_seed(0), device="cpu")
    return (low + (high - low) * uniform).to(dtype)
