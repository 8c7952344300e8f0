"""Telling a pruner that scores by gradients about each backward of a Trainer."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import pytorch_lightning as pl
import torch
from torch import Tensor

from prunekit.errors import UnsupportedError
from prunekit.pruning.pruner import Pruner
from prunekit.trainer.run import grad_scaler
from prunekit.trainer.task_loss import TaskLoss


class GradientFeed:
    """Undoes what accumulation, DDP and loss scaling do to the gradients, and leaves distillation terms out."""

    def __init__(self, trainer: pl.Trainer, pruner: Pruner) -> None:
        self.trainer, self.pruner = trainer, pruner
        self._task_loss: TaskLoss | None = None
        self._backwards = 0

    @contextmanager
    def batch(self) -> Iterator[None]:
        self._backwards = 0
        with ExitStack() as undo:
            if self.pruner.is_scoring(self.trainer.global_step):
                self._task_loss = TaskLoss(self.trainer.lightning_module, undo)
                undo.callback(setattr, self, "_task_loss", None)
            yield

    def before_backward(self) -> None:
        self._backwards += 1
        if self._backwards > 1:
            raise UnsupportedError(
                "This step runs more than one backward, so there is no one loss by which to score channels. "
                "Add the losses up and run one backward, or use LassoPruningCallback, which needs no gradients."
            )
        loss = self._task_loss.take() if self._task_loss else None
        if loss is not None:
            loss, scaler = loss / self.trainer.accumulate_grad_batches, grad_scaler(self.trainer)
            loss = scaler.scale(loss) if scaler else loss
        self.pruner.before_backward(loss)

    def after_backward(self) -> None:
        factor: float | Tensor = self.trainer.accumulate_grad_batches / self.trainer.world_size
        if scaler := grad_scaler(self.trainer):
            one = torch.ones((), device=self.trainer.lightning_module.device)
            factor = factor / scaler.scale(one)  # `get_scale` would synchronise
        self.pruner.after_backward(factor)
