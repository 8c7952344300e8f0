"""Running a model on the calibration samples round after round, each time from the activations that the last one left.

A refit in forward order takes a round for each layer, and a probe one for each group. From the model's start, their
time would grow with the square of its depth. So one pass is recorded as a tape for each shape of batch, and a round
runs from the tape only the ops between a batch's stored activations and the tensors that are wanted. Where a tape
does not hold, as behind compiled code or a branch on the data, the model itself runs.
"""

import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from prunekit.graph.tape import Node, Tape, Value, Visitor, record
from prunekit.pruning.calibration.samples import Batch, Calibration, choose_path
from prunekit.pruning.calibration.store import Stored
from prunekit.surgery.tensors import named_tensors
from prunekit.utils.failures import suppress_model_errors
from prunekit.utils.isolation import isolated

V = TypeVar("V", bound=Visitor)

_MOST_NODES = 200_000  # on all tapes together


class ReplayRules(NamedTuple):
    """What a first look at the model has shown.

    Attributes:
        last_calls: Nothing of interest follows once these layers have run this often. Empty if the result is needed.
        layout: In which convolutions are to get their images. None if a tape does not give what the model does.
    """

    last_calls: Mapping[str, int]
    layout: torch.memory_format | None


class _Checkpoint(NamedTuple):
    """What the ops from `position` on read of those ahead of it."""

    position: int
    values: dict[Value, Stored]


_START = _Checkpoint(0, {})


class _OtherPathError(Exception):
    """This batch does not take the path that is on the tape."""


class Replay:
    """Rounds of passes of one model, whose shapes must not change. Its weights may."""

    def __init__(self, model: nn.Module, calibration: Calibration, rules: ReplayRules) -> None:
        self.model, self.calibration, self.rules = model, calibration, rules
        self._shared: dict[Hashable, Tape] = {}
        self._own: dict[Batch, Tape | None] = {}  # for a batch that has left the shared tape; None once it left its own
        self._checkpoints: dict[Batch, _Checkpoint] = {}
        self._changed: set[str] = set()
        self._nodes = 0

    def note_change(self, keys: Collection[str]) -> None:
        """Call it when these tensors of the model change for good."""
        self._changed.update(keys)

    def round(
        self, make_visitor: Callable[[Batch], V], *, training: bool = False, changing: Collection[str] | None = None
    ) -> Iterator[tuple[Batch, V]]:
        """Each batch, with a new visitor that has seen its pass.

        Args:
            changing: The keys of the tensors that are swapped for this round, or will change after it. If given, the
                activations ahead of them and of the first visit are stored for the next round.
        """
        choose_path(self.model, training=training)
        weights = {key: slot.tensor for key, slot in named_tensors(self.model).items()}
        first_read = functools.cache(functools.partial(_first_read, keys={*self._changed, *(changing or ())}))
        self._checkpoints = {
            batch: kept for batch, kept in self._checkpoints.items() if kept.position <= first_read(self._tape(batch))
        }
        self._changed = set()

        @functools.cache
        def plan(tape: Tape, start: int) -> _Plan | None:
            settled = None if changing is None else _first_read(tape, changing)
            return _Plan.of(tape, start, make_visitor(next(iter(self.calibration))), settled)

        for batch in self.calibration:
            with isolated(batch.seed):
                if training or self.rules.layout is None:
                    visitor = self._run_model(batch, make_visitor(batch))
                else:
                    visitor = self._run(batch, make_visitor, plan, weights)
            yield batch, visitor

    def _tape(self, batch: Batch) -> Tape | None:
        return self._own[batch] if batch in self._own else self._shared.get(batch.signature)

    def _run(
        self,
        batch: Batch,
        make_visitor: Callable[[Batch], V],
        make_plan: Callable[[Tape, int], "_Plan | None"],
        weights: Mapping[str, Tensor],
    ) -> V:
        if tape := self._tape(batch):
            plan = make_plan(tape, self._checkpoints.get(batch, _START).position) or make_plan(tape, 0)
            if plan is None:
                return self._run_model(batch, make_visitor(batch))
            with suppress_model_errors():  # if the model is at fault, its own pass raises that again
                return self._run_tape(batch, plan, make_visitor(batch), weights)
            self._checkpoints.pop(batch, None)
            if self.rules.layout is torch.channels_last:  # a `view` may allow that for some shapes only
                self.rules, self._checkpoints = self.rules._replace(layout=torch.preserve_format), {}
                return self._run(batch, make_visitor, make_plan, weights)
        visitor = make_visitor(batch)
        if batch in self._own or self._nodes > _MOST_NODES:
            self._own[batch] = None
            return self._run_model(batch, visitor)
        new = record(self.model, batch.program(), visitor, self._is_at_end)
        self._nodes += len(new.nodes)
        if tape:
            self._own[batch] = new
        else:
            self._shared[batch.signature] = new
        return visitor

    def _is_at_end(self, tape: Tape) -> bool:
        last = self.rules.last_calls
        return bool(last) and all(len(tape.calls.get(name, ())) >= calls for name, calls in last.items())

    def _run_model(self, batch: Batch, visitor: V) -> V:
        record(self.model, batch.program(), visitor, lambda _: visitor.is_done())
        return visitor

    def _run_tape(self, batch: Batch, plan: "_Plan", visitor: V, weights: Mapping[str, Tensor]) -> V:
        stored = self._checkpoints[batch].values if plan.start else {}
        tensors = _Tensors(weights, stored, plan.written, self.rules.layout)
        if not plan.start:
            tensors.update(zip(plan.tape.inputs, batch.program().tensors(), strict=True))
        _execute(plan.settling, tensors, visitor)
        if plan.stop > plan.start:
            new = [value for value in plan.kept if value not in stored or value.memory in plan.settling.written]
            store = self.calibration.store
            if store.has_spare(sum(tensors[value].nbytes for value in new)):
                values = {value: store.put(tensors[value]) if value in new else stored[value] for value in plan.kept}
                self._checkpoints[batch] = _Checkpoint(plan.stop, values)
        _execute(plan.looking, tensors, visitor)
        if visitor.wants_result:
            visitor.see_result({address: tensors[value] for address, value in plan.tape.returned.items()})
        return visitor


class _Tensors(dict[Value, Tensor]):
    """The tensors of one pass. Stored ones are loaded when an op first reads them."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        stored: Mapping[Value, Stored],
        written: Collection[int],
        layout: torch.memory_format | None,
    ) -> None:
        self.weights, self.stored, self.written, self.layout = weights, stored, written, layout

    def arguments(self, node: Node) -> Mapping[Value, Tensor]:
        if self.layout is torch.channels_last and node.op == "conv2d" and len(node.inputs[0].shape) == 4:
            given = {value: self[value] for value in node.inputs}
            return {**given, node.inputs[0]: given[node.inputs[0]].contiguous(memory_format=self.layout)}
        return self

    def __missing__(self, value: Value) -> Tensor:
        if value not in self.stored:
            return value.held(self.weights)
        self[value] = self.stored[value].load(to_write=value.memory in self.written)
        return self[value]


@dataclass
class _Stretch:
    """Ops of a tape, each of which is run, shown to the visitor, or both."""

    nodes: list[Node]
    run: Collection[Node]
    visited: Mapping[Node, Sequence[Value]]
    needed_after: Collection[Value]
    last_uses: dict[Node, list[Value]] = field(init=False)
    written: set[int] = field(init=False)

    def __post_init__(self) -> None:
        last = {value: node for node in self.nodes for value in (*node.inputs, *node.outputs)}
        self.last_uses = {node: [] for node in self.nodes}
        for value in last.keys() - self.needed_after:
            self.last_uses[last[value]].append(value)
        self.written = {memory for node in self.run for memory in node.writes}


def _execute(stretch: _Stretch, tensors: _Tensors, visitor: Visitor) -> None:
    for node in stretch.nodes:
        if node in stretch.visited and node.layer is None:
            visitor.visit(node, tensors)
        if node.answer and [node.call(tensors)] != node.answer:
            raise _OtherPathError
        if node in stretch.run and not node.answer:
            tensors.update(zip(node.outputs, node.run(tensors.arguments(node)), strict=True))
            if any(tensors[value].shape != value.shape for value in node.outputs):
                raise _OtherPathError
        if node in stretch.visited and node.layer is not None:
            visitor.visit(node, tensors)
        for value in stretch.last_uses[node]:
            tensors.pop(value, None)


@dataclass
class _Plan:
    """One round on one tape. The ops from `start` to `stop` run and `kept` is stored; then what a visit needs."""

    tape: Tape
    start: int
    stop: int
    kept: list[Value]
    settling: _Stretch
    looking: _Stretch

    @property
    def written(self) -> set[int]:
        return self.settling.written | self.looking.written

    @classmethod
    def of(cls, tape: Tape, start: int, visitor: Visitor, settled: int | None) -> "_Plan | None":
        """`settled` is how many ops will never give other results. None is returned if the tape cannot serve."""
        visited = {node: wanted for node in tape.nodes if (wanted := visitor.wants(node))}
        returned = list(tape.returned.values()) if visitor.wants_result else []
        first = min((node.index for node in visited), default=len(tape.nodes))
        end = len(tape.nodes) if visitor.wants_result else max((node.index + 1 for node in visited), default=start)
        if first < start or end > tape.repeatable or (visitor.wants_result and not returned):
            return None
        stop = start if settled is None else max(start, min(settled, first, end))
        kept = _crossing(tape, stop) if stop > start else []
        memories = [value.memory for value in kept]
        if any(memories.count(memory) > 1 for node in tape.nodes[stop:] for memory in node.writes):
            stop, kept = start, []  # stored apart, one would miss a write to the other

        needed = {value.node for values in (*visited.values(), returned) for value in values}
        needed |= {node for node in tape.nodes[stop:end] if node.may_steer or (returned and node.writes)}
        needed |= {earlier for node in visited for earlier in node.follows}
        for node in reversed(tape.nodes[stop:end]):
            if node in needed:
                needed.update(node.follows, (value.node for value in node.inputs))
        run = {node for node in tape.nodes[stop:end] if node in needed}
        settling = _Stretch(tape.nodes[start:stop], set(tape.nodes[start:stop]), {}, set(kept))
        looking = _Stretch(sorted({*run, *visited}, key=lambda node: node.index), run, visited, set(returned))
        return cls(tape, start, stop, kept, settling, looking)


def _first_read(tape: Tape | None, keys: Collection[str]) -> int:
    nodes = tape.nodes if tape else []
    return next((node.index for node in nodes if any(value.key in keys for value in node.operands)), len(nodes))


def _crossing(tape: Tape, position: int) -> list[Value]:
    """The values that are there ahead of an op, and that it, a later op or the caller reads."""
    read = [*(value for node in tape.nodes[position:] for value in node.inputs), *tape.returned.values()]
    given = set(tape.inputs)
    return list(dict.fromkeys(v for v in read if (v.node.index < position if v.node else v in given)))


class _Samples(Visitor):
    """A few values of each layer's output, ahead of the op `last`."""

    def __init__(self, last: int) -> None:
        self.values: list[Tensor] = []
        self.last = last

    def wants(self, node: Node) -> Sequence[Value]:
        return node.outputs if node.layer is not None and node.index < self.last else ()

    def visit(self, node: Node, tensors: Mapping[Value, Tensor]) -> None:
        output = tensors[node.outputs[0]]
        self.values.append(output.flatten()[:: output.numel() // 64 | 1].nan_to_num(0, 0, 0))


def faithful_layout(tape: Tape, model: nn.Module, batch: Batch) -> torch.memory_format | None:
    """The fastest layout in which the batch's tape gives what the model gives, if there is any.

    A CPU convolves and pools faster with the channels last, which a `view` may not allow. And native code may fill a
    tensor without a word to torch.
    """
    real, program = _Samples(tape.repeatable), batch.program()
    weights = {key: slot.tensor for key, slot in named_tensors(model).items()}
    plan = _Plan.of(tape, 0, real, None)
    if plan is None or not plan.looking.visited:
        return None
    with isolated(batch.seed):
        record(model, program, real, lambda new: len(new.nodes) >= tape.repeatable)
        for layout in (torch.channels_last, torch.preserve_format) if batch.seeds.is_cpu else (torch.preserve_format,):
            replayed, tensors = _Samples(tape.repeatable), _Tensors(weights, {}, (), layout)
            tensors.update(zip(tape.inputs, program.tensors(), strict=True))
            with suppress_model_errors():
                _execute(plan.looking, tensors, replayed)
                pairs = zip(real.values, replayed.values, strict=True)
                if torch.stack([(ours - theirs).norm() <= 1e-3 * theirs.norm() for theirs, ours in pairs]).all():
                    return layout
    return None
