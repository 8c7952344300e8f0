"""After `ddp_spawn`, making the parent process's module the pruned one.

Lightning loads rank 0's weights into the parent's dense module, and runs no hook there beforehand. What it does do
first is unpickle rank 0's extra results, so the resizing travels as one of those.
"""

import os
import tempfile
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch

from prunekit.checkpoint.plan import Plan
from prunekit.trainer.compat import is_spawning, trainer_on_the_stack
from prunekit.utils.hooks import wrap_method


def return_pruned_model_to_parent(trainer: pl.Trainer, callback: Any) -> None:
    launcher = trainer.strategy.launcher
    if not (is_spawning(launcher) and trainer.is_global_zero):
        return

    def with_plan(get_extra_results: Callable[..., dict[str, Any]], trainer: pl.Trainer) -> dict[str, Any]:
        plan = Plan.of(trainer.lightning_module, callback.plan.input_shapes)
        # Through a file: the parent reads the queue only after this process has ended, and a full pipe would block.
        handle, path = tempfile.mkstemp(prefix="prunekit-")
        with os.fdopen(handle, "wb") as file:
            torch.save({"plan": plan.to_dict(), "state": callback.state_dict()}, file)
        return {**get_extra_results(trainer), f"prunekit.{callback.state_key}": _Delivery(callback.state_key, path)}

    wrap_method(launcher, "get_extra_results", with_plan)  # it runs after teardown, and then the process ends


class _Delivery:
    def __init__(self, state_key: str, path: str) -> None:
        self.arguments = state_key, path

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, self.arguments


def _receive(state_key: str, path: str) -> None:
    try:
        delivered = torch.load(path, "cpu", weights_only=True)
    finally:
        os.remove(path)
    trainer = trainer_on_the_stack()
    plan = Plan.from_dict(delivered["plan"])
    plan.apply(trainer.lightning_module, prefix="")
    for callback in trainer.callbacks:
        if callback.state_key == state_key:
            callback.plan = plan
            if delivered["state"]:
                callback.load_state_dict(delivered["state"])
