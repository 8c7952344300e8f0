"""The first step of automatic distillation, which shows what to compare."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from prunekit.distill.automatic.choice import TermChoice
from prunekit.distill.automatic.heads import LossGraph, find_heads
from prunekit.distill.automatic.matching import Matching, prefixes_of_copy
from prunekit.distill.automatic.module_outputs import ModuleOutputs
from prunekit.distill.automatic.selection import TermSelection, no_terms
from prunekit.distill.step_recording import StepRecording
from prunekit.distill.terms import Delivery
from prunekit.errors import ConfigError
from prunekit.surgery.cut import Cut
from prunekit.utils.failures import raise_machine_failure
from prunekit.utils.isolation import eager
from prunekit.utils.ranks import Ranks

TeacherForward = Callable[[Any, Any], Any]


class TermSearch(StepRecording):
    """Records what every module of both networks returns in one step, and chooses terms from that.

    Args:
        is_own_copy: Whether the teacher was copied from the student.
        teacher_step: Runs the whole training step on the teacher, for a step that cannot be replayed.

    Attributes:
        cuts: What a pruner has removed from the student before that step.
    """

    def __init__(
        self,
        student: nn.Module,
        teacher: nn.Module,
        teacher_forward: TeacherForward | None,
        *,
        is_own_copy: bool,
        teacher_step: TeacherForward | None,
    ) -> None:
        super().__init__(student, teacher, [], [], teacher_forward)
        self.cuts: list[Cut] = []
        self._teacher_step = teacher_step
        # Now, since a cut may come before the first step.
        self._prefixes = ([], []) if is_own_copy else prefixes_of_copy(student, teacher)
        self._ours, self._theirs = ModuleOutputs(student, in_graph=True), ModuleOutputs(teacher, in_graph=False)

    def attach(self, undo: ExitStack) -> None:
        super().attach(undo)
        self._ours.attach(undo)
        self._theirs.attach(undo)

    def clear(self) -> None:
        super().clear()
        self._ours.clear()
        self._theirs.clear()

    def state_dict(self) -> dict[str, Any]:
        """For a checkpoint from between a cut and the first step: what each cut left of the modules' outputs."""
        paths = [path for path, _ in self.student.network.named_modules(remove_duplicate=False)]
        cuts = [{path: cut.kept_at(path, False) for path in paths} for cut in self.cuts]
        return {"prefixes": self._prefixes, "cuts": cuts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        def of_outputs(kept: Mapping[str, Any]) -> Cut:
            return Cut({}, lambda path, is_input: [] if is_input else kept.get(path, []))

        self._prefixes, self.cuts = state["prefixes"], list(map(of_outputs, state["cuts"]))

    def _set_active(self, active: bool) -> None:
        super()._set_active(active)
        self._ours.active = active

    def choose(self, task_loss: Tensor, ranks: Ranks) -> TermChoice | None:
        """Rank 0's terms for the watched step; None if its loss is not finite, as when every label is ignored."""
        self._set_active(False)
        graph = LossGraph(task_loss)
        heads = find_heads(self._ours.outputs, graph)
        self._theirs.wanted = {form.shape for head in heads for form in head.forms}
        # On every rank, since a model's own loss may add up counts across them.
        self._theirs.active = True
        with eager():
            obstacle = self.run_whole_teacher()
            repeats_step = obstacle is not None and self._repeat_step()
        self._theirs.active = False

        def select() -> TermChoice | None:
            if not task_loss.isfinite().all():
                return None
            if not heads:
                raise no_terms("the loss reads no output of a trainable layer of the student")
            prefixes = self._prefixes or prefixes_of_copy(self.student.network, self.teacher.network)
            matching = Matching(self._ours, self._theirs, graph, self.cuts, prefixes)
            selection = TermSelection(self._ours, self._theirs, graph, matching)
            with torch.enable_grad(), torch.autocast(task_loss.device.type, enabled=False):
                choice = selection.choose(task_loss.sum(), heads, None if repeats_step else obstacle)
            if repeats_step:  # the teacher's step would draw its own mixup or resize
                choice.deliveries += [Delivery(tap, tap, "student") for tap in self._recorder.data_inputs()]
                choice.repeats_step = True
            return choice

        return ranks.from_first(select)

    def _repeat_step(self) -> bool:
        if self._teacher_step is None:
            return False
        replayed = self._theirs.outputs, self._theirs.calls
        self._theirs.clear()
        try:
            with torch.no_grad():
                self._teacher_step(self.teacher.network, self.batch)
        except ConfigError as error:
            raise_machine_failure(error)
            self._theirs.outputs, self._theirs.calls = replayed
            return False
        return True
