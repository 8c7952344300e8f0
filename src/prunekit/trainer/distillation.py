"""Distillation during a fit: its terms in the step's loss, and its connectors in the optimizer and across ranks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from prunekit.distill import Distiller
from prunekit.errors import UnsupportedError
from prunekit.surgery.cut import Cut
from prunekit.trainer.run import LOSS_ORDER
from prunekit.utils.hooks import wrap_method

_FIXED_PARAMETERS = ("LBFGS", "ZeroRedundancyOptimizer")


class DistillationRun:
    """A distiller, attached to a LightningModule's step and optimizer."""

    def __init__(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, distiller: Distiller, state: dict[str, Any]
    ) -> None:
        self.distiller = distiller
        self._extra_parameters: ExtraParameters | None = None
        self._trains_modules = False
        self._saved_optimizer = state.get("optimizer")
        self._loss = AddedLoss(pl_module, distiller)
        self._undo = ExitStack()
        if distiller.teacher is not None:
            if trainer.world_size > 1:
                tensors = [*distiller.modules.parameters(), *distiller.modules.buffers()]
                _unshare(tensors)
                _broadcast(tensors)
            self._undo.callback(distiller.close)
            self._loss.attach(self._undo)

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

    def start_batch(self, trainer: pl.Trainer, *, detached: bool) -> None:
        self._join_optimizer(trainer)
        self._loss.is_detached, self._trains_modules = detached, not detached
        if self._extra_parameters and not detached:
            self._extra_parameters.join()

    def synchronise(self) -> None:
        """Average the connectors' gradients and share their buffers across ranks, as DDP does for the module."""
        if self._trains_modules:
            if parameters := self.distiller.parameters():
                _average_gradients(parameters)
            _broadcast(list(self.distiller.modules.buffers()))

    def end_batch(self) -> None:
        if self._extra_parameters:
            self._extra_parameters.leave()

    def follow(self, trainer: pl.Trainer, cut: Cut) -> None:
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


class AddedLoss:
    """Wraps the step, so that accumulation, loss scaling and DDP treat the terms as part of the user's loss."""

    def __init__(self, pl_module: pl.LightningModule, distiller: Distiller) -> None:
        self.module, self.distiller = pl_module, distiller
        self.is_detached = False
        self._backward_calls: int | None = None  # in this step; None between steps
        self._has_used_manual_backward = False

    def attach(self, undo: ExitStack) -> None:
        undo.callback(wrap_method(self.module, "training_step", self._step, order=LOSS_ORDER))
        if not self.module.automatic_optimization:
            undo.callback(wrap_method(self.module, "manual_backward", self._manual_backward, order=LOSS_ORDER))

    def _step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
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


def _unshare(tensors: Sequence[Tensor]) -> None:
    """`ddp_spawn` gives every rank the same CPU memory, which each would then step."""
    for tensor in tensors:
        if not nn.parameter.is_lazy(tensor) and tensor.is_cpu and tensor.is_shared():
            tensor.data = tensor.data.clone()


@torch.no_grad()
def _broadcast(tensors: Sequence[Tensor]) -> None:
    """Give every rank the values of rank 0."""
    for tensor in tensors:
        if nn.parameter.is_lazy(tensor):
            raise UnsupportedError("A lazy connector would start differently on each rank. Give it its sizes.")
        dist.broadcast(tensor, 0)


@torch.no_grad()
def _average_gradients(parameters: Sequence[Tensor]) -> None:
    """Average across ranks, in one message. A parameter that no rank used keeps no gradient."""
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    used = [parameters[0].new_full((1,), p.grad is not None) for p in parameters]
    flat = torch.cat([*(gradient.flatten() for gradient in gradients), *used]) / dist.get_world_size()
    dist.all_reduce(flat)
    *means, shares = flat.split([*(p.numel() for p in parameters), len(parameters)])
    for parameter, gradient, mean, share in zip(parameters, gradients, means, shares, strict=True):
        if parameter.grad is not None or share > 0:
            parameter.grad = gradient.copy_(mean.view(gradient.shape))


class ExtraParameters:
    """Puts the parameters of `modules` into one of the optimizer's groups, for the length of a batch.

    A new group would break schedulers. Between batches the optimizer is the user's own, so its checkpoints resume
    without these parameters, and callbacks that look parameters up by name (fine-tuning) find them all.
    """

    def __init__(self, modules: nn.Module, optimizers: Sequence[Optimizer], saved: Mapping[str, Any] | None) -> None:
        if len(optimizers) != 1:
            raise UnsupportedError(
                f"Connectors and trainable losses need exactly one optimizer, and the module has {len(optimizers)}. "
                "Use one optimizer with several parameter groups, or terms without parameters."
            )
        self.modules, self.optimizer = modules, optimizers[0]
        if any(base.__name__ in _FIXED_PARAMETERS for base in type(self.optimizer).__mro__):
            raise UnsupportedError(
                f"{type(self.optimizer).__name__} cannot take on the parameters of connectors and trainable losses. "
                "Use SGD or AdamW, or terms without parameters."
            )
        # The fastest group, since another may hold a backbone that hardly moves.
        rates = [float(group.get("initial_lr", group.get("lr")) or 0) for group in self.optimizer.param_groups]
        self._group = saved["group"] if saved and saved["group"] < len(rates) else rates.index(max(rates))
        self._state: dict[str, dict[str, Any]] = dict(saved["state"]) if saved else {}
        self._needs_placing = bool(saved)
        self._joined: list[str] = []

    def join(self) -> None:
        if self._joined:
            return
        group = self.optimizer.param_groups[self._group]
        for name, parameter in self.modules.named_parameters():
            if parameter.requires_grad:
                self._joined.append(name)
                group["params"].append(parameter)
                group.get("param_names", []).append(f"distillation.{name}")
                if name in self._state:
                    state = self._state.pop(name)
                    self.optimizer.state[parameter] = _placed(state, parameter, group) if self._needs_placing else state
        self._needs_placing = False

    def leave(self) -> None:
        if not self._joined:
            return
        group = self.optimizer.param_groups[self._group]
        names = {parameter: name for name, parameter in self.modules.named_parameters() if name in self._joined}
        staying = [index for index, parameter in enumerate(group["params"]) if parameter not in names]
        for key in group.keys() & {"params", "param_names"}:
            group[key][:] = [group[key][index] for index in staying]
        for parameter, name in names.items():
            if parameter in self.optimizer.state:
                self._state[name] = self.optimizer.state.pop(parameter)
        self._joined = []

    def while_joined(self, joined: bool, function: Callable[[], Any]) -> Any:
        """Call `function` with the parameters in, or out of, the optimizer."""
        before = bool(self._joined)
        (self.join if joined else self.leave)()
        try:
            return function()
        finally:
            (self.join if before else self.leave)()

    def state_dict(self) -> dict[str, Any]:
        return {"group": self._group, "state": self.while_joined(False, lambda: dict(self._state))}


def _placed(state: Mapping[str, Any], parameter: Tensor, group: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of loaded state, on the devices and in the precision that `Optimizer.load_state_dict` would give it."""
    step_device = parameter.device if group.get("fused") or group.get("capturable") else "cpu"

    def placed(key: str, value: Tensor) -> Tensor:
        if key == "step":
            return value.to(step_device, copy=True)
        return value.to(parameter.device, parameter.dtype if value.is_floating_point() else value.dtype, copy=True)

    return {key: placed(key, value) if isinstance(value, Tensor) else value for key, value in state.items()}
