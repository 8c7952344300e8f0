"""The part of `DistillationCallback` that exists only during a fit."""

from contextlib import ExitStack
from typing import Any

import pytorch_lightning as pl
import torch

from prunekit.checkpoint import load_state
from prunekit.distill import Distiller
from prunekit.surgery.cut import Cut
from prunekit.trainer.added_loss import AddedLoss
from prunekit.trainer.distillation_ranks import average_gradients, broadcast, unshare
from prunekit.trainer.extra_parameters import ExtraParameters
from prunekit.utils.hooks import wrap_method


class DistillationRun:
    """A distiller, attached to a LightningModule's step and optimizer."""

    def __init__(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, distiller: Distiller, state: dict[str, Any]
    ) -> None:
        self.distiller = distiller
        self._extra_parameters: ExtraParameters | None = None
        self._teacher_is_provisional = distiller.saves_teacher and not state
        self._trains_modules = False
        self._saved_optimizer = state.get("optimizer")
        self._loss = AddedLoss(pl_module, distiller)
        self._undo = ExitStack()
        if distiller.teacher is not None:
            if trainer.world_size > 1:
                tensors = [*distiller.modules.parameters(), *distiller.modules.buffers()]
                unshare(tensors)
                broadcast(tensors)
            self._undo.callback(distiller.close)
            self._loss.attach(self._undo)

    def start_training(self, trainer: pl.Trainer) -> None:
        if self._teacher_is_provisional and self.distiller.teacher is not None:
            # The module's own `on_fit_start` comes after the callbacks', and may have loaded weights.
            load_state(self.distiller.teacher, self.distiller.student.state_dict(), source="The student")
        self._teacher_is_provisional = False
        self._join_optimizer(trainer)

    def _join_optimizer(self, trainer: pl.Trainer) -> None:
        """Hand the connectors' parameters to the optimizer, which by now has its state back from any checkpoint."""
        if self._extra_parameters or self.distiller.teacher is None or not self.distiller.parameters():
            return
        extra = self._extra_parameters = ExtraParameters(
            self.distiller.modules, trainer.optimizers, self._saved_optimizer
        )
        self.distiller.modules.zero_grad()
        self._undo.callback(extra.leave)
        # A checkpoint may be saved in the middle of a batch.
        self._undo.callback(wrap_method(extra.optimizer, "state_dict", lambda save: extra.while_joined(False, save)))

    def wait_for_pruner(self, step: int, start_step: int) -> None:
        """Call it before each batch until the first cut. The dense model may be learning the task until `start_step`.

        Automatic terms wait for that, and their default teacher is the model as it is by then.
        """
        distiller = self.distiller
        if start_step and distiller.saves_teacher and distiller.teacher is not None and not distiller.terms:
            self._loss.is_paused = step < start_step
            if not self._loss.is_paused:
                load_state(distiller.teacher, distiller.student.state_dict(), source="The student")

    def start_batch(self, *, detached: bool) -> None:
        self._loss.is_detached, self._trains_modules = detached, not detached
        if self._extra_parameters and not detached:
            self._extra_parameters.join()

    def synchronise(self) -> None:
        """Average the connectors' gradients and share their buffers across ranks, as DDP does for the module."""
        if self._trains_modules:
            if parameters := self.distiller.parameters():
                average_gradients(parameters)
            broadcast(list(self.distiller.modules.buffers()))

    def end_batch(self) -> None:
        if self._extra_parameters:
            self._extra_parameters.leave()

    def follow(self, trainer: pl.Trainer, cut: Cut) -> None:
        self._teacher_is_provisional = self._loss.is_paused = False
        self._join_optimizer(trainer)
        if self._extra_parameters:
            self._extra_parameters.while_joined(True, lambda: self.distiller.follow(cut, trainer.optimizers))
        else:
            self.distiller.follow(cut)

    def stop(self) -> None:
        self.close()
        self.distiller.stop()
        self.distiller.modules.zero_grad()
        self._extra_parameters, self._saved_optimizer, self._trains_modules = None, None, False
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def close(self) -> None:
        self._undo.close()
        if self.distiller.teacher is not None:
            self.distiller.teacher.cpu()

    def state_dict(self) -> dict[str, Any]:
        optimizer = self._extra_parameters.state_dict() if self._extra_parameters else self._saved_optimizer
        return {**self.distiller.state_dict(), "optimizer": optimizer}
