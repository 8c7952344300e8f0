"""A light record of a step: its ops' names, shapes and data flow. It runs no tensor op, and keeps no tensor alive.

Each op extends a *fingerprint*, a hash of the step so far. While that is one of a step with nothing new in it, the ops
are only noted, and plain stacks of layers run unwatched. At the first fingerprint that is not, the ops get their
signatures, which say what has to be checked.
"""

import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from prunekit.analysis.wiring.plain_stacks import PlainStack, plain_stacks
from prunekit.analysis.wiring.signatures import has_flat_arguments, may_make_channels, numbers_of, sign, stable_hash
from prunekit.analysis.wiring.step_log import Entry, StepLog, Value, traced_key
from prunekit.graph import Graph
from prunekit.surgery.tensors import named_tensors
from prunekit.utils.hooks import wrap_method
from prunekit.utils.nested import addressed
from prunekit.utils.ops import OpMode
from prunekit.utils.torch_compat import current_function_mode, own_buffers, own_parameters
from prunekit.utils.user_code import current_line

# The tracer writes these out as other ops, and pruning may too, so they are logged as one call.
_WHOLE_MODULES = (nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)
_OUTSIDE_THE_TRACER = 5  # among the wrappers of `forward`
# A log goes to other ranks, and keeps no memory alive, so other arguments, such as storages, are left out.
_PLAIN_DATA = (int, float, str, range, np.ndarray, np.number, type(Ellipsis), torch.dtype, torch.device)
_FLAT = frozenset({Value, int, float, bool, str, tuple, type(None)})
_MOST_FINGERPRINTS = 200_000  # a model that drops layers at random seldom repeats a step


class _StackRun(NamedTuple):
    """What a plain stack added to the log, on an input of this shape."""

    shape: tuple[int, ...]
    entries: list[Entry]
    output: Value
    fingerprint: int
    next_serial: int


class OpLog(OpMode):
    """Logs steps of one model, until it is cut.

    Args:
        graph: None before the model has been analysed, when any channel may turn out to be prunable.
        known: The signatures that need no check. It may grow.
        on_new_op: Called ahead of the first op of a step whose signature is not known.
    """

    def __init__(
        self, model: nn.Module, graph: Graph | None, known: Container[int], on_new_op: Callable[[], None]
    ) -> None:
        super().__init__()
        self.model, self.graph, self.known, self.on_new_op = model, graph, known, on_new_op
        self._stacks = list(plain_stacks(model))
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._forwards = {_code_of_forward(kind) for kind in set(map(type, model.modules()))}
        self._with_modules = False
        self._whole = [(path, module) for path, module in model.named_modules() if isinstance(module, _WHOLE_MODULES)]
        self._familiar: dict[int, str] = {}  # the fingerprints up to which no op is new, with the last op's module
        self._stack_runs: dict[tuple[int, PlainStack, int], _StackRun] = {}
        self._find_weights()
        self._begin_step()

    def _find_weights(self) -> None:
        slots = named_tensors(self.model)
        self._homes = [
            own_parameters(module) if name in own_parameters(module) else own_buffers(module)
            for module, name, _ in slots.values()
        ]
        self._names, self._tensors = [slot.name for slot in slots.values()], [slot.tensor for slot in slots.values()]
        self._weights: dict[int, Value] = {}
        self._has_lazy_weights = any(map(nn.parameter.is_lazy, self._tensors))
        for serial, (key, (_, _, tensor)) in enumerate(slots.items(), start=-len(slots)):
            if not nn.parameter.is_lazy(tensor):
                may_shrink = self.graph is None or traced_key(self.graph, key) in self.graph.tensors
                value = Value(serial, tensor.shape, tensor.dtype, stable_hash(key), may_shrink, True, key)
                self._weights.setdefault(id(tensor), value)
        self._first_fingerprint = hash(tuple((value.weight, value.shape) for value in self._weights.values()))

    def _begin_step(self) -> None:
        self.step, self._values, self._next_serial = StepLog(), self._weights.copy(), 0
        self._unsigned: list[Entry] = []
        self._references: list[weakref.ref[Tensor]] = []
        self._fingerprint, self._has_new_op = self._first_fingerprint, False

    @contextmanager
    def logging(self, *, with_modules: bool = False) -> Iterator[StepLog]:
        """A log that is to be merged into a trace needs the modules, whose paths name the layers."""
        current = map(dict.get, self._homes, self._names)
        if self._has_lazy_weights or not all(map(operator.is_, current, self._tensors)):
            self._find_weights()  # as after `norm.running_mean = ...`
        if len(self._familiar) > _MOST_FINGERPRINTS:
            self._familiar, self._stack_runs = {}, {}
        self._with_modules = with_modules
        self._begin_step()
        with ExitStack() as stack:
            for plain in self._stacks:
                stack.callback(wrap_method(plain.module, "forward", functools.partial(self._stack_call, plain)))
            for path, module in self._whole:
                around = functools.partial(self._module_call, path)
                stack.callback(wrap_method(module, "forward", around, order=_OUTSIDE_THE_TRACER))
            stack.enter_context(self)
            yield self.step

    def mark_results(self, result: Any) -> None:
        with self.pause():
            self.step.results.update(self._value(tensor).serial for _, tensor in addressed(result))

    def _value(self, tensor: Tensor) -> Value:
        return self._values.get(id(tensor)) or self._new_value(tensor)

    def _add(self, tensor: Tensor) -> Value:
        self._bind(tensor, value := self._new_value(tensor))
        return value

    def _new_value(self, tensor: Tensor) -> Value:
        is_unsized = tensor.is_nested or (self._has_lazy_weights and nn.parameter.is_lazy(tensor))
        value = Value(self._next_serial, () if is_unsized else tensor.shape, tensor.dtype)
        self._next_serial += 1
        self._fingerprint = hash((self._fingerprint, len(value.shape), value.dtype))
        return value

    def _bind(self, tensor: Tensor, value: Value) -> None:
        if id(tensor) not in self._weights:  # changed in place, it is still the weight
            self._values[id(tensor)] = value
            self._references.append(weakref.ref(tensor, functools.partial(self._values.pop, id(tensor))))

    def _described(self, item: Any, found: list[Value]) -> Any:
        """`item` with a Value in place of each tensor. These are also appended to `found`."""
        if isinstance(item, Tensor):
            found.append(value := self._value(item))
            return value
        if isinstance(item, tuple | list):
            parts = [self._described(part, found) for part in item]
            return parts if isinstance(item, list) else tuple(parts)
        if isinstance(item, dict):
            return {key: self._described(part, found) for key, part in item.items()}
        if isinstance(item, slice):
            return slice(*(0 if isinstance(bound, Tensor) else bound for bound in (item.start, item.stop, item.step)))
        return item if isinstance(item, _PLAIN_DATA) else None

    def run_op(self, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            output = function(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError):
            self._log_failure(name, args, kwargs)
            raise
        if isinstance(output, Tensor):
            self._log(name, args, kwargs, output)
        elif isinstance(output, tuple | list) and output and isinstance(output[0], Tensor):
            self._log(name, args, kwargs, [part for part in output if isinstance(part, Tensor)])
        elif name == "setitem":
            self._log(name, args, kwargs, args[0])
        return output

    def _log(self, name: str, args: Any, kwargs: Any, output: Tensor | list[Tensor]) -> None:
        inputs: list[Value] = []
        given = (*args, *kwargs.values())
        if not (self._holds_logged(given) or may_make_channels(name)):
            return  # work on data alone, such as matching anchors to boxes
        parts = tuple(map(self._values.get, map(id, given), given))
        if has_flat_arguments(name) and _FLAT.issuperset(map(type, parts)):  # the common case, without recursion
            inputs, numbers = [part for part in parts if type(part) is Value], None
            args, kwargs = parts[: len(args)], kwargs and dict(zip(kwargs, parts[len(args) :], strict=True))
        else:
            args, kwargs = self._described((args, kwargs), inputs)
            numbers = numbers_of(name, args, kwargs)
        outputs = [self._add(output)] if isinstance(output, Tensor) else list(map(self._add, output))
        result = outputs[0] if isinstance(output, Tensor) else tuple(outputs)
        self._append(Entry(name, args, kwargs, result, inputs, outputs), numbers)

    def _holds_logged(self, items: Sequence[Any]) -> bool:
        if not self._values.keys().isdisjoint(map(id, items)):
            return True
        return any(self._holds_logged(item) for item in items if isinstance(item, (list, tuple)))

    def _append(self, entry: Entry, numbers: Any = None) -> None:
        self._unsigned.append(entry)
        self._fingerprint = hash((self._fingerprint, entry.name, numbers, *[value.serial for value in entry.inputs]))
        if (module := self._familiar.get(self._fingerprint)) is not None:
            entry.module = module
            return
        entry.module = self._running_module() if self._with_modules else ""
        self._sign_ops()
        if not self._has_new_op:
            self._familiar[self._fingerprint] = entry.module

    def _running_module(self) -> str:
        """The path of the innermost one, from Python's stack: wrapping every `forward` would slow every step."""
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if frame.f_code in self._forwards:
                module = frame.f_locals.get(frame.f_code.co_varnames[0])
                if id(module) in self._paths:
                    return self._paths[id(module)]
        return ""

    def _sign_ops(self) -> None:
        for entry in self._unsigned:
            entry.signature, matters = sign(entry, self.graph)
            if matters and entry.signature not in self.known:
                if not self.step.new:
                    self.on_new_op()
                self.step.new.append(len(self.step.entries))
                self._has_new_op, entry.line = True, current_line()
            self.step.entries.append(entry)
        self._unsigned.clear()

    def _log_failure(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """A failed op gets a name that has no rule, so that a replay reports the pruned groups among its inputs."""
        self._sign_ops()
        inputs: list[Value] = []
        self._described((args, kwargs), inputs)
        output = Value(self._next_serial, (), torch.float32)
        self._next_serial += 1
        self.step.failure = Entry(f"{name}, which failed", inputs, {}, output, inputs, [output], line=current_line())

    def _stack_call(self, stack: PlainStack, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_plain_call = len(args) == 1 and isinstance(args[0], Tensor) and not self.paused
        if not (is_plain_call and current_function_mode() is self and stack.is_unchanged(forward)):
            return forward(*args, **kwargs)
        self.__exit__(None, None, None)  # a mode that is only paused still slows every op
        try:
            given = self._value(args[0])
            run = self._stack_runs.get(key := (self._fingerprint, stack, given.serial))
            if run and run.shape == given.shape:
                output = forward(*args, **kwargs)
                self._bind(output, run.output)
                self._unsigned += run.entries
                self._fingerprint, self._next_serial = run.fingerprint, run.next_serial
                return output
        finally:
            self.__enter__()
        start = len(self.step.entries) + len(self._unsigned)
        output = forward(*args, **kwargs)
        if run is None and not self._has_new_op and (made := self._values.get(id(output))):
            self._sign_ops()
            self._stack_runs[key] = _StackRun(
                given.shape, self.step.entries[start:], made, self._fingerprint, self._next_serial
            )
        return output

    def _module_call(self, path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.paused:
            return forward(*args, **kwargs)
        with self.pause():
            given = {at: self._value(x) for at, x in addressed({**dict(enumerate(args)), **kwargs})}
            output = forward(*args, **kwargs)
            made = {at: self._add(x) for at, x in addressed(output)}
            self._append(Entry(path, given, {}, made, list(given.values()), list(made.values()), is_module=True))
        return output


def _code_of_forward(kind: type[nn.Module]) -> Any:
    forward = inspect.getattr_static(kind, "forward", None)  # TorchScript's raises when it is read from the class
    return getattr(inspect.unwrap(forward), "__code__", None) if inspect.isfunction(forward) else None
