"""Working across the processes of a distributed run: sums, agreement, and replacing parameters under DDP."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from prunekit.errors import PrunekitError, TrainingError, UnsupportedError
from prunekit.utils.devices import synchronize
from prunekit.utils.torch_compat import rebuild_reducer, remove_reducer_hooks

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """The default is a process that works alone."""

    rank: int = 0
    size: int = 1

    @classmethod
    def everyone(cls) -> "Ranks":
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else cls()

    def add_up(self, *tensors: Tensor) -> None:
        """In place."""
        if self.size > 1:
            for tensor in tensors:
                dist.all_reduce(tensor)

    def summed(self, tensor: Tensor) -> Tensor:
        total = tensor.clone()
        self.add_up(total)
        return total

    def total(self, count: int, device: torch.device) -> int:
        return int(self.summed(torch.tensor(count, device=device)))

    def agree(self, value: T) -> T:
        """Rank 0's value. Unlike devices round differently, and the ranks must not drift apart."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]

    def gathered(self, value: T) -> list[T]:
        """Every rank's value."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def from_first(self, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Run `work` on rank 0 alone. Every rank gets its result or its error, so that none is left waiting."""
        if self.rank:
            result, error = self.agree((None, None))
            if error:
                raise error
            return cast(T, result)
        try:
            with alone():
                value = work(*args, **kwargs)
        except Exception as failure:
            # Another library's error may not survive pickling, and then the others would only see a closed connection.
            kind = type(failure) if isinstance(failure, PrunekitError) else TrainingError
            cause = "" if isinstance(failure, PrunekitError) else f"Rank 0 failed with {type(failure).__name__}: "
            self.agree((None, kind(f"{cause}{failure}")))
            raise
        self.agree((value, None))
        return value

    def agree_on_tensor(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            tensor = tensor.contiguous()
            dist.broadcast(tensor, src=0)
        return tensor


@contextmanager
def alone() -> Iterator[None]:
    """Hide the process group. The user's code then runs as in one process, or raises, and cannot wait for ever."""
    if Ranks.everyone().size == 1:
        yield
        return
    world, dist.group.WORLD = dist.group.WORLD, None
    try:
        yield
    finally:
        dist.group.WORLD = world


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
