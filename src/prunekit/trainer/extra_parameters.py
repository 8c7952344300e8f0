"""Training modules that are not part of the LightningModule, with its optimizer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from prunekit.errors import UnsupportedError

_FIXED_PARAMETERS = ("LBFGS", "ZeroRedundancyOptimizer")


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
