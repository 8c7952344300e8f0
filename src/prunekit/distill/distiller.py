"""Distillation for any training loop."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from prunekit.checkpoint import load_state
from prunekit.checkpoint.plan import Plan
from prunekit.checkpoint.versions import VERSION, check_version
from prunekit.distill.automatic import TermChoice, TermSearch
from prunekit.distill.automatic.choice import FEATURE_KINDS
from prunekit.distill.step_recording import StepRecording
from prunekit.distill.teacher.making import device_and_dtype, make_teacher
from prunekit.distill.term_losses import TermLosses
from prunekit.distill.terms import Delivery, Term, check_terms
from prunekit.errors import CheckpointError, ConfigError, TrainingError, warn
from prunekit.surgery.cut import Cut
from prunekit.utils.files import PathLike
from prunekit.utils.isolation import eager
from prunekit.utils.log import logger
from prunekit.utils.ranks import Ranks
from prunekit.utils.torch_compat import is_compiled, repeatable_backward

_STEPS_BEFORE_WARNING = 10  # a term on a branch that is taken at random has recorded by then


class Distiller:
    """Computes distillation terms for the steps that it watches.

    It takes the terms, teacher options and deliveries of `DistillationCallback`. Without `terms` it chooses them in the
    first step, from the task's loss that `losses` is given; with `ranks`, every process takes rank 0's choice, and
    `teacher_step` is a `teacher_forward` to fall back on where the recorded step cannot be replayed on the teacher.

    To resume, pass an earlier `state_dict()` as `state`; if the student has been pruned since it was built, `unpruned`
    is the model as built, from which the default teacher takes its architecture.

    Example:
        >>> from prunekit.losses import KLDivergence
        >>> student, teacher = nn.Sequential(nn.Linear(4, 3)), nn.Sequential(nn.Linear(4, 3))
        >>> with Distiller(student, [Term("0", "0", KLDivergence(), name="kd")], teacher=teacher) as distiller:
        ...     with distiller.watch():
        ...         loss = student(torch.ones(2, 4)).square().mean()
        ...     (loss + distiller.losses()["kd"]).backward()
    """

    def __init__(
        self,
        student: nn.Module,
        terms: Sequence[Term] | None = None,
        *,
        teacher: nn.Module | None = None,
        teacher_checkpoint: PathLike | None = None,
        teacher_forward: Callable[[Any, Any], Any] | None = None,
        deliveries: Sequence[Delivery] = (),
        state: Mapping[str, Any] | None = None,
        unpruned: nn.Module | None = None,
        ranks: Ranks | None = None,
        teacher_step: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        names = check_terms(terms, deliveries)
        self.student, self._teacher_forward, self._ranks = student, teacher_forward, ranks or Ranks()
        self.saves_teacher = teacher is None and teacher_checkpoint is None
        self._is_automatic, self._teacher_step = terms is None, teacher_step
        if state:
            self._check(state, names)
        self.teacher: nn.Module | None = None
        if not (state and state["stopped"]):
            self.teacher = make_teacher(student if unpruned is None else unpruned, teacher, teacher_checkpoint)
            if self.saves_teacher and not state and not Plan.of(self.teacher).is_empty:
                warn(
                    "The student is already pruned, and so is its copy, the default teacher. "
                    "To distil from the dense model, give its file as teacher_checkpoint."
                )
        self._hooks: ExitStack | None = None
        self._choice: TermChoice | None = None
        self._steps = 0
        self._warned: set[str] = set()
        if state and state.get("choice"):
            self._use_choice(TermChoice.from_state(state["choice"]))
        else:
            self._use(list(terms or ()), deliveries)
        self._move_to_student()
        if state:
            self._losses.load_state_dict(state)
            if self.teacher is not None and self.saves_teacher:
                plan = Plan.from_dict(state["teacher_plan"]) if state.get("teacher_plan") else None
                load_state(self.teacher, state["teacher"], plan, source="The checkpoint's teacher")
            if isinstance(self._recording, TermSearch) and "search" in state:
                self._recording.load_state_dict(state["search"])

    def _use(self, terms: list[Term], deliveries: Sequence[Delivery], optional: Sequence[int] = ()) -> None:
        self._losses = TermLosses(self.student, terms, deliveries, optional)
        self.terms, self.deliveries, self.names = terms, list(deliveries), self._losses.names
        self.modules = self._losses.modules
        """The connectors and the losses."""
        self._recording: StepRecording | None = None
        if self.teacher is None:
            return
        if not set(self.modules.parameters()).isdisjoint([*self.student.parameters(), *self.teacher.parameters()]):
            raise ConfigError("A connector or a loss shares parameters with one of the networks. Pass a copy.")
        if terms:
            self._recording = StepRecording(self.student, self.teacher, terms, deliveries, self._teacher_forward)
        else:
            self._recording = TermSearch(
                self.student,
                self.teacher,
                self._teacher_forward,
                is_own_copy=self.saves_teacher,
                teacher_step=self._teacher_step,
            )

    def _use_choice(self, choice: TermChoice) -> None:
        self._choice = choice
        if choice.repeats_step:
            self._teacher_forward = self._teacher_forward or self._teacher_step
        features = [index for index, term in enumerate(choice.terms) if term.kind in FEATURE_KINDS]
        self._use(choice.make_terms(), choice.deliveries, optional=features)
        self._losses.alignment.know_shapes([term.shapes for term in choice.terms])

    def parameters(self) -> list[nn.Parameter]:
        """What the optimizer must train besides the student. Automatic terms have nothing to train."""
        return [parameter for parameter in self.modules.parameters() if parameter.requires_grad]

    @property
    def unused(self) -> list[str]:
        """The terms that no step has had anything to compare for."""
        return list(self._losses.unused)

    @contextmanager
    def watch(self, batch: Any = None) -> Iterator[None]:
        """Surround the student's forward pass. `batch` is for `teacher_forward`, `loss_args` and labels."""
        if self._recording is None:
            raise TrainingError("Distillation has stopped and the teacher is gone. Make a new Distiller.")
        recording, is_first = self._recording, self._hooks is None
        if is_first:
            self._attach(recording)
        # The first step has a hook on every module, which would break a compiled graph everywhere.
        eagerly = is_first and is_compiled(self.student)
        with eager() if eagerly else nullcontext(), recording.watching(batch):
            yield

    def losses(self, task_loss: Tensor | None = None) -> dict[str, Tensor]:
        """Run the teacher, and return each term of the watched step, weighted. Call it once a step, before backward.

        Automatic terms are chosen from the first step's `task_loss`, and are zero in that step. In every step it tells
        real positions from padding.
        """
        recording = self._recording
        if recording is None or not recording.is_open:
            raise TrainingError("losses() needs a step of its own: run the student inside `with distiller.watch():`.")
        try:
            if isinstance(recording, TermSearch):
                self._choose(recording, task_loss)
                return {name: torch.zeros((), device=self._device) for name in self.names}
            recording.finish()
            losses = self._losses.compute(recording, task_loss, self._device)
        finally:
            recording.clear()
        self._steps += 1
        if self._steps == _STEPS_BEFORE_WARNING:
            self.warn_of_idle_terms()
        return losses

    def _choose(self, search: TermSearch, task_loss: Tensor | None) -> None:
        if not isinstance(task_loss, Tensor):
            raise ConfigError("Automatic terms are chosen from the task's loss. Call distiller.losses(loss).")
        choice = search.choose(task_loss, self._ranks)
        self.close()
        if choice is None:
            return
        self._use_choice(choice)
        for cut in search.cuts:
            self._losses.follow(cut, ())
        if self._ranks.rank == 0:
            logger.info(choice.summary())
            logger.debug(choice.as_code())

    def warn_of_idle_terms(self) -> None:
        """Warn, once each, of the terms that have taught the student nothing. `losses` does so after ten steps."""
        if not self._steps or self._ranks.rank != 0:
            return
        for name, reason in self._losses.idle_terms().items():
            if name not in self._warned:
                self._warned.add(name)
                warn(f"The distillation term {name!r} {reason}")

    def discard(self) -> None:
        """Forget the watched step, in place of `losses()`."""
        if self._recording:
            self._recording.clear()

    def follow(self, cut: Cut, optimizers: Iterable[Optimizer] = ()) -> None:
        """Tell the distiller what a pruner has just removed. Connectors shrink, with their state in `optimizers`."""
        if isinstance(self._recording, TermSearch):
            self._recording.cuts.append(cut)
        elif self._recording:
            self._losses.check_deliveries(cut)
        optimizers, before = list(optimizers), set(self.parameters())
        self._losses.follow(cut, optimizers)
        if self._recording and not optimizers and before != set(self.parameters()):
            warn("The cut replaced connectors' parameters, which no longer train. Call follow(cut, [optimizer]).")

    def stop(self) -> None:
        """Remove the hooks and free the teacher, for good."""
        self.close()
        if self.teacher is not None:
            self.teacher.cpu()  # the caller may still hold it
        self.teacher = self._recording = None

    def close(self) -> None:
        """Remove the hooks. The next `watch` puts them back."""
        hooks, self._hooks = self._hooks, None
        if hooks is not None:
            hooks.close()

    def __enter__(self) -> "Distiller":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _move_to_student(self) -> None:
        self._device, dtype = device_and_dtype(self.student)
        for module in (self.modules, self.teacher):
            if module is not None:
                module.to(self._device, dtype)

    def _attach(self, recording: StepRecording) -> None:
        self._move_to_student()
        self.modules.train()
        with ExitStack() as hooks:
            if is_compiled(self.student) or is_compiled(recording.teacher.network):
                # Compiled code notices neither the coming of hooks nor their going.
                torch.compiler.reset()
                hooks.callback(torch.compiler.reset)
                if any(term.skip_padding for term in self.terms):
                    hooks.enter_context(repeatable_backward())
            recording.attach(hooks)
            self._hooks = hooks.pop_all()

    def state_dict(self) -> dict[str, Any]:
        """Plain data and tensors. It holds the teacher only if that is a copy of the student, which no file has."""
        state: dict[str, Any] = {
            "version": VERSION,
            "stopped": self.teacher is None,
            "teacher": self.teacher.state_dict() if self.teacher is not None and self.saves_teacher else None,
            **self._losses.state_dict(),
        }
        if self.teacher is not None and self.saves_teacher and (plan := Plan.of(self.teacher)).attributes:
            state["teacher_plan"] = plan.to_dict()  # a pruned attention's number of heads is in no tensor
        if self._is_automatic:
            state["choice"] = self._choice and self._choice.to_state()
        if isinstance(self._recording, TermSearch):
            state["search"] = self._recording.state_dict()
        return state

    def _check(self, state: Mapping[str, Any], names: list[str]) -> None:
        check_version(state.get("version"), VERSION, "The distillation state")
        saved = "automatic terms" if "choice" in state else f"the terms {state['terms']}"
        given = "automatic terms" if self._is_automatic else f"the terms {names}"
        if saved != given:
            raise CheckpointError(f"The checkpoint has {saved}, not {given}. Use the same.")
        if not state["stopped"] and self.saves_teacher != (state["teacher"] is not None):
            had = "another network" if self.saves_teacher else "a copy of the student"
            raise CheckpointError(f"The checkpoint's teacher was {had}. Resume with the same teacher options.")
