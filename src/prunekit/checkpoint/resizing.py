"""Resizing a model to the weights that it is about to load, and refusing shapes that no pruning gives."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from torch import Tensor, nn

from prunekit.checkpoint.plan import Plan
from prunekit.errors import CheckpointError
from prunekit.surgery import resize
from prunekit.surgery.origins import ORIGINS, origin_of, set_origin
from prunekit.surgery.tensors import Slot, slots
from prunekit.utils.names import plain
from prunekit.utils.torch_compat import ConvNd

_MOST_IMAGE_CHANNELS = 4


def resize_to_match(
    model: nn.Module, weights: Mapping[str, Any], plan: Plan | None, *, source: str, names: Mapping[str, str] = {}
) -> None:
    """Resize `model` so that `weights` load into it, and record their plan. `names` gives the plan's key for ours."""
    places = {key: slot for key, slot in slots(model).items() if isinstance(weights.get(key), Tensor)}
    places = {key: slot for key, slot in places.items() if not nn.parameter.is_lazy(slot.tensor)}
    shapes = {key: list(weights[key].shape) for key in places}
    dense = {key: origin_of(slot.module, slot.name)["dense"] for key, slot in places.items()}
    planned = {key: plain(names.get(key, key)) for key in places}
    if plan and not plan.from_dense:
        plan = None
    for key, slot in places.items():
        if plan and planned[key] in plan.kept:
            fits = plan.shapes[planned[key]] == dense[key] and plan.pruned_shape(planned[key]) == shapes[key]
        else:
            fits = shapes[key] == dense[key] or (plan is None and _could_be_pruned(slot, dense[key], shapes[key]))
        if not fits:
            raise _mismatch(source, key, shapes[key], dense[key])
    if plan is None and (key := _changed_end(places, dense, shapes)):
        raise _mismatch(source, key, shapes[key], dense[key])

    resize(model, {key: shape for key, shape in shapes.items() if shape != list(places[key].tensor.shape)})
    for key, (module, name, _) in places.items():
        if name in vars(module).get(ORIGINS, {}):
            if plan:
                set_origin(module, name, plan.kept.get(planned[key], {}))
            elif shapes[key] != list(places[key].tensor.shape):
                set_origin(module, name, None)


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


def _changed_end(places: Mapping[str, Slot], dense: Mapping[str, list[int]], new: Mapping[str, list[int]]) -> str:
    """A layer that lost channels which no other layer did: other images or classes, not pruning."""
    lost_in, lost_out = {}, {}
    for key, (module, name, _) in places.items():
        if name == "weight" and len(dense[key]) > 1:
            shares = [Fraction(new[key][axis], dense[key][axis] or 1) for axis in (0, 1)]
            lost_out[key], lost_in[key] = reversed(shares) if getattr(module, "transposed", False) else shares
    every_layer_is_named_weight = all(key in lost_in or new[key] == dense[key] or len(new[key]) < 2 for key in places)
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
