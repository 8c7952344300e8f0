"""Keeping connectors and trainable losses equal on every rank, as DDP does for the LightningModule."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from prunekit.errors import UnsupportedError


def unshare(tensors: Sequence[Tensor]) -> None:
    """`ddp_spawn` gives every rank the same CPU memory, which each would then step."""
    for tensor in tensors:
        if not nn.parameter.is_lazy(tensor) and tensor.is_cpu and tensor.is_shared():
            tensor.data = tensor.data.clone()


@torch.no_grad()
def broadcast(tensors: Sequence[Tensor]) -> None:
    """Give every rank the values of rank 0."""
    for tensor in tensors:
        if nn.parameter.is_lazy(tensor):
            raise UnsupportedError("A lazy connector would start differently on each rank. Give it its sizes.")
        dist.broadcast(tensor, 0)


@torch.no_grad()
def average_gradients(parameters: Sequence[Tensor]) -> None:
    """Average across ranks, in one message. A parameter that no rank used keeps no gradient."""
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    used = [parameters[0].new_full((1,), p.grad is not None) for p in parameters]
    flat = torch.cat([*(gradient.flatten() for gradient in gradients), *used]) / dist.get_world_size()
    dist.all_reduce(flat)
    *means, shares = flat.split([*(p.numel() for p in parameters), len(parameters)])
    for parameter, gradient, mean, share in zip(parameters, gradients, means, shares, strict=True):
        if parameter.grad is not None or share > 0:
            parameter.grad = gradient.copy_(mean.view(gradient.shape))
