"""Distillation for any training loop."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from prunekit.checkpoint.plan import Plan
from prunekit.checkpoint.versions import VERSION, check_version
from prunekit.distill.alignment.connector_axes import modules_of
from prunekit.distill.alignment.kept_channels import ChannelAlignment, kept_by_place
from prunekit.distill.comparison import compare, paired
from prunekit.distill.intercept import is_compiled
from prunekit.distill.step_recording import StepRecording
from prunekit.distill.taps import Taps
from prunekit.distill.targets import loss_arguments, needed_targets
from prunekit.distill.teacher import load_resized, make_teacher, placement
from prunekit.distill.terms import Delivery, Term, as_tap, term_names
from prunekit.errors import CheckpointError, ConfigError, TrainingError, UnsupportedError, warn
from prunekit.surgery.cut import Cut
from prunekit.utils.files import PathLike
from prunekit.utils.isolation import eager


class Distiller:
    """Computes distillation terms for the steps that it watches.

    It takes the terms, teacher options and deliveries of `DistillationCallback`. To resume, pass an earlier
    `state_dict()` as `state`; if the student has been pruned since it was built, `unpruned` is the model as built,
    from which the default teacher takes its architecture.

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
        terms: Sequence[Term],
        *,
        teacher: nn.Module | None = None,
        teacher_checkpoint: PathLike | None = None,
        teacher_forward: Callable[[Any, Any], Any] | None = None,
        deliveries: Sequence[Delivery] = (),
        state: Mapping[str, Any] | None = None,
        unpruned: nn.Module | None = None,
    ) -> None:
        self.names = term_names(terms)
        self.student, self.terms, self.deliveries = student, list(terms), list(deliveries)
        self.saves_teacher = teacher is None and teacher_checkpoint is None
        if state:
            self._check(state)
        self.modules = nn.ModuleList(nn.ModuleList(modules_of(term)) for term in terms)
        """The connectors and the losses."""
        self.teacher: nn.Module | None = None
        self._recording: StepRecording | None = None
        if not (state and state["stopped"]):
            self.teacher = make_teacher(student if unpruned is None else unpruned, teacher, teacher_checkpoint)
            if self.saves_teacher and not state and Plan.of(self.teacher).kept:
                warn(
                    "The student is already pruned, and so is its copy, the default teacher. "
                    "To distil from the dense model, give its file as teacher_checkpoint."
                )
            if not set(self.modules.parameters()).isdisjoint([*student.parameters(), *self.teacher.parameters()]):
                raise ConfigError("A connector or a loss shares parameters with one of the networks. Pass a copy.")
            self._recording = StepRecording(student, self.teacher, self.terms, self.deliveries, teacher_forward)
        self._layout = Taps(student, "student")  # never attached: it outlives the recording, to read the pruner's cuts
        for place in [term.student for term in terms] + [delivery.student for delivery in deliveries]:
            self._layout.record(as_tap(place))
        self._alignment = ChannelAlignment(self.terms, self._layout)
        self._targets = [needed_targets(term) for term in terms]
        self._unused = set(self.names)
        self._hooks: ExitStack | None = None
        self._place()
        if state:
            self._restore(state)

    def parameters(self) -> list[nn.Parameter]:
        """What the optimizer must train besides the student."""
        return [parameter for parameter in self.modules.parameters() if parameter.requires_grad]

    @property
    def unused(self) -> list[str]:
        """The terms that no step has had anything to compare for."""
        return [name for name in self.names if name in self._unused]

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

    def losses(self) -> dict[str, Tensor]:
        """Run the teacher, and return each term of the watched step, weighted. Call it once a step, before backward."""
        recording = self._recording
        if recording is None or not recording.is_open:
            raise TrainingError("losses() needs a step of its own: run the student inside `with distiller.watch():`.")
        try:
            recording.finish()
            return {name: self._loss(index, recording) for index, name in enumerate(self.names)}
        finally:
            recording.clear()

    def discard(self) -> None:
        """Forget the watched step, in place of `losses()`."""
        if self._recording:
            self._recording.clear()

    def _loss(self, index: int, recording: StepRecording) -> Tensor:
        term, name = self.terms[index], self.names[index]
        ours, theirs = (
            recording.student.features(as_tap(term.student)),
            recording.teacher.features(as_tap(term.teacher)),
        )
        if not ours or not theirs:
            return torch.zeros((), device=self._device)
        self._unused.discard(name)
        try:
            pairs = paired(term, ours, theirs)
            arguments = loss_arguments(term, self._targets[index], recording.batch, recording.detector, len(pairs))
            first, *others = (
                compare(term, *self._alignment.align(index, student, teacher.tensor), keywords)
                for (student, teacher), keywords in zip(pairs, arguments, strict=True)
            )
        except ConfigError as error:
            raise ConfigError(f"Term {name!r}: {error}") from error.__cause__
        total = sum(others, first)
        return total if term.weight == 1 else term.weight * total

    def follow(self, cut: Cut, optimizers: Iterable[Optimizer] = ()) -> None:
        """Tell the distiller what a pruner has just removed. Connectors shrink, with their state in `optimizers`."""
        for delivery in self.deliveries if self._recording else ():
            tap = as_tap(delivery.student)
            if any(kept_by_place(cut, self._layout, tap).values()):
                raise UnsupportedError(
                    f"Pruning removed channels from {tap}, which a delivery needs at the teacher's width. "
                    f"Pass exclude=[{tap.path!r}] to the pruner."
                )
        optimizers, before = list(optimizers), set(self.parameters())
        self._alignment.follow(cut, optimizers)
        if self._recording and not optimizers and before != set(self.parameters()):
            warn("The cut replaced connectors' parameters, which no longer train. Call follow(cut, [optimizer]).")

    def stop(self) -> None:
        """Remove the hooks and let go of the teacher, for good."""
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

    def _place(self) -> None:
        self._device, dtype = placement(self.student)
        for module in (self.modules, self.teacher):
            if module is not None:
                module.to(self._device, dtype)

    def _attach(self, recording: StepRecording) -> None:
        self._place()
        self.modules.train()
        with ExitStack() as hooks:
            if is_compiled(self.student) or is_compiled(recording.teacher.network):
                # Compiled code notices neither the coming of hooks nor their going.
                torch.compiler.reset()
                hooks.callback(torch.compiler.reset)
            recording.attach(hooks)
            self._hooks = hooks.pop_all()

    def state_dict(self) -> dict[str, Any]:
        """Plain data and tensors. It holds the teacher only if that is a copy of the student, which no file has."""
        return {
            "version": VERSION,
            "terms": list(self.names),
            "stopped": self.teacher is None,
            "teacher": self.teacher.state_dict() if self.teacher is not None and self.saves_teacher else None,
            "modules": self.modules.state_dict(),
            "narrowing": self._alignment.state_dict(),
            "unused": self.unused,
        }

    def _check(self, state: Mapping[str, Any]) -> None:
        check_version(state.get("version"), VERSION, "The distillation state")
        if state["terms"] != self.names:
            raise CheckpointError(f"The checkpoint has the terms {state['terms']}, not {self.names}. Use the same.")
        if not state["stopped"] and self.saves_teacher != (state["teacher"] is not None):
            had = "another network" if self.saves_teacher else "a copy of the student"
            raise CheckpointError(f"The checkpoint's teacher was {had}. Resume with the same teacher options.")

    def _restore(self, state: Mapping[str, Any]) -> None:
        load_resized(self.modules, state["modules"], "connectors")
        if self.teacher is not None and self.saves_teacher:
            load_resized(self.teacher, state["teacher"], "layers in its teacher")
        self._alignment.load_state_dict(state["narrowing"])
        self._unused = set(state["unused"])
