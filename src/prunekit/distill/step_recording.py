"""One step's forward passes: recording the student, and running the teacher when it is needed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from prunekit.distill.taps import Taps
from prunekit.distill.targets import DetectorInputs
from prunekit.distill.teacher.draws import SharedDraws
from prunekit.distill.teacher.early_exit import TeacherEarlyExit
from prunekit.distill.teacher.recording import StudentRecorder
from prunekit.distill.teacher.replay import TeacherReplay
from prunekit.distill.terms import Delivery, Tap, Term, as_tap
from prunekit.distill.values import detached_copy
from prunekit.errors import ConfigError
from prunekit.utils.isolation import RandomState


class StepRecording:
    """The tapped values of both networks in one training step.

    The teacher runs after the student, or earlier if the student reaches a value that the teacher delivers.
    """

    def __init__(
        self,
        student: nn.Module,
        teacher: nn.Module,
        terms: Sequence[Term],
        deliveries: Sequence[Delivery],
        teacher_forward: Callable[[Any, Any], Any] | None,
    ) -> None:
        self.student, self.teacher = Taps(student, "student"), Taps(teacher, "teacher")
        self.detector = DetectorInputs(student)
        self.batch: Any = None
        self.is_open = False
        self._pairs = [(as_tap(term.student), as_tap(term.teacher)) for term in terms]
        for ours, theirs in self._pairs:
            self.student.record(ours)
            self.teacher.record(theirs)
        for delivery in deliveries:
            ends = [(self.teacher, as_tap(delivery.teacher)), (self.student, as_tap(delivery.student))]
            (giver, source), (receiver, target) = ends if delivery.source == "teacher" else ends[::-1]
            giver.give(source)
            receiver.receive(target, partial(self._supply, giver, source))
        self._teacher_forward = teacher_forward
        self._draws = SharedDraws(student, teacher)
        self._first_state: RandomState | None = None
        self._replay = TeacherReplay(self.student, self.teacher, self._draws)
        self._recorder = StudentRecorder(student, self.student.modules.values(), self._replay.shared_keys, self._draws)
        self._teacher_modules = list(teacher.modules())
        self._has_run = self._watches_every_module = False

    def attach(self, undo: ExitStack) -> None:
        replays = self._teacher_forward is None
        self.detector.attach(undo, self.teacher.network if replays else None)
        self.student.attach(undo)
        self.teacher.attach(undo)
        if replays:
            self._recorder.attach(undo)
        self._early_exit = TeacherEarlyExit(self.teacher, undo)
        self._watches_every_module = self._recorder.sees_ops = replays
        undo.callback(self.clear)

    @contextmanager
    def watching(self, batch: Any) -> Iterator[None]:
        self.clear()
        self.batch, self.is_open = batch, True
        self._recorder.clear(batch)
        self._first_state = self._draws.state() if self._teacher_forward else None
        self._set_active(True)
        try:
            with self._draws.in_student(), self._recorder if self._recorder.sees_ops else nullcontext():
                yield
        finally:
            self._set_active(False)

    def _set_active(self, active: bool) -> None:
        self.student.active = self._recorder.active = self.detector.active = active

    def finish(self) -> None:
        """Stop recording the student, and run the teacher until it has given every matching value."""
        self._set_active(False)
        recorder, records = self._recorder, self._recorder.records
        needs_ops = self._replay.needs_ops(records)
        if self._watches_every_module and records:
            self._watches_every_module, recorder.sees_ops = False, needs_ops
            recorder.unhook_inner_modules()
        elif needs_ops and not recorder.sees_ops:
            recorder.sees_ops = True  # from the next step on: this one has taken a new path, and has no terms
            return
        if not any(self.student.counts()):
            return
        if self._teacher_forward or self._has_run:
            self._run_teacher()
        else:
            kind = (self.student.counts(), tuple(record.path for record in records if record.path is not None))
            self._early_exit.run(self._run_teacher, kind, self._is_matched)

    def clear(self) -> None:
        for part in (self.student, self.teacher, self.detector, self._recorder, self._replay, self._draws):
            part.clear()
        self.batch, self.is_open, self._has_run = None, False, False

    def _is_matched(self) -> bool:
        return all(self.teacher.features(theirs) or not self.student.features(ours) for ours, theirs in self._pairs)

    def run_whole_teacher(self) -> ConfigError | None:
        """Run the teacher whatever its taps need. Returns why a call of the step cannot be repeated, if one cannot."""
        return self._run_teacher(whole=True)

    def _run_teacher(self, *, whole: bool = False) -> ConfigError | None:
        teacher = self.teacher.network
        if any(module.training for module in self._teacher_modules):
            teacher.eval()
        has_run, self._has_run = self._has_run, True
        self.teacher.active = True
        try:
            with torch.no_grad(), self._draws.in_teacher():
                if self._teacher_forward is None:
                    return (self._replay.run_all if whole else self._replay.run)(self._recorder.records)
                if not has_run:
                    with self._draws.repeating(self._first_state):
                        self._teacher_forward(teacher, self.batch)
                return None
        finally:
            self.teacher.active = False

    def _supply(self, giver: Taps, tap: Tap, number: int) -> Any:
        values = giver.given[tap]
        if giver is self.teacher and number >= len(values):
            self._run_teacher()
        if number >= len(values):
            raise ConfigError(
                f"A delivery needs value number {number + 1} of {tap}, and by then the {giver.role} had made "
                f"{len(values)}. Pair the calls with Tap(path, call=...). Where deliveries go both ways, the "
                "student must give before it receives."
            )
        return detached_copy(values[number])
