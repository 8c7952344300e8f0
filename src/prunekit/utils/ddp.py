"""Replacing parameters under `DistributedDataParallel`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch.nn.parallel import DistributedDataParallel

from prunekit.utils.torch_compat import remove_reducer_hooks


@contextmanager
def rebuilding_ddp(ddp: DistributedDataParallel, rebuild: Callable[[], None] | None = None) -> Iterator[None]:
    """DDP averages only the parameters that it was built with, and would let new ones diverge in silence.

    Args:
        rebuild: Wraps the module anew. By default `ddp` is rebuilt in place, as unpickling does it.
    """
    device = next(ddp.parameters()).device
    remove_reducer_hooks(ddp)
    try:
        yield
    finally:
        # Lightning builds DDP on a side stream, which must not race with the writes before it or the step after it.
        synchronize(device)
        rebuild() if rebuild else ddp.__setstate__(ddp.__getstate__())
        synchronize(device)


def synchronize(device: torch.device) -> None:
    """Wait for the work of all the device's streams."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
