"""The zeroed twin: the dense model, with zeros in place of the entries that a cut removes."""

import functools
from collections.abc import Callable, Container, Mapping

from torch import Tensor, nn

from prunekit.surgery.cut import KeptAxes
from prunekit.surgery.tensors import named_tensors
from prunekit.utils.torch_compat import put_tensor

Masks = Mapping[Tensor, Callable[[Tensor], Tensor]]

_LARGE = 2**14  # elements


def zero_removed(model: nn.Module, kept: Mapping[str, KeptAxes], layer_weights: Container[str]) -> Masks:
    """Replace the small tensors of a copy. Returns the masks of the large ones, for `computed_weights` to apply."""
    places = named_tensors(model)
    zeroed, masks = {}, {}
    for key, axes in kept.items():
        tensor = places[key].tensor
        if not isinstance(tensor, nn.Parameter) and key not in layer_weights:
            continue  # a norm divides by its running variance
        if tensor.numel() > _LARGE:
            masks[tensor] = functools.partial(_masked, axes=axes)
        else:
            values = _masked(tensor.detach(), axes)
            zeroed[tensor] = nn.Parameter(values, requires_grad=False) if isinstance(tensor, nn.Parameter) else values
    for module, name, tensor in places.values():
        if tensor in zeroed:
            put_tensor(module, name, zeroed[tensor])
    return masks


def _masked(tensor: Tensor, axes: KeptAxes) -> Tensor:
    values = tensor
    for axis, indices in axes.items():
        mask = tensor.new_zeros(tensor.shape[axis])
        mask[indices] = 1
        mask = mask.view(-1, *[1] * (tensor.ndim - axis - 1))
        values = values * mask if values is tensor else values.mul_(mask)
    return values
