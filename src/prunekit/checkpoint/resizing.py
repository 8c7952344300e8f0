"""Resizing a model to the weights that it is about to load, and refusing shapes that no pruning gives."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from fractions import Fraction
from typing import Any
from unittest import mock

from torch import Tensor, nn

from prunekit.checkpoint.inferred_attributes import infer_attributes, refuse_narrower_twin
from prunekit.checkpoint.keys import PrefixMatch, common_prefixes
from prunekit.checkpoint.plan import Plan
from prunekit.errors import CheckpointError
from prunekit.surgery import resize, shrink
from prunekit.surgery.edits import Edits, check_edits, edits_in, possible_edits, set_edits, trying_edits
from prunekit.surgery.origins import ORIGINS, back_up_origins, has_rebuilt_layers, origin_of, origins, set_origin
from prunekit.surgery.parent_attributes import changed_numbers
from prunekit.surgery.tensors import Slot, named_tensors
from prunekit.utils.names import without_compile_wrapper
from prunekit.utils.torch_compat import ConvNd

_MOST_IMAGE_CHANNELS = 4


def resize_to_match(
    model: nn.Module,
    weights: Mapping[str, Any],
    plan: Plan | None,
    *,
    source: str,
    match: PrefixMatch | None = None,
    is_same_architecture: bool = False,
) -> None:
    """Resize `model` so that `weights` load into it, and record their plan. After an error the model is untouched.

    Args:
        weights: By the model's keys. Tensors that they leave out are cut as the plan says.
        match: From the model's keys to the plan's, if they differ.
        is_same_architecture: The weights are known to come from a model that was built like this one.
    """
    match = match or PrefixMatch()
    with trying_edits(model, stored_edits(model, edits_in(weights)) | _planned_edits(model, plan, match), source):
        _resize(model, weights, plan, source, match, is_same_architecture)


def stored_edits(model: nn.Module, edits: Edits, match: PrefixMatch | None = None) -> Edits:
    """The `edits` that lie in the part of a file that `match` gives the model, by the model's keys."""
    back = (match or PrefixMatch()).reversed()
    own = {without_compile_wrapper(key): key for key in possible_edits(model, edits)}
    inside = {
        back.rename(key): each for key, each in edits.items() if without_compile_wrapper(key).startswith(back.removed)
    }
    return {own.get(key, key): numbers for key, numbers in inside.items()}


def _planned_edits(model: nn.Module, plan: Plan | None, match: PrefixMatch) -> Edits:
    """A module may leave the buffers that mark them out of its checkpoints."""
    return stored_edits(model, plan.edits, match) if plan else {}


def _resize(
    model: nn.Module,
    weights: Mapping[str, Any],
    plan: Plan | None,
    source: str,
    match: PrefixMatch,
    is_same_architecture: bool,
) -> None:
    known = origins(model)
    slots = {
        key: slot for key, slot in named_tensors(model).items() if key in known and isinstance(weights.get(key), Tensor)
    }
    shapes = {key: list(weights[key].shape) for key in slots}
    dense = {key: known[key]["dense"] for key in slots}
    planned = {key: match.rename(key) for key in known}
    indexed = plan if plan and plan.from_dense else None  # the indices of any other refer to a model that is gone
    for key, slot in slots.items():
        if indexed and planned[key] in indexed.kept:
            fits = indexed.shapes[planned[key]] == dense[key] and indexed.pruned_shape(planned[key]) == shapes[key]
        else:
            fits = shapes[key] == dense[key] or (indexed is None and _could_be_pruned(slot, dense[key], shapes[key]))
        if not fits:
            raise _mismatch(source, key, shapes[key], dense[key])
    if indexed is None and not has_rebuilt_layers(model) and (key := _changed_end(slots, dense, shapes)):
        raise _mismatch(source, key, shapes[key], dense[key])

    resized = {key: shape for key, shape in shapes.items() if shape != list(slots[key].tensor.shape)}
    attributes = {key: was for key, (was, _) in changed_numbers(model).items()} if plan or resized else {}
    if plan:
        attributes |= plan.attributes_for(model, match.reversed())
    elif resized:
        attributes |= infer_attributes(model, dense, shapes, source)
        if not is_same_architecture:
            refuse_narrower_twin(model, dense, shapes, attributes, source)
    if indexed:
        left_out = [key for key in known if key not in slots and planned[key] in indexed.kept]
        shrink(model, {key: cut for key in left_out if (cut := indexed.cut_from(planned[key], known[key]))})
    resize(model, resized, attributes)
    for key, (module, name, _) in slots.items():
        if name in vars(module).get(ORIGINS, {}):
            if indexed:
                set_origin(module, name, indexed.kept.get(planned[key], {}))
            elif key in resized:
                set_origin(module, name, None)
    back_up_origins(model)


@contextmanager
def resizing_on_load(plan: Plan | None) -> Iterator[None]:
    """For the user's own load hooks: inside, `load_state_dict` first resizes a copy of the model, or of a part of it.

    Weights that `plan`'s pruning cannot have given are left to torch's own error.
    """
    load_state_dict = nn.Module.load_state_dict

    def resize_and_load(module: nn.Module, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        if plan and isinstance(state_dict, Mapping):
            with suppress(CheckpointError):
                _resize_copy(module, state_dict, plan)
        return load_state_dict(module, state_dict, *args, **kwargs)

    with mock.patch.object(nn.Module, "load_state_dict", resize_and_load):
        yield


def _resize_copy(copy: nn.Module, weights: Mapping[str, Any], plan: Plan) -> None:
    source = "The stored copy"
    if edits := stored_edits(copy, edits_in(weights)):
        check_edits(copy, edits, source)
        set_edits(copy, edits)
    known, slots = origins(copy), named_tensors(copy)
    shapes = {key: list(weights[key].shape) for key in known if isinstance(weights.get(key), Tensor)}
    if all(shape == list(slots[key].tensor.shape) for key, shape in shapes.items()):
        return
    shrunk = {without_compile_wrapper(key): shape for key, shape in shapes.items() if shape != known[key]["dense"]}
    if not shrunk:
        resize_to_match(copy, weights, Plan(), source=source)
        return
    # A copy may have keys of its own, such as a count of updates, so only the shrunk tensors say where it belongs.
    for removed in common_prefixes(shrunk):
        rest = next(iter(shrunk)).removeprefix(removed)
        for added in (key.removesuffix(rest) for key in plan.kept if f".{key}".endswith(f".{rest}")):
            match = PrefixMatch(removed, added)
            planned = {match.rename(key): shape for key, shape in shrunk.items()}
            if all(key in plan.kept and plan.pruned_shape(key) == shape for key, shape in planned.items()):
                resize_to_match(copy, weights, plan, source=source, match=match)
                return
    if plan.kept:  # the copy may be of an earlier cut
        resize_to_match(copy, weights, None, source=source, is_same_architecture=True)


def _mismatch(source: str, key: str, shape: list[int], dense: list[int]) -> CheckpointError:
    return CheckpointError(
        f"{source} belongs to another architecture: its '{key}' has shape {shape}, which pruning this model's "
        f"{dense} cannot have given. Build the model with the arguments it was trained with (such as the class count)."
    )


def _could_be_pruned(slot: Slot, dense: list[int], shape: list[int]) -> bool:
    if len(shape) != len(dense) or not all(0 < new <= old for new, old in zip(shape, dense, strict=True)):
        return False
    if isinstance(slot.module, ConvNd) and slot.name == "weight":
        first_fixed = 1 if origin_of(slot.module, "weight")["groups"] > 1 else 2
        return shape[first_fixed:] == dense[first_fixed:]
    return True


def _changed_end(slots: Mapping[str, Slot], dense: Mapping[str, list[int]], new: Mapping[str, list[int]]) -> str:
    """A layer that lost channels which no other layer did: other images or classes, not pruning."""
    lost_in, lost_out = {}, {}
    for key, (module, name, _) in slots.items():
        if name == "weight" and len(dense[key]) > 1:
            shares = [Fraction(new[key][axis], dense[key][axis] or 1) for axis in (0, 1)]
            is_transposed = getattr(module, "transposed", False) or isinstance(module, nn.Embedding)
            lost_out[key], lost_in[key] = reversed(shares) if is_transposed else shares
    every_layer_is_named_weight = all(key in lost_in or new[key] == dense[key] or len(new[key]) < 2 for key in slots)
    if not lost_in or not every_layer_is_named_weight:
        return ""
    for one_side, other_side in ((lost_in, lost_out), (lost_out, lost_in)):
        if set(one_side.values()) == {1}:
            return next((key for key, share in other_side.items() if share != 1), "")
    # A layer that reads a concatenation loses a share that no single layer did, and may be defined anywhere.
    unmatched = [key for key, share in lost_in.items() if share != 1 and share not in lost_out.values()]
    first, last = next(iter(lost_in)), next(reversed(lost_in))
    if first in unmatched and dense[first][1] <= _MOST_IMAGE_CHANNELS:
        return first
    return last if lost_out[last] not in (1, *lost_in.values()) and not unmatched else ""
