"""Adding up statistics, and agreeing on results, across the processes of a distributed run."""

from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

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
        for tensor in tensors if self.size > 1 else ():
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

    def agree_on_tensor(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            tensor = tensor.contiguous()
            dist.broadcast(tensor, src=0)
        return tensor
