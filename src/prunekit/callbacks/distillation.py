"""The callback that adds distillation to an unmodified LightningModule."""

import copy
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from prunekit.callbacks.base import PrunekitCallback
from prunekit.callbacks.pruning import PruningCallback
from prunekit.checkpoint import load_state
from prunekit.checkpoint.plan import Plan
from prunekit.checkpoint.versions import VERSION, check_version
from prunekit.distill import Delivery, Distiller, Term
from prunekit.distill.alignment import term_modules
from prunekit.distill.terms import as_tap, check_terms
from prunekit.errors import CheckpointError, ConfigError
from prunekit.surgery.cut import Cut
from prunekit.trainer.distillation import DistillationRun
from prunekit.trainer.distributed import ranks_of
from prunekit.trainer.dry_run import TeacherStep
from prunekit.trainer.other_callbacks import callbacks_of
from prunekit.utils.hooks import wrap_method
from prunekit.utils.model_copies import scratch_copy
from prunekit.utils.options import check_whole

_BEFORE_ANY_RESIZE = 100  # among the wrappers of `on_load_checkpoint`


class DistillationCallback(PrunekitCallback):
    """Adds distillation terms to the loss of every training step, alone or beside a pruner.

    Example:
        >>> callback = DistillationCallback()
        >>> from prunekit.losses import KLDivergence
        >>> callback = DistillationCallback(terms=[Term("net.fc", "net.fc", KLDivergence(tau=4))], stop_epoch=8)

    Args:
        terms: What is compared. By default they are chosen in the first step; `print(callback.terms)` shows them.
        teacher: By default a frozen copy of the LightningModule, taken when the pruner starts, or at the first batch.
        teacher_checkpoint: Weights for the teacher, dense or pruned.
        teacher_forward: `teacher_forward(teacher, batch)` runs the teacher. By default it is called as the student is.
        deliveries: Values that one network hands to the other.
        stop_epoch: The first epoch, from 0, without distillation. The teacher is freed.
        stop_step: The same in optimizer steps. The earlier of the two counts.
        detach_epoch: The first epoch in which the terms are logged and give no gradient.
        detach_step: The same in optimizer steps.
    """

    def __init__(
        self,
        terms: list[Term] | None = None,
        *,
        teacher: nn.Module | None = None,
        teacher_checkpoint: str | Path | None = None,
        teacher_forward: Callable[[Any, Any], Any] | None = None,
        deliveries: Sequence[Delivery] = (),
        stop_epoch: int | None = None,
        stop_step: int | None = None,
        detach_epoch: int | None = None,
        detach_step: int | None = None,
    ) -> None:
        self.names = check_terms(terms, deliveries)
        moments = {
            "stop_epoch": stop_epoch,
            "stop_step": stop_step,
            "detach_epoch": detach_epoch,
            "detach_step": detach_step,
        }
        for option, value in moments.items():
            check_whole(option, value, least=0, optional=True)
        if teacher is not None and not isinstance(teacher, nn.Module):
            raise ConfigError(f"teacher must be an nn.Module, not {teacher!r}. A file goes in teacher_checkpoint.")
        if teacher_forward is not None and not callable(teacher_forward):
            raise ConfigError("teacher_forward must be a function of the teacher and the batch.")
        self.terms, self.deliveries = list(terms or ()), list(deliveries)  # automatic ones, once they are chosen
        self._is_automatic = terms is None
        self.teacher_checkpoint, self.teacher_forward = teacher_checkpoint, teacher_forward
        self.stop_epoch, self.stop_step = stop_epoch, stop_step
        self.detach_epoch, self.detach_step = detach_epoch, detach_step
        self._has_own_teacher = teacher is not None
        self._teacher: nn.Module | weakref.ref[nn.Module] | None = teacher  # only a weak reference after the stop
        self._run: DistillationRun | None = None
        self._unpruned: nn.Module | None = None  # the module as it was built, while a checkpoint resizes it
        self._state: dict[str, Any] = {}  # from a checkpoint, or from the last fit
        self._state_is_left_over = False
        self._last_module: weakref.ref[pl.LightningModule] | None = None
        self._dense_modules: dict[str, Any] = {}  # the connectors and losses, as they were given

    @property
    def teacher(self) -> nn.Module | None:
        """The teacher in use; None once it has been freed."""
        if self._run:
            return self._run.distiller.teacher
        return self._teacher if isinstance(self._teacher, nn.Module) else None

    @property
    def state_key(self) -> str:
        return "DistillationCallback[automatic]" if self._is_automatic else f"DistillationCallback{self.names}"

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self._refuse_sharding(trainer)
        if not self._dense_modules:
            self._dense_modules = copy.deepcopy(term_modules(self.terms).state_dict())
        if self._state_is_left_over:
            # The same Trainer carries on with the same module from its last step, with new optimizers.
            goes_on = trainer.global_step and (self._last_module is None or self._last_module() is pl_module)
            self._state = {**self._state, "optimizer": None} if self._state and goes_on else {}
        self._last_module = weakref.ref(pl_module)

        def before_loading(load: Callable[..., Any], checkpoint: dict[str, Any]) -> Any:
            self._prepare_resume(trainer, pl_module, checkpoint.get("callbacks", {}))
            return load(checkpoint)

        self._cleanup.callback(wrap_method(pl_module, "on_load_checkpoint", before_loading, order=_BEFORE_ANY_RESIZE))
        self._cleanup.callback(self._end_run)

    def _prepare_resume(self, trainer: pl.Trainer, pl_module: pl.LightningModule, states: dict[str, Any]) -> None:
        self._end_run()
        self._state = {}
        if self.state_key in states:
            check_version(states[self.state_key].get("version"), VERSION, "The checkpoint's distillation state")
            if not self._has_own_teacher:
                self._unpruned = scratch_copy(pl_module)
            return
        present = {callback.state_key for callback in trainer.callbacks}  # type: ignore[attr-defined]
        for key in states.keys() - present:
            if str(key).startswith("DistillationCallback["):
                raise CheckpointError(
                    f"The checkpoint was saved with {key}, and this run has {self.state_key}. Resume with the "
                    "same terms, or start a new run from its weights with load_pruned."
                )

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # A copy of the module is taken at the first batch, as the start hooks have left it.
        if self._has_own_teacher:
            self._current_run(trainer, pl_module)

    def _waits_for_pruner(self, trainer: pl.Trainer) -> bool:
        """The default teacher is the model as the pruner finds it. Until then it may be learning the task."""
        is_default = not self._has_own_teacher and self.teacher_checkpoint is None
        pruners = callbacks_of(trainer, PruningCallback)
        return is_default and not self._run and not all(pruning.has_started(trainer) for pruning in pruners)

    def tapped_modules(self) -> list[str]:
        taps = [term.student for term in self.terms] + [delivery.student for delivery in self.deliveries]
        return [] if self._is_automatic else [as_tap(tap).path for tap in taps]

    def before_cut(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._current_run(trainer, pl_module)

    def _current_run(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> DistillationRun:
        if self._run is None:
            self._run = DistillationRun(trainer, pl_module, self._make_distiller(trainer, pl_module), self._state)
            self._show_terms(self._run.distiller)
            self._state, self._unpruned = {}, None
            if self._run.distiller.teacher is None:
                self._free_teacher()
        return self._run

    def _show_terms(self, distiller: Distiller) -> None:
        self.terms, self.names, self.deliveries = distiller.terms, distiller.names, distiller.deliveries

    def _make_distiller(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> Distiller:
        teacher = self._teacher() if isinstance(self._teacher, weakref.ref) else self._teacher
        if self._has_own_teacher and teacher is None and not self._state.get("stopped"):
            raise ConfigError("This callback freed its teacher when distillation stopped. Make a new one for this fit.")
        self._teacher = teacher
        if self._dense_modules and not self._state and Plan.of(pl_module).is_empty:
            self._undo_cuts_of_connectors()
        return Distiller(
            pl_module,
            None if self._is_automatic else self.terms,
            teacher=teacher,
            teacher_checkpoint=self.teacher_checkpoint,
            teacher_forward=self.teacher_forward,
            deliveries=() if self._is_automatic else self.deliveries,
            state=self._state,
            unpruned=self._unpruned,
            ranks=ranks_of(trainer),
            teacher_step=None if self._has_own_teacher else TeacherStep(trainer),
        )

    def _undo_cuts_of_connectors(self) -> None:
        """Give connectors that shrank in an earlier fit their first weights back, for a dense model."""
        modules = term_modules(self.terms)
        today, dense = modules.state_dict(), self._dense_modules
        if any(
            isinstance(value, Tensor) and not is_lazy(value) and today[key].shape != value.shape
            for key, value in dense.items()
        ):
            load_state(modules, dense, source="The first set of connectors")

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._waits_for_pruner(trainer):
            self._state, self._unpruned = {}, None
            return
        run = self._current_run(trainer, pl_module)
        is_over = _has_come(trainer, self.stop_epoch, self.stop_step)
        if run.distiller.teacher is None:
            if not is_over:
                raise CheckpointError(
                    "Distillation had stopped when this run was saved, and its teacher is gone. Resume with the same "
                    "stop_epoch or stop_step, or from an earlier checkpoint."
                )
        elif is_over:
            run.distiller.warn_of_idle_terms()
            run.stop()
            self._free_teacher()
        else:
            run.start_batch(trainer, detached=_has_come(trainer, self.detach_epoch, self.detach_step))

    def _free_teacher(self) -> None:
        if isinstance(self._teacher, nn.Module):
            self._teacher = weakref.ref(self._teacher)

    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._run and trainer.world_size > 1:
            self._run.synchronise()

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._run:
            self._run.end_batch()
            self._show_terms(self._run.distiller)

    def on_cut(self, trainer: pl.Trainer, pl_module: pl.LightningModule, cut: Cut) -> None:
        self._current_run(trainer, pl_module).follow(trainer, cut)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._run:
            self._run.distiller.warn_of_idle_terms()

    def _end_run(self) -> None:
        """Keep plain state only, which `trainer.save_checkpoint` may still ask for."""
        run, self._run, self._unpruned = self._run, None, None
        if run:
            run.close()
            self._state = run.state_dict()

    def _release(self) -> None:
        super()._release()
        self._state_is_left_over = True

    def state_dict(self) -> dict[str, Any]:
        return self._run.state_dict() if self._run else dict(self._state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict.get("version"), VERSION, "The checkpoint's distillation state")
        self._state, self._state_is_left_over = dict(state_dict), False

    def __getstate__(self) -> dict[str, Any]:
        teacher = None if isinstance(self._teacher, weakref.ref) else self._teacher
        return {
            **super().__getstate__(),
            "_teacher": teacher,
            "_run": None,
            "_last_module": None,
            "_state": self.state_dict(),
        }


def _has_come(trainer: pl.Trainer, epoch: int | None, step: int | None) -> bool:
    return (epoch is not None and trainer.current_epoch >= epoch) or (step is not None and trainer.global_step >= step)
