"""Finding and slicing a model's tensors."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from prunekit.utils.torch_compat import own_buffers, own_parameters, unsaved_buffers

AxisIndices = Mapping[int, Sequence[int] | np.ndarray | Tensor]


class Slot(NamedTuple):
    module: nn.Module
    name: str
    tensor: Tensor

    def is_current(self) -> bool:
        """False once the module has been given another tensor in its place."""
        module, name, tensor = self
        return own_parameters(module).get(name) is tensor or own_buffers(module).get(name) is tensor


def named_tensors(model: nn.Module) -> dict[str, Slot]:
    """Every parameter and persistent buffer by `state_dict` key. A tied tensor appears under each of its keys."""
    found = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (*own_parameters(module).items(), *own_buffers(module).items()):
            if tensor is not None and name not in unsaved_buffers(module):
                found[f"{path}.{name}" if path else name] = Slot(module, name, tensor)
    return found


def select(tensor: Tensor, axes: AxisIndices) -> Tensor:
    """`tensor` with only the given indices on each axis, in the same memory format."""
    result = tensor.detach()
    for axis, indices in axes.items():
        result = result.index_select(axis, torch.as_tensor(indices, dtype=torch.long, device=tensor.device))
    return in_layout_of(tensor, result)


def in_layout_of(tensor: Tensor, values: Tensor) -> Tensor:
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.ndim)
    # By strides, since a 1x1 kernel counts as contiguous in both formats.
    if layout and tensor.stride(1) == 1 and tensor.stride(-1) > 1:
        return torch.empty_like(values, memory_format=layout).copy_(values)
    return values.contiguous()
