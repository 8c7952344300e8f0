"""Writing down how a training step calls the student: its outermost module calls, and the ops between them."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from prunekit.distill.intercept import hookable_modules, intercept, modules_by_path
from prunekit.distill.teacher.draws import SharedDraws
from prunekit.distill.terms import Tap
from prunekit.distill.values import Arguments
from prunekit.program import Result, Step, Weight
from prunekit.surgery.tensors import named_tensors
from prunekit.utils.forwards import autograd_nodes
from prunekit.utils.isolation import RandomState
from prunekit.utils.nested import addressed, map_nested, tensors_in
from prunekit.utils.ops import DRAWS, OpMode, op_name
from prunekit.utils.torch_compat import in_backward, version_of

_LEAVE_TORCH = {"numpy", "array", "tolist", "dlpack"}
_ENTER_TORCH = {"tensor", "as_tensor", "asarray", "new_tensor"}
_CASTS = {"to", "type_as"}  # which read only the type of a second tensor
_SELECT_ROWS = {"getitem", "index_select"}


@dataclass(eq=False)
class Record:
    """One step of the program, and what the teacher must know to repeat it.

    Attributes:
        needs: The earlier steps whose results it reads, or that wrote into those.
        data: The ids of the tensors that it took as data.
        takes_features: Whether it takes anything that the student computed.
        follows_ops: Whether it could not have been recorded from the module calls alone.
        is_in_doubt: Whether it takes a tensor that the student may have computed out of sight.
        random_state: The generators' state ahead of it, if it may draw.
    """

    step: Step
    has_weights: bool
    needs: set[int] = field(default_factory=set)
    data: set[int] = field(default_factory=set)
    takes_features: bool = False
    follows_ops: bool = False
    is_in_doubt: bool = False
    random_state: RandomState | None = None

    @property
    def path(self) -> str | None:
        """The module's; None for an op."""
        return self.step.target if isinstance(self.step.target, str) else None


class _Source(NamedTuple):
    result: Result
    version: int
    is_feature: bool  # false for what comes from buffers alone
    is_decision: bool  # whole numbers or a mask that the step derived from features


class StudentRecorder(OpMode):
    """Records a step while `active`. The ops between the calls are seen only inside `with recorder:`.

    Args:
        tapped: The modules that stay hooked, wherever they lie.
        shared_keys: The keys of the tensors for which the teacher has its own.
    """

    def __init__(
        self, student: nn.Module, tapped: Collection[nn.Module], shared_keys: Collection[str], draws: SharedDraws
    ) -> None:
        super().__init__()
        self.student, self.tapped, self._shared_keys = student, list(tapped), shared_keys
        self._draws = draws
        self.active = False
        self.sees_ops = True
        self._run_uncompiled = torch.compiler.disable(self._run_between_calls)
        self._hooks: dict[int, ExitStack] = {}  # by id, since a torchmetric's hash changes with its state
        self.clear()

    def clear(self, batch: Any = None) -> None:
        self.records: list[Record] = []
        self._batch = {id(tensor) for tensor in tensors_in(batch)}
        self._sources, self._data, self._last_writes = (WeakIdKeyDictionary() for _ in range(3))
        self._keys: dict[int, str] = {}
        self._depth = 0
        self._inputs: list[tuple[Tensor, int]] = []  # of the running step, with their versions
        self._has_features = self._has_left_torch = False

    def attach(self, undo: ExitStack) -> None:
        for path, module in hookable_modules(self.student).items():
            before = partial(self._enter, path, next(module.parameters(), None) is not None)
            self._hooks[id(module)] = intercept(self.student, module, before, self._leave, order=1)
        undo.callback(lambda: self._unhook(list(self._hooks)))

    def unhook_inner_modules(self) -> None:
        """Stop watching the insides of what the step has been seen to call whole, which costs time in every layer."""
        modules = modules_by_path(self.student)
        called = {modules[record.path] for record in self.records if record.path is not None}
        needed = {self.student, *self.student.children(), *called, *self.tapped}
        self._unhook({id(inner) for module in called for inner in module.modules()} - set(map(id, needed)))

    def _unhook(self, ids: Collection[int]) -> None:
        for key in self._hooks.keys() & set(ids):
            self._hooks.pop(key).close()

    def data_inputs(self) -> list[Tap]:
        """The inputs of the student's calls that take data alone."""
        counts = Counter(record.path for record in self.records)
        numbers: Counter[str | None] = Counter()
        taps = []
        for record in self.records:
            if record.path is not None and record.has_weights and not record.takes_features:
                call = numbers[record.path] if counts[record.path] > 1 else None
                taps.append(Tap(record.path, input=True, call=call))
            numbers[record.path] += 1
        return taps

    def _enter(self, path: str, has_weights: bool, arguments: Arguments) -> None:
        if not self.active or in_backward():
            return
        self._depth += 1
        if self._depth == 1:
            self._begin(Step(path, *arguments.split()), has_weights, shares_decisions=True)

    def _leave(self, output: Any) -> None:
        if not self.active or in_backward():
            return
        if self._depth == 1:
            self._end(output)
        self._depth -= 1

    def run_op(self, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._depth or not self.active:
            return function(*args, **kwargs)
        return self._run_uncompiled(function, name, args, kwargs)

    def _run_between_calls(self, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inputs = tensors_in(args[:1] if name in _CASTS else (args, kwargs))
        picks_rows = name in _SELECT_ROWS and all(tensor.ndim == 1 for tensor in inputs[1:])
        if picks_rows:
            inputs = [tensor for tensor in inputs if not self._is_decision(tensor)]
        takes_features = any(map(self._is_feature, inputs)) and name not in ("grad", "backward")
        self._has_left_torch |= takes_features and name in _LEAVE_TORCH
        if takes_features or (inputs and all(tensor in self._sources or self._key(tensor) for tensor in inputs)):
            self._begin(Step(function, tuple(args), kwargs), False, shares_decisions=picks_rows)
            output = function(*args, **kwargs)
            self._end(args[0] if name == "setitem" else output)
            return output
        output = function(*args, **kwargs)
        if not self._has_left_torch or (name not in _ENTER_TORCH and all(map(self._is_known_data, inputs))):
            for tensor in tensors_in(output):
                self._data[tensor] = None
        return output

    def _begin(self, step: Step, has_weights: bool, *, shares_decisions: bool) -> None:
        """With `shares_decisions` the teacher takes the student's choice of rows or labels, and makes none."""
        record = Record(step, has_weights, follows_ops=not isinstance(step.target, str))
        if record.path is not None:
            record.random_state = self._draws.state()
        elif op_name(step.target) in DRAWS:  # type: ignore[arg-type]
            record.random_state = RandomState()

        def stand_in(tensor: Tensor) -> Tensor | Result | Weight:
            if key := self._key(tensor):
                record.takes_features |= self._is_feature(tensor)
                record.follows_ops = True
                return Weight(key)
            source = self._sources.get(tensor)
            if source is None or (source.is_decision and shares_decisions):
                return self._as_data(record, tensor)
            record.needs.add(source.result.step)
            record.takes_features |= source.is_feature
            if _version(tensor) != source.version:
                writer, version = self._last_writes.get(_memory(tensor), (source.result.step, None))
                record.needs.add(writer)
                record.is_in_doubt |= version != _version(tensor)
            return source.result

        self._inputs = [(tensor, _version(tensor)) for tensor in tensors_in((step.args, step.kwargs))]
        record.step = Step(step.target, *map_nested(stand_in, (step.args, step.kwargs)))
        record.takes_features |= record.is_in_doubt
        record.follows_ops |= record.is_in_doubt or any(self.records[index].follows_ops for index in record.needs)
        self.records.append(record)

    def _as_data(self, record: Record, tensor: Tensor) -> Tensor:
        record.data.add(id(tensor))
        if tensor.dtype.is_floating_point and id(tensor) not in self._batch:
            record.follows_ops |= self._has_features
            record.is_in_doubt |= (
                (self._has_left_torch and not self._is_known_data(tensor))
                or (bool(self._last_writes) and _memory(tensor) in self._last_writes)
                or _depends_on_parameter(tensor)
            )
        return tensor.detach().clone()  # either network may change its input in place

    def _end(self, output: Any) -> None:
        record, index = self.records[-1], len(self.records) - 1
        inputs, self._inputs = self._inputs, []
        is_feature = record.has_weights or record.takes_features
        if record.path is not None and not is_feature:  # an augmentation, whose result is data
            for tensor in tensors_in(output):
                self._sources.pop(tensor, None)
                self._data[tensor] = None
            return
        self._has_features |= is_feature
        for tensor, version in inputs:
            if _version(tensor) != version and (record.path is None or tensor in self._sources):
                self._last_writes[_memory(tensor)] = index, _version(tensor)
        decides = record.path is None and any(
            self._is_decision(tensor) or (tensor.dtype.is_floating_point and self._is_feature(tensor))
            for tensor, _ in inputs
        )
        for address, tensor in addressed(output):
            is_decision = decides and not (tensor.dtype.is_floating_point or tensor.dtype.is_complex)
            self._sources[tensor] = _Source(Result(index, address), _version(tensor), is_feature, is_decision)

    def _key(self, tensor: Tensor) -> str | None:
        if not (self.sees_ops and self._shared_keys):
            return None
        if not self._keys:  # found anew in each step, since a cut replaces the tensors
            slots = named_tensors(self.student).items()
            self._keys = {id(slot.tensor): key for key, slot in slots if key in self._shared_keys}
        return self._keys.get(id(tensor))

    def _is_feature(self, tensor: Tensor) -> bool:
        if isinstance(tensor, nn.Parameter):
            return tensor.requires_grad
        return tensor in self._sources and self._sources[tensor].is_feature

    def _is_decision(self, tensor: Tensor) -> bool:
        return tensor in self._sources and self._sources[tensor].is_decision

    def _is_known_data(self, tensor: Tensor) -> bool:
        is_small = not (tensor.dtype.is_floating_point and tensor.ndim)
        return is_small or tensor in self._data or id(tensor) in self._batch or bool(self._key(tensor))


def _depends_on_parameter(tensor: Tensor) -> bool:
    leaves = [tensor, *(getattr(node, "variable", None) for node in autograd_nodes(tensor))]
    return any(isinstance(leaf, nn.Parameter) and leaf.requires_grad for leaf in leaves)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(tensor)


def _memory(tensor: Tensor) -> object:
    """One object for a tensor and all its views."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor
