"""Working with the Trainer's ranks, and with DDP."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pytorch_lightning as pl
from torch.nn.parallel import DistributedDataParallel

from prunekit.trainer.compat import restart_static_graph
from prunekit.utils.ddp import rebuilding_ddp
from prunekit.utils.ranks import Ranks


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
