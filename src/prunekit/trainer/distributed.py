"""Working with the Trainer's ranks, with DDP, and with the parent process of `ddp_spawn`."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pytorch_lightning as pl
import torch
from torch.nn.parallel import DistributedDataParallel

from prunekit.checkpoint.plan import Plan
from prunekit.trainer.compat import is_spawning, restart_static_graph, trainer_on_the_stack
from prunekit.utils.hooks import wrap_method
from prunekit.utils.ranks import Ranks, rebuilding_ddp


def ranks_of(trainer: pl.Trainer) -> Ranks:
    return Ranks.everyone() if trainer.world_size > 1 else Ranks()


def on_rank_zero(trainer: pl.Trainer, work: Callable[[], Any]) -> Any:
    """Every rank gets the result, or the error."""
    return ranks_of(trainer).from_first(work)


@contextmanager
def outside_ddp(trainer: pl.Trainer) -> Iterator[None]:
    """Inside the block, the module's parameters may be replaced."""
    strategy: Any = trainer.strategy
    if not isinstance(strategy.model, DistributedDataParallel):
        yield
        return
    with rebuilding_ddp(strategy.model, strategy.configure_ddp):
        strategy.model = trainer.lightning_module
        restart_static_graph(strategy)
        yield


def return_pruned_model_to_parent(trainer: pl.Trainer, callback: Any) -> None:
    """After `ddp_spawn`, make the parent process's module the pruned one.

    Lightning loads rank 0's weights into the parent's dense module, and runs no hook there beforehand. What it does do
    first is unpickle rank 0's extra results, so the resizing travels as one of those.
    """
    launcher = trainer.strategy.launcher
    if not (is_spawning(launcher) and trainer.is_global_zero):
        return

    def with_plan(get_extra_results: Callable[..., dict[str, Any]], trainer: pl.Trainer) -> dict[str, Any]:
        plan = Plan.of(trainer.lightning_module, callback.plan.input_shapes)
        # Through a file: the parent reads the queue only after this process has ended, and a full pipe would block.
        handle, path = tempfile.mkstemp(prefix="prunekit-")
        with os.fdopen(handle, "wb") as file:
            torch.save({"plan": plan.to_dict(), "state": callback.state_dict()}, file)
        return {**get_extra_results(trainer), f"prunekit.{callback.state_key}": _ForTheParent(callback.state_key, path)}

    wrap_method(launcher, "get_extra_results", with_plan)  # it runs after teardown, and then the process ends


class _ForTheParent:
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
