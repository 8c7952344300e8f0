"""Watching how a step calls the student, and calling the teacher in the same way."""

from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunekit.distill.intercept import hookable_modules, intercept, modules_by_path
from prunekit.distill.taps import Taps
from prunekit.distill.terms import Tap
from prunekit.distill.values import Arguments
from prunekit.errors import ConfigError
from prunekit.utils.forwards import autograd_nodes, has_forward
from prunekit.utils.nested import Address, addressed, map_nested
from prunekit.utils.torch_compat import in_backward, uncompiled, version_of


@dataclass(eq=False)
class Argument:
    """A tensor that the step passed to a module."""

    tensor: Tensor
    version: int
    value: Tensor  # as it was then


@dataclass(eq=False)
class Call:
    """A call that the step made itself, outside any other module."""

    path: str
    has_weights: bool
    arguments: Arguments
    seen: dict[int, Argument]  # by the tensor's id
    outputs: list[tuple[Address, Tensor, int]] = field(default_factory=list)
    # Worked out once the step is over:
    links: dict[int, tuple["Call", Address]] = field(default_factory=dict)
    is_ambiguous: bool = False
    is_student: bool = False  # false for an augmentation, whose result is data


class CallWatcher:
    """Collects a step's outermost calls, while `active`."""

    def __init__(self, student: nn.Module, tapped: Collection[nn.Module]) -> None:
        self.student, self.tapped = student, list(tapped)
        self.active = False
        self.calls: list[Call] = []
        self._depth = 0
        self._hooks: dict[int, ExitStack] = {}  # by id, since a torchmetric's hash changes with its state

    def attach(self, undo: ExitStack) -> None:
        for path, module in hookable_modules(self.student).items():
            before = partial(self._enter, path, next(module.parameters(), None) is not None)
            self._hooks[id(module)] = intercept(self.student, module, before, self._leave, order=1)
        undo.callback(lambda: self._unhook(list(self._hooks)))

    def unhook_inner_modules(self) -> None:
        """Stop watching the insides of what the step has been seen to call whole, which costs time in every layer."""
        modules = modules_by_path(self.student)
        called = {modules[call.path] for call in self.calls}
        needed = {self.student, *self.student.children(), *called, *self.tapped}
        self._unhook({id(inner) for module in called for inner in module.modules()} - set(map(id, needed)))

    def data_inputs(self) -> list[Tap]:
        """The inputs of the student's calls that take data alone. The calls must have been linked."""
        counts = Counter(call.path for call in self.calls)
        numbers: Counter[str] = Counter()
        taps = []
        for call in self.calls:
            if call.has_weights and not call.links and not call.is_ambiguous:
                taps.append(Tap(call.path, input=True, call=numbers[call.path] if counts[call.path] > 1 else None))
            numbers[call.path] += 1
        return taps

    def _unhook(self, ids: Collection[int]) -> None:
        for key in self._hooks.keys() & set(ids):
            self._hooks.pop(key).close()

    def clear(self) -> None:
        self.calls, self._depth = [], 0

    def _enter(self, path: str, has_weights: bool, arguments: Arguments) -> None:
        if not self.active or in_backward():
            return
        self._depth += 1
        if self._depth > 1:
            return
        computed = {id(tensor) for call in self.calls if call.has_weights for _, tensor, _ in call.outputs}
        seen = {}
        for _, tensor in addressed(arguments):
            # Either network may change its input in place, so the teacher gets a copy.
            value = tensor.detach().clone() if has_weights and id(tensor) not in computed else tensor
            seen[id(tensor)] = Argument(tensor, _version(tensor), value)
        self.calls.append(Call(path, has_weights, map_nested(lambda tensor: tensor, arguments), seen))

    def _leave(self, output: Any) -> None:
        if not self.active or in_backward():
            return
        self._depth -= 1
        if self._depth == 0:
            self.calls[-1].outputs = [(address, tensor, _version(tensor)) for address, tensor in addressed(output)]


class CallReplay:
    """Makes on the teacher the calls that were made on the student."""

    def __init__(self, student: Taps, teacher: Taps) -> None:
        self.teacher = teacher.network
        self._modules = modules_by_path(teacher.network)
        self._has_same_paths = _has_same_paths(teacher.network, student.network)
        self._holds_tap = _paths_around_taps(teacher if self._has_same_paths else student)
        self._results: dict[Call, dict[Address, Tensor]] = {}

    def clear(self) -> None:
        self._results.clear()

    def run(self, calls: list[Call], batch: Any) -> None:
        """Make those of `calls` that the teacher's taps depend on, and that have not been made in this step."""
        _link(calls, batch)
        if self._has_same_paths:
            wanted = [call for call in calls if call.path in self._holds_tap]
            if not wanted and (unknown := [c for c in calls if c.is_student and c.path not in self._modules]):
                raise _unclear_call(f"the step calls {unknown[0].path!r}, and the teacher has no such module")
        else:
            wanted = _calls_with_data(calls, self._holds_tap)
        for call in wanted:
            self._make(call)

    def run_all(self, calls: list[Call], batch: Any) -> ConfigError | None:
        """Make every call of the student that can be repeated. Returns why the first of the others cannot."""
        _link(calls, batch)
        obstacles = []
        for call in [c for c in calls if c.is_student] if self._has_same_paths else _calls_with_data(calls, set()):
            try:
                self._make(call)
            except ConfigError as error:
                obstacles += [error] * call.has_weights
        return next(iter(obstacles), None)

    def _make(self, call: Call) -> dict[Address, Tensor]:
        if call in self._results:
            return self._results[call]
        if call.is_ambiguous:
            raise _unclear_call(
                f"the step gives {call.path!r} a tensor that the student may have computed, and that is neither "
                "from the batch nor the unchanged output of a module"
            )
        if self._has_same_paths and call.path not in self._modules:
            raise _unclear_call(f"the step calls {call.path!r}, and the teacher has no such module")

        def counterpart(tensor: Tensor) -> Tensor:
            if id(tensor) not in call.links:
                return call.seen[id(tensor)].value
            source, address = call.links[id(tensor)]
            if address not in self._make(source):
                raise _unclear_call(
                    f"in eval mode the teacher's {source.path!r} does not return what the student's does"
                )
            return self._results[source][address]

        args, kwargs = map_nested(counterpart, call.arguments).split()
        module = self._modules[call.path] if self._has_same_paths else self.teacher
        try:
            self._results[call] = dict(addressed(module(*args, **kwargs)))
        except (TypeError, RuntimeError, NotImplementedError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise _unclear_call(f"it failed on the arguments that the step gave to {call.path!r} ({error})") from error
        return self._results[call]


def _link(calls: list[Call], batch: Any) -> None:
    """Work out where each call's tensors came from: data, an earlier call, or code that cannot be repeated."""
    data = {id(tensor) for _, tensor in addressed(batch)}
    earlier: list[Call] = []
    for call in calls:
        # Until a module with weights has run, and for another view through that same module, new tensors are data.
        takes_data = not earlier or call.path == earlier[0].path
        for key, argument in call.seen.items():
            tensor = argument.tensor
            source = next(((c, at, v) for c in reversed(earlier) for at, t, v in c.outputs if _same(t, tensor)), None)
            if source:
                call.links[key] = source[:2]
                call.is_ambiguous |= source[2] != argument.version
            elif _depends_on_parameter(tensor):
                call.is_ambiguous = True
            elif key in data or takes_data or not tensor.dtype.is_floating_point:
                data.add(key)
            else:
                call.is_ambiguous = True
        call.is_student = call.has_weights or call.is_ambiguous or bool(call.links)
        if call.is_student:
            earlier.append(call)
        else:
            data.update(id(tensor) for _, tensor, _ in call.outputs)


def _paths_around_taps(taps: Taps) -> set[str]:
    tapped = set(taps.modules.values())
    return {path for path, module in modules_by_path(taps.network).items() if not tapped.isdisjoint(module.modules())}


def _calls_with_data(calls: list[Call], holds_tap: set[str]) -> list[Call]:
    """The calls whose arguments a separate teacher takes: the first, and later views through the same module."""
    networks = [call for call in calls if call.has_weights]
    if not networks:
        return []
    first = networks[0]
    if first.links:
        raise _unclear_call(f"the step gives {first.path!r} a tensor that the student computed")
    fed = [first, *(call for call in networks[1:] if not call.links and not call.is_ambiguous)]
    for call in fed:
        if call.path != first.path and call.path in holds_tap and not call.seen.keys() <= first.seen.keys():
            raise _unclear_call(f"the step feeds different data to {first.path!r} and to {call.path!r}")
    return [call for call in fed if call.path == first.path]


def _same(output: Tensor, argument: Tensor) -> bool:
    if output is argument:
        return True
    # `detach()` makes another object.
    comparable = output.layout == argument.layout == torch.strided and output.dtype == argument.dtype
    return (
        comparable
        and output.shape == argument.shape
        and output.device == argument.device
        and output.is_set_to(argument)
    )


def _depends_on_parameter(tensor: Tensor) -> bool:
    leaves = (getattr(node, "variable", None) for node in autograd_nodes(tensor))
    return isinstance(tensor, nn.Parameter) or any(isinstance(leaf, nn.Parameter) for leaf in leaves)


def _version(tensor: Tensor) -> int:
    try:
        return version_of(tensor)
    except RuntimeError:  # made in inference mode
        return 0


def _has_same_paths(teacher: nn.Module, student: nn.Module) -> bool:
    """Whether the teacher is of the student's class, or can only be entered through its parts."""
    teacher, student = (uncompiled(network) for network in (teacher, student))
    if isinstance(teacher, torch.jit.ScriptModule):
        return False
    return type(teacher) is type(student) or not has_forward(teacher)


def _unclear_call(reason: str) -> ConfigError:
    return ConfigError(
        f"It is not clear how to call the teacher: {reason}. "
        "Pass teacher_forward=lambda teacher, batch: ... to run the teacher yourself."
    )
