"""A light record of a step: its ops' names, shapes and data flow. It runs no tensor op, and keeps no tensor alive."""

import functools
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunekit.analysis.wiring.signatures import (
    INDEXING,
    bounds_of,
    is_elementwise_op,
    lineage_of_result,
    signature_of,
    stable_hash,
)
from prunekit.analysis.wiring.step_log import Entry, StepLog, Value
from prunekit.graph import Graph
from prunekit.graph.layers import KINDS, weight_axes
from prunekit.surgery.tensors import named_tensors
from prunekit.utils.forwards import CallStack, around_every_forward
from prunekit.utils.hooks import wrap_method
from prunekit.utils.nested import addressed
from prunekit.utils.ops import OpMode
from prunekit.utils.user_code import current_line

# The tracer writes these out as other ops, and pruning may too, so they are logged as one call.
_WHOLE_MODULES = (nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)
_OUTSIDE_THE_TRACER = 5  # among the wrappers of `forward`
# A log goes to other ranks, and keeps no memory alive, so other arguments, such as storages, are left out.
_PLAIN_DATA = (int, float, str, range, np.ndarray, np.number, type(Ellipsis), torch.dtype, torch.device)


class OpLog(OpMode):
    """Logs steps of one model, until it is cut.

    Args:
        graph: None before the model has been analysed, when any channel may turn out to be prunable.
        known: The signatures that need no check.
        on_new_op: Called ahead of the first op of a step whose signature is not known.
    """

    def __init__(
        self, model: nn.Module, graph: Graph | None, known: Container[int], on_new_op: Callable[[], None]
    ) -> None:
        super().__init__()
        self.model, self.graph, self.known, self.on_new_op = model, graph, known, on_new_op
        self._stack = CallStack()
        self.step = StepLog()
        self._find_weights()
        self._whole = [(path, module) for path, module in model.named_modules() if isinstance(module, _WHOLE_MODULES)]
        self._values: dict[int, tuple[weakref.ref[Tensor], Value]] = {}
        self._count = 0

    def _find_weights(self) -> None:
        self._slots = named_tensors(self.model)
        self._weights = {id(slot.tensor): (key, slot.tensor) for key, slot in reversed(self._slots.items())}

    @contextmanager
    def logging(self, *, with_modules: bool = False) -> Iterator[StepLog]:
        """A log that is to be merged into a trace needs the modules, whose paths name the layers."""
        self.step, self._values, self._count = StepLog(), {}, 0
        if not all(slot.is_current() for slot in self._slots.values()):  # as after `norm.running_mean = ...`
            self._find_weights()
        with ExitStack() as stack:
            if with_modules:
                stack.enter_context(around_every_forward(self.model, self._stack.run))
            for path, module in self._whole:
                stack.callback(
                    wrap_method(
                        module, "forward", functools.partial(self._module_call, path), order=_OUTSIDE_THE_TRACER
                    )
                )
            stack.enter_context(self)
            yield self.step

    def mark_results(self, result: Any) -> None:
        with self.pause():
            self.step.results.update(self._value(tensor).serial for _, tensor in addressed(result))

    def _value(self, tensor: Tensor) -> Value:
        known = self._values.get(id(tensor))
        if known is not None and known[0]() is tensor:
            return known[1]
        if (weight := self._weights.get(id(tensor))) is None or nn.parameter.is_lazy(tensor):
            return self._add(tensor)
        key = weight[0]
        return self._add(tensor, stable_hash(key), self.graph is None or key in self.graph.tensors, True, key)

    def _add(self, tensor: Tensor, *facts: Any) -> Value:
        shape = () if tensor.is_nested or nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
        value = Value(self._count, shape, tensor.dtype, *facts)
        self._values[id(tensor)] = weakref.ref(tensor), value
        self._count += 1
        return value

    def _described(self, item: Any, found: list[Value]) -> Any:
        """`item` with a Value in place of each tensor. These are also appended to `found`."""
        if isinstance(item, Tensor):
            found.append(self._value(item))
            return found[-1]
        if isinstance(item, tuple | list):
            return (list if isinstance(item, list) else tuple)([self._described(part, found) for part in item])
        if isinstance(item, dict):
            return {name: self._described(part, found) for name, part in item.items()}
        if isinstance(item, slice):
            return slice(*(0 if isinstance(bound, Tensor) else bound for bound in (item.start, item.stop, item.step)))
        return item if isinstance(item, _PLAIN_DATA) else None

    def run_op(self, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            output = function(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError):
            self._log_failure(name, args, kwargs)
            raise
        if isinstance(output, Tensor) or (
            isinstance(output, tuple | list) and output and isinstance(output[0], Tensor)
        ):
            self._log(name, args, kwargs, output)
        elif output is None and name == "setitem":
            self._log("setitem", args, kwargs, args[0])
        return output

    def _log(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], output: Any) -> None:
        inputs: list[Value] = []
        described = self._described(args, inputs), self._described(kwargs, inputs)
        tensors = [output] if isinstance(output, Tensor) else [part for part in output if isinstance(part, Tensor)]
        sized = [value for value in inputs if value.shape or value.lineage]
        may_shrink = any(value.may_shrink for value in inputs)
        is_static = bool(sized) and all(value.is_static for value in sized)
        signature, lineage = None, 0
        if any(value.lineage for value in inputs):
            is_elementwise = is_elementwise_op(name) or (name == "view_as" and args[0] is args[1])
            if len(set(sized)) > 1 or not is_elementwise:
                signature = signature_of(name, described, inputs, tensors[0].ndim)
            lineage = lineage_of_result(name, signature, is_elementwise, inputs, tuple(tensors[0].shape))
            if signature is not None and name in INDEXING:  # new bounds need a check, and do not make what follows new
                signature = hash((signature, bounds_of(described[0][1:])))
        line = self._note(signature, may_shrink and not is_static)
        may_shrink = may_shrink and self._writes_prunable(name, inputs)
        outputs = [self._add(x, lineage and lineage + at, may_shrink, is_static) for at, x in enumerate(tensors)]
        if id(tensors[0]) in self._weights:  # changed in place, and still the weight
            del self._values[id(tensors[0])]
        result = outputs[0] if isinstance(output, Tensor) else tuple(outputs)
        self.step.entries.append(
            Entry(name, *described, result, inputs, outputs, signature, line, self._stack.innermost)
        )

    def _writes_prunable(self, name: str, inputs: list[Value]) -> bool:
        """False for a layer whose outputs stay whole, so that the loss code behind a head needs no check."""
        if name not in KINDS or self.graph is None or len(inputs) < 2 or not inputs[1].weight:
            return True
        axes = self.graph.tensors.get(inputs[1].weight, {})
        return weight_axes(KINDS[name])[1] in axes or (KINDS[name] == "conv_transpose" and bool(axes))

    def _note(self, signature: int | None, matters: bool) -> str:
        """If the next entry is new, mark it and return the user's line."""
        if signature is None or not matters or signature in self.known:
            return ""
        if not self.step.new:
            self.on_new_op()
        self.step.new.append(len(self.step.entries))
        return current_line()

    def _log_failure(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """A failed op gets a name that has no rule, so that a replay reports the pruned groups among its inputs."""
        inputs: list[Value] = []
        self._described((args, kwargs), inputs)
        output = Value(self._count, (), torch.float32)
        self._count += 1
        self.step.failure = Entry(f"{name}, which failed", inputs, {}, output, inputs, [output], None, current_line())

    def _module_call(self, path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.paused:
            return forward(*args, **kwargs)
        with self.pause():
            given = {at: self._value(x) for at, x in addressed({**dict(enumerate(args)), **kwargs})}
            signature = hash((stable_hash(path), *[value.lineage for value in given.values()]))
            line = self._note(signature, True)
            output = forward(*args, **kwargs)
            made = {at: self._add(x, stable_hash(f"{path}{at}"), True) for at, x in addressed(output)}
        inputs, outputs = list(given.values()), list(made.values())
        self.step.entries.append(Entry(path, given, {}, made, inputs, outputs, signature, line, is_module=True))
        return output
