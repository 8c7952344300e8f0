"""Telling a pruner that scores by gradients about each backward of a Trainer."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from prunekit.errors import UnsupportedError
from prunekit.pruning.pruner import Pruner
from prunekit.trainer.run import LOSS_ORDER, grad_scaler
from prunekit.utils.forwards import autograd_nodes
from prunekit.utils.hooks import wrap_method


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


class TaskLoss:
    """Tells the user's own loss from what distillation has added, by looking on both sides of that wrapper."""

    def __init__(self, module: pl.LightningModule, undo: ExitStack) -> None:
        self._losses: dict[str, Any] = {}
        inside, outside = LOSS_ORDER - 1, LOSS_ORDER + 1
        if module.automatic_optimization:  # the loss travels outwards
            method, look, orders = "training_step", self._at_result, {"task": inside, "total": outside}
        else:
            method, look, orders = "manual_backward", self._at_argument, {"task": outside, "total": inside}
        for side, order in orders.items():
            undo.callback(wrap_method(module, method, functools.partial(look, side), order=order))

    def _at_result(self, side: str, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = step(*args, **kwargs)
        self._losses[side] = result.get("loss") if isinstance(result, Mapping) else result
        return result

    def _at_argument(self, side: str, backward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._losses[side] = args[0] if args else kwargs["loss"]
        return backward(*args, **kwargs)

    def take(self) -> Tensor | None:
        """This step's task loss, if it is not the whole loss and can be differentiated on its own."""
        task, total = self._losses.pop("task", None), self._losses.pop("total", None)
        if task is total or not isinstance(task, Tensor) or task.grad_fn is None:
            return None
        # `autograd.grad` cannot enter a reentrant checkpoint.
        return None if any(node.name() == "CheckpointFunctionBackward" for node in autograd_nodes(task)) else task
