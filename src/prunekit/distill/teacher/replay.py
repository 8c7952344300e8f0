"""Repeating on the teacher what a step did with the student, without running the step's own code again."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prunekit.distill.intercept import modules_by_path
from prunekit.distill.taps import Taps
from prunekit.distill.teacher.draws import SharedDraws
from prunekit.distill.teacher.recording import Record
from prunekit.errors import ConfigError
from prunekit.surgery.tensors import named_tensors
from prunekit.utils.failures import raise_machine_failure
from prunekit.utils.forwards import has_forward
from prunekit.utils.names import listing
from prunekit.utils.nested import Address, addressed
from prunekit.utils.ops import op_name
from prunekit.utils.torch_compat import uncompiled


class TeacherReplay:
    """Runs those steps of a recording that the teacher's taps depend on, each once.

    Attributes:
        shared_keys: The keys of the tensors for which the teacher uses its own.
    """

    def __init__(self, student: Taps, teacher: Taps, draws: SharedDraws) -> None:
        self.teacher, self._draws = teacher.network, draws
        self._modules = modules_by_path(teacher.network)
        self._has_same_paths = _has_same_paths(teacher.network, student.network)
        self.shared_keys = set(named_tensors(self.teacher)) if self._has_same_paths else set()
        self._holds_tap = _paths_around_taps(teacher if self._has_same_paths else student)
        self._results: dict[int, dict[Address, Tensor]] = {}

    def clear(self) -> None:
        self._results.clear()

    def needs_ops(self, records: Sequence[Record]) -> bool:
        """Whether the module calls alone do not show how to repeat this step."""
        return any(record.follows_ops for record in records if record.has_weights or record.path in self._holds_tap)

    def run(self, records: Sequence[Record]) -> None:
        if not self._has_same_paths:
            self._run_steps(records, _calls_with_data(records, self._holds_tap))
            return
        wanted = [index for index, record in enumerate(records) if record.path in self._holds_tap]
        if not wanted:
            for index in _student_calls(records):
                self._module(str(records[index].path))  # says which module the teacher lacks
        self._run_steps(records, wanted)

    def run_all(self, records: Sequence[Record]) -> ConfigError | None:
        """Make every call of the student that can be repeated. Returns why the first of the others cannot."""
        obstacle = None
        for index in _student_calls(records) if self._has_same_paths else _calls_with_data(records, ()):
            try:
                self._run_steps(records, [index])
            except ConfigError as error:
                if records[index].has_weights:
                    obstacle = obstacle or error
        return obstacle

    def _run_steps(self, records: Sequence[Record], wanted: Collection[int]) -> None:
        needed = set(wanted)
        for index in reversed(range(len(records))):
            if index in needed:
                needed |= records[index].needs
        for index in sorted(needed - self._results.keys()):
            with self._draws.repeating(records[index].random_state):
                self._results[index] = dict(addressed(self._run_step(records, records[index])))

    def _run_step(self, records: Sequence[Record], record: Record) -> Any:
        name = _name(record)
        if record.is_in_doubt:
            raise _unclear_call(
                f"the step gives {name} a tensor that the student may have computed outside torch's own functions, "
                "as in NumPy or TorchScript"
            )
        try:
            args, kwargs = record.step.arguments(self.teacher, self._results)
        except KeyError:
            sources = listing([_name(records[index]) for index in sorted(record.needs)])
            raise _unclear_call(
                f"in eval mode the teacher's {sources} does not return what the student's does"
            ) from None
        target = record.step.target
        if isinstance(target, str):
            target = self._module(target)
        elif "training" in kwargs and not (op_name(target) == "batch_norm" and args[1] is None):
            kwargs = {**kwargs, "training": False}  # as in F.dropout(x, training=self.training)
        try:
            output = target(*args, **kwargs)
        except (TypeError, RuntimeError, IndexError) as error:
            raise_machine_failure(error)
            raise _unclear_call(f"it failed on the arguments that the step gave to {name} ({error})") from error
        return args[0] if record.path is None and op_name(target) == "setitem" else output

    def _module(self, path: str) -> nn.Module:
        if not self._has_same_paths:
            return self.teacher
        if path not in self._modules:
            raise _unclear_call(f"the step calls {path!r}, and the teacher has no such module")
        return self._modules[path]


def _name(record: Record) -> str:
    target = record.step.target
    return repr(target) if isinstance(target, str) else f"`{op_name(target)}`"


def _student_calls(records: Sequence[Record]) -> list[int]:
    """The module calls, but for augmentations."""
    return [
        at for at, each in enumerate(records) if each.path is not None and (each.has_weights or each.takes_features)
    ]


def _calls_with_data(records: Sequence[Record], holds_tap: Collection[str]) -> list[int]:
    """The calls whose arguments a separate teacher takes: the first, and later views through the same module."""
    networks = {index: record for index, record in enumerate(records) if record.has_weights}
    if not networks:
        return []
    first = next(iter(networks.values()))
    if first.takes_features:
        raise _unclear_call(f"the step gives {first.path!r} a tensor that the student computed")
    fed = {index: record for index, record in networks.items() if not record.takes_features}
    for record in fed.values():
        if record.path != first.path and record.path in holds_tap and not record.data <= first.data:
            raise _unclear_call(f"the step feeds different data to {first.path!r} and to {record.path!r}")
    return [index for index, record in fed.items() if record.path == first.path]


def _paths_around_taps(taps: Taps) -> set[str]:
    tapped = set(taps.modules.values())
    return {path for path, module in modules_by_path(taps.network).items() if not tapped.isdisjoint(module.modules())}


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
