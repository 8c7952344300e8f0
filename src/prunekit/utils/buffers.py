"""Undoing what a forward pass does to BatchNorm's statistics."""

from collections.abc import Callable

import torch
from torch import nn


def buffer_snapshot(model: nn.Module) -> Callable[[], None]:
    """Copy the model's buffers, and return the function that puts those values back."""
    saved = [(buffer, buffer.clone()) for buffer in model.buffers() if not nn.parameter.is_lazy(buffer)]

    def restore() -> None:
        with torch.inference_mode():  # which also allows for copies that were made during validation
            for buffer, before in saved:
                buffer.resize_as_(before).copy_(before)

    return restore
