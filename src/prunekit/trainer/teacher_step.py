"""Running a LightningModule's `training_step` on its teacher, where the step has code between its module calls."""

import inspect
from typing import Any

import pytorch_lightning as pl
import torch

from prunekit.distill.values import detached_copy
from prunekit.errors import ConfigError
from prunekit.trainer.dry_step import make_inert
from prunekit.utils.isolation import forked_rng


class TeacherStep:
    """A `teacher_forward` for a copy of the module. The copy logs and steps to no effect, and moves no generator."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self._is_inert = False

    def __call__(self, teacher: pl.LightningModule, batch: Any) -> None:
        if not self._is_inert:
            make_inert(teacher, self._trainer)
            self._is_inert = True
        step = teacher.training_step
        arguments = (detached_copy(batch), self._trainer.fit_loop.epoch_loop.batch_idx)
        try:
            with forked_rng():
                step(*arguments[: max(1, len(inspect.signature(step).parameters))])
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise ConfigError(
                f"The teacher failed in training_step ({type(error).__name__}: {error}). "
                "Pass teacher_forward=lambda teacher, batch: ... to run the teacher yourself."
            ) from error
