"""Showing a logged step to a tracer afterwards. The rules read only shapes, so nothing is computed."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function

from prunekit.analysis.wiring.step_log import Entry, StepLog, Value
from prunekit.graph import Op, Tracer
from prunekit.graph.tracer import Watch
from prunekit.surgery.tensors import named_tensors
from prunekit.utils.nested import map_nested


def replay(
    step: StepLog, tracer: Tracer, model: nn.Module, before: Callable[[int], None] = lambda position: None
) -> None:
    """Show `step` to `tracer`. `before` is told the position of each entry in turn, and -1 after the last."""
    slots, tensors = named_tensors(model), dict[int, Tensor]()
    for entry in step.entries:
        for value in (*entry.inputs, *entry.outputs):
            if value.serial not in tensors:
                own = slots.get(value.weight)
                tensors[value.serial] = own.tensor if own else torch.zeros((), dtype=value.dtype).expand(value.shape)
    # What is computed from weights and read by nothing, such as a moving average's update, ties no channels.
    computing = (value.serial for entry in step.entries for value in entry.outputs if not value.is_static)
    needed = leading_to(step, computing)
    with torch.no_grad(), tracer.watch(model) as watch:
        for position in sorted(needed):
            entry = step.entries[position]
            before(position)
            parts = entry.args, entry.kwargs, entry.output
            args, kwargs, output = map_nested(lambda value: tensors[value.serial], parts, Value)
            if entry.name == "setitem":
                tensors[entry.output.serial] = args[0]
            if entry.is_module:
                _connect_module(watch, entry, args, output)
                continue
            call = functools.partial(handle_torch_function, _returning(entry.name, output), (), *args, **kwargs)
            watch.around_forward(entry.module, call)
        before(-1)


def leading_to(step: StepLog, serials: Iterable[int]) -> set[int]:
    """The positions of the entries that these values are computed by."""
    wanted, positions = set(serials), set()
    for position, entry in reversed(list(enumerate(step.entries))):
        if any(value.serial in wanted for value in entry.outputs):
            positions.add(position)
            wanted.update(value.serial for value in entry.inputs)
    return positions


def _returning(name: str, output: Any) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        return output

    function.__name__ = name
    return function


def _connect_module(watch: Watch, entry: Entry, given: dict[Any, Tensor], made: dict[Any, Tensor]) -> None:
    """Join a module that was logged whole to its neighbours, by the channels that an earlier trace saw at its ends."""
    op = Op(watch, entry.name, (), {}, list(given.values()), list(made.values()))
    ends = [next(iter(watch.tracer.boundaries.get((entry.name, is_input), [])), {}) for is_input in (True, False)]
    for tensors, known in zip((given, made), ends, strict=True):
        for address, tensor in tensors.items():
            channels = (known.get(address) or [None])[-1]
            if channels is not None and tensor.shape[-1:] != channels.shape:
                channels = None
            if tensors is made:
                op.label([*[None] * (tensor.ndim - 1), channels], tensor)
            elif tensor.ndim:
                op.tie(op.axes(tensor)[-1], channels)
