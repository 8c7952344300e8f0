"""Working with the Trainer's ranks, and with DDP."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pytorch_lightning as pl
from torch.nn.parallel import DistributedDataParallel

from prunekit.errors import PrunekitError
from prunekit.utils.ranks import Ranks


def ranks_of(trainer: pl.Trainer) -> Ranks:
    return Ranks.everyone() if trainer.world_size > 1 else Ranks()


def on_rank_zero(trainer: pl.Trainer, work: Callable[[], Any]) -> Any:
    """Every rank gets the result, or the error, so that none is left waiting."""
    result = None
    if trainer.is_global_zero:
        try:
            result = work()
        except PrunekitError as error:
            result = error
    result = trainer.strategy.broadcast(result)
    if isinstance(result, PrunekitError):
        raise result
    return result


@contextmanager
def outside_ddp(trainer: pl.Trainer) -> Iterator[None]:
    """DDP averages only the parameters that it was built with, and would let new ones diverge in silence."""
    strategy: Any = trainer.strategy
    if not isinstance(strategy.model, DistributedDataParallel):
        yield
        return
    strategy.model._remove_autograd_hooks()
    strategy.model = trainer.lightning_module
    try:
        yield
    finally:
        strategy.configure_ddp()
