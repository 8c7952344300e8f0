"""Replacing a model's tensors with smaller ones, all or nothing."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from prunekit.surgery.attributes import resized_attributes
from prunekit.surgery.optimizers import replace_parameters, sliced_state
from prunekit.surgery.origins import ORIGINS, next_origin, origin_of
from prunekit.surgery.tensors import AxisIndices, Slot, in_layout_of, select, slots

Kept = Mapping[str, AxisIndices]


def shrink(model: nn.Module, kept: Kept, optimizers: Iterable[Optimizer] = ()) -> None:
    """Keep the given indices of today's tensors, `{state_dict key: {axis: indices}}`, and of their optimizer state.

    Everything new is built before anything is replaced, so a failure leaves the model and the optimizers as they were.
    """
    places = slots(model)
    optimizers = list(optimizers)
    with torch.inference_mode(False), torch.no_grad():
        cuts = {places[key].tensor: axes for key, axes in kept.items()}
        new = {old: _like(old, select(old, axes)) for old, axes in cuts.items()}
        for old, axes in cuts.items():
            if old.is_leaf and old.grad is not None:
                new[old].grad = select(old.grad, axes)
        states = [sliced_state(optimizer, cuts) for optimizer in optimizers]
        _install(places.values(), new, cuts)
    for optimizer, state in zip(optimizers, states, strict=True):
        replace_parameters(optimizer, new, state)


def resize(model: nn.Module, shapes: Mapping[str, Sequence[int]]) -> None:
    """Give tensors new shapes and no meaningful values, ahead of loading weights whose plan is not known."""
    places = slots(model)
    with torch.inference_mode(False), torch.no_grad():
        new = {}
        for key, shape in shapes.items():
            old = places[key].tensor
            new[old] = _like(old, in_layout_of(old, old.new_zeros(tuple(shape))))
        _install(places.values(), new, {})


def _like(old: Tensor, values: Tensor) -> Tensor:
    if not isinstance(old, nn.Parameter):
        return values
    # A new Parameter, since assigning `.data` fails while anything holds the last autograd graph.
    parameter = nn.Parameter(values, requires_grad=old.requires_grad)
    vars(parameter).update(vars(old))
    for hook in (old._backward_hooks or {}).values():
        parameter.register_hook(hook)
    for hook in (old._post_accumulate_grad_hooks or {}).values():
        parameter.register_post_accumulate_grad_hook(hook)
    return parameter


def _install(places: Iterable[Slot], new: Mapping[Tensor, Tensor], cuts: Mapping[Tensor, AxisIndices]) -> None:
    changed: dict[nn.Module, dict[str, Tensor]] = defaultdict(dict)
    for module, name, tensor in places:
        if tensor in new:
            changed[module][name] = tensor
    attributes = {}
    for module, tensors in changed.items():
        origins = dict(vars(module).get(ORIGINS, {}))
        for name, old in tensors.items():
            origins[name] = next_origin(origin_of(module, name), new[old].shape, cuts.get(old))
        shapes = {name: new[old].shape for name, old in tensors.items()}
        attributes[module] = {**resized_attributes(module, shapes), ORIGINS: origins}
    for module, tensors in changed.items():
        vars(module).update(attributes[module])
        for name, old in tensors.items():
            store: dict[str, Any] = module._parameters if name in module._parameters else module._buffers
            store[name] = new[old]


def regrow(model: nn.Module) -> list[str]:
    """`resize` a pruned model to its dense shapes. Returns the keys of the tensors that grew."""
    dense = {key: (origin_of(module, name)["dense"], tensor) for key, (module, name, tensor) in slots(model).items()}
    grown = {key: shape for key, (shape, tensor) in dense.items() if shape != list(tensor.shape)}
    resize(model, grown)
    return list(grown)
