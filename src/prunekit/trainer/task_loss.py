"""Telling the user's own loss from what distillation has added to it."""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import pytorch_lightning as pl
from torch import Tensor

from prunekit.trainer.wrapper_order import LOSS_ORDER
from prunekit.utils.forwards import autograd_nodes
from prunekit.utils.hooks import wrap_method


class TaskLoss:
    """Looks at the loss on both sides of the wrappers that add to it, until `undo` is closed."""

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
