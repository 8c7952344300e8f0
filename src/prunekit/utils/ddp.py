"""Replacing parameters under `DistributedDataParallel`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from prunekit.errors import UnsupportedError
from prunekit.utils.devices import synchronize
from prunekit.utils.torch_compat import rebuild_reducer, remove_reducer_hooks


@contextmanager
def rebuilding_ddp(ddp: DistributedDataParallel, rebuild: Callable[[], None] | None = None) -> Iterator[None]:
    """DDP averages only the parameters that it was built with, and would let new ones diverge in silence.

    Args:
        rebuild: Wraps the module anew. By default `ddp` is rebuilt in place.
    """
    if rebuild is None and ddp.process_group is not dist.group.WORLD:
        raise UnsupportedError(
            "The model's DistributedDataParallel has a process group of its own, and pruners work over the default "
            "group. Leave out process_group while you prune. Nothing was cut."
        )
    device = next(ddp.parameters()).device
    remove_reducer_hooks(ddp)
    try:
        yield
    finally:
        # Lightning builds DDP on a side stream, which must not race with the writes before it or the step after it.
        synchronize(device)
        rebuild() if rebuild else rebuild_reducer(ddp)
        synchronize(device)
