"""Telling real positions from padding: a position is real where the task's loss has a gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from prunekit.utils.failures import raise_machine_failure
from prunekit.utils.forwards import side_pass

_SCALE = 1024  # keeps the gradients of float16 tensors from underflowing


def task_gradients(task_loss: Tensor, sources: Sequence[Any]) -> list[Tensor | RuntimeError | None]:
    """The gradient at each tensor or edge, from one backward pass that ends at the earliest of them.

    None where the loss does not read one, and the error where autograd cannot reach it.
    """
    if not sources or not task_loss.requires_grad:
        return [None] * len(sources)
    try:
        with side_pass(), torch.autocast(task_loss.device.type, enabled=False):
            scale = torch.full_like(task_loss, _SCALE)
            return list(torch.autograd.grad(task_loss, sources, scale, retain_graph=True, allow_unused=True))
    except RuntimeError as error:  # such as reentrant checkpointing's
        raise_machine_failure(error)
        return [error] if len(sources) == 1 else [task_gradients(task_loss, [each])[0] for each in sources]


def real_positions(gradient: Tensor, channel_axis: int) -> Tensor | None:
    """A mask of the gradient's shape without its channels. None if every position is real."""
    is_real = gradient.any(channel_axis)
    return None if is_real.all() else is_real


def without_padding(tensor: Tensor, is_real: Tensor | None, channel_axis: int) -> Tensor:
    """Each real position as a sample of its own. The channels stay on their axis."""
    if is_real is None:
        return tensor
    rows = tensor.movedim(channel_axis, -1)[is_real]
    return rows.view(len(rows), *[1] * (tensor.ndim - 2), rows.shape[-1]).movedim(-1, channel_axis)
