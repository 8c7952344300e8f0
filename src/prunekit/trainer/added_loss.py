"""Adding the distillation terms to what a LightningModule's training step backpropagates."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from prunekit.distill import Distiller
from prunekit.errors import UnsupportedError
from prunekit.trainer.wrapper_order import LOSS_ORDER
from prunekit.utils.hooks import wrap_method


class AddedLoss:
    """Wraps the step, so that accumulation, loss scaling and DDP treat the terms as part of the user's loss."""

    def __init__(self, pl_module: pl.LightningModule, distiller: Distiller) -> None:
        self.module, self.distiller = pl_module, distiller
        self.is_detached = self.is_paused = False
        self._backward_calls: int | None = None  # in this step; None between steps
        self._has_used_manual_backward = False

    def attach(self, undo: ExitStack) -> None:
        undo.callback(wrap_method(self.module, "training_step", self._step, order=LOSS_ORDER))
        if not self.module.automatic_optimization:
            undo.callback(wrap_method(self.module, "manual_backward", self._manual_backward, order=LOSS_ORDER))

    def _step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.is_paused:
            return step(*args, **kwargs)
        around = self._automatic_step if self.module.automatic_optimization else self._manual_step
        return around(step, *args, **kwargs)

    def _with_terms(self, loss: Tensor) -> Tensor:
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.is_detached):
            terms = self.distiller.losses(loss)
        for name, value in terms.items():
            self.module.log(name, value.detach())
        return loss if self.is_detached else sum(terms.values(), loss)

    def _automatic_step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.distiller.watch(args[0] if args else kwargs.get("batch")):
            result = step(*args, **kwargs)
        if isinstance(result, Tensor):
            return self._with_terms(result)
        if isinstance(result, Mapping) and isinstance(result.get("loss"), Tensor):
            return {**result, "loss": self._with_terms(result["loss"])}
        self.distiller.discard()  # the step skips this batch
        return result

    def _manual_step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._backward_calls = 0
        steps_before = self.module.global_step
        try:
            with self.distiller.watch(args[0] if args else kwargs.get("batch")):
                result = step(*args, **kwargs)
        finally:
            self._backward_calls = None
            self.distiller.discard()
        if not self._has_used_manual_backward and (
            self.module.global_step > steps_before or any(p.grad is not None for p in self.module.parameters())
        ):
            raise UnsupportedError(
                "training_step trains without self.manual_backward, so the distillation terms cannot be added. "
                "Call self.manual_backward(loss) in place of loss.backward()."
            )
        return result

    def _manual_backward(self, backward: Callable[..., Any], /, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._backward_calls is None:
            return backward(loss, *args, **kwargs)
        self._backward_calls += 1
        self._has_used_manual_backward = True
        if self._backward_calls > 1:
            raise UnsupportedError(
                "training_step calls manual_backward more than once, so it is not clear which loss the distillation "
                "terms belong to. Use one backward a step, or add them yourself with prunekit.Distiller."
            )
        return backward(self._with_terms(loss), *args, **kwargs)
