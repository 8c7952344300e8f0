"""Replacing a model's tensors with smaller ones, all or nothing."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from prunekit.surgery.attributes import resized_attributes, update_derived
from prunekit.surgery.cut import Cut
from prunekit.surgery.edits import edits_of, set_edits, tell_library
from prunekit.surgery.mirrored_widths import mirrored_names, update_mirrored_widths
from prunekit.surgery.multihead import fit_to_tensors
from prunekit.surgery.optimizers import replace_parameters, sliced_state
from prunekit.surgery.origins import (
    ORIGINS,
    back_up_origins,
    has_dense_shapes,
    next_origin,
    origin_of,
    origins,
    recover_origins,
    remember_rebuilt_layers,
)
from prunekit.surgery.parent_attributes import changed_numbers, locate, set_number
from prunekit.surgery.tensors import AxisIndices, in_layout_of, named_tensors, select
from prunekit.utils.libraries import library_function
from prunekit.utils.torch_compat import copy_gradient_hooks, put_tensor

Kept = Mapping[str, AxisIndices]


def apply_cut(model: nn.Module, cut: Cut, optimizers: Iterable[Optimizer] = ()) -> None:
    """Make a whole cut on the model that it was worked out for, or on a copy of that model."""
    optimizers = list(optimizers)
    shrink(model, cut.kept, optimizers, cut.attributes)
    if cut.edits:
        set_edits(model, edits_of(model) | cut.edits, optimizers)


def shrink(
    model: nn.Module, kept: Kept, optimizers: Iterable[Optimizer] = (), attributes: Mapping[str, int] = {}
) -> None:
    """Keep the given indices of today's tensors, `{state_dict key: {axis: indices}}`, and of their optimizer state.

    `attributes` are the new values of the numbers that parents keep about their children.
    Everything new is built before anything is replaced, so a failure leaves the model and the optimizers as they were.
    """
    slots = named_tensors(model)
    optimizers = list(optimizers)
    with torch.inference_mode(False), torch.no_grad():
        cuts = {slots[key].tensor: axes for key, axes in kept.items()}
        new = {old: _like(old, select(old, axes)) for old, axes in cuts.items()}
        for old, axes in cuts.items():
            if old.is_leaf and old.grad is not None:
                new[old].grad = select(old.grad, axes)
        states = [sliced_state(optimizer, cuts) for optimizer in optimizers]
        _install(model, new, cuts, attributes)
    for optimizer, state in zip(optimizers, states, strict=True):
        replace_parameters(optimizer, new, state)


def resize(model: nn.Module, shapes: Mapping[str, Sequence[int]], attributes: Mapping[str, int] = {}) -> None:
    """Give tensors new shapes and no meaningful values, ahead of loading weights whose plan is not known."""
    slots = named_tensors(model)
    with torch.inference_mode(False), torch.no_grad():
        new = {}
        for key, shape in shapes.items():
            old = slots[key].tensor
            new[old] = _like(old, in_layout_of(old, old.new_zeros(tuple(shape))))
        _install(model, new, {}, attributes)


def _like(old: Tensor, values: Tensor) -> Tensor:
    if not isinstance(old, nn.Parameter):
        return values
    # A new Parameter, since assigning `.data` fails while anything holds the last autograd graph.
    parameter = nn.Parameter(values, requires_grad=old.requires_grad)
    vars(parameter).update(vars(old))
    copy_gradient_hooks(old, parameter)
    return parameter


def _install(
    model: nn.Module, new: Mapping[Tensor, Tensor], cuts: Mapping[Tensor, AxisIndices], numbers: Mapping[str, int]
) -> None:
    recover_origins(model)
    remember_rebuilt_layers(model)
    located = locate(model, numbers)
    changed: dict[nn.Module, dict[str, Tensor]] = defaultdict(dict)
    for module, name, tensor in named_tensors(model).values():
        if tensor in new:
            changed[module][name] = tensor
    attributes = {}
    for module, tensors in changed.items():
        record = dict(vars(module).get(ORIGINS, {}))
        for name, old in tensors.items():
            record[name] = next_origin(origin_of(module, name), new[old].shape, cuts.get(old))
        shapes = {name: new[old].shape for name, old in tensors.items()}
        attributes[module] = {**resized_attributes(module, shapes), ORIGINS: record}
    for module, tensors in changed.items():
        vars(module).update(attributes[module])
        for name, old in tensors.items():
            put_tensor(module, name, new[old])
    update_derived(model, changed)
    for number in located:
        set_number(*number)
    for module in model.modules():
        is_attention = isinstance(module, nn.MultiheadAttention)
        follows = is_attention or mirrored_names(module) or library_function(type(module), "after_resize")
        if follows and not changed.keys().isdisjoint(module.modules()):
            update_mirrored_widths(module)
            if is_attention:
                fit_to_tensors(module, is_dense=all(map(has_dense_shapes, module.modules())))
            tell_library(module)
    back_up_origins(model)


def regrow(model: nn.Module) -> list[str]:
    """`resize` a pruned model to its dense shapes, attributes and classes. Returns the keys of the grown tensors."""
    set_edits(model, {})
    slots = named_tensors(model)
    grown = {key: was["dense"] for key, was in origins(model).items() if was["dense"] != list(slots[key].tensor.shape)}
    resize(model, grown, {key: dense for key, (dense, _) in changed_numbers(model).items()})
    return list(grown)


def with_dense_shapes(copy: nn.Module) -> nn.Module:
    """Give a pruned copy its dense shapes back, with the lost channels dead.

    But for merged tokens and the resolution, it computes what the pruned model does, so work that depends on the data
    (proposals, NMS) is the same in both.
    """
    set_edits(copy, {})
    before = named_tensors(copy)
    origin_by_key = origins(copy)
    grown = regrow(copy)
    after = named_tensors(copy)
    with torch.inference_mode(False), torch.no_grad():
        for key in grown:
            small, large, origin = before[key].tensor, after[key].tensor, origin_by_key[key]
            if not isinstance(large, nn.Parameter):
                large.fill_(1)  # it may be a variance
            kept = [torch.tensor(origin["kept"].get(axis, range(size))) for axis, size in enumerate(small.shape)]
            large[torch.meshgrid(*kept, indexing="ij")] = small
    return copy
