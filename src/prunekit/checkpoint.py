"""Loading pruned weights into a freshly built model."""

import json
import pickle
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from prunekit.errors import CheckpointError
from prunekit.files import PathLike
from prunekit.keys import common_prefixes, dotted, listing, only_fit, plain, prefixes
from prunekit.plan import Plan, check_version
from prunekit.surgery import resize
from prunekit.surgery.origins import ORIGINS, origin_of, set_origin
from prunekit.surgery.tensors import Slot, slots

M = TypeVar("M", bound=nn.Module)

ENTRY = "prunekit"  # the key in a Lightning checkpoint, and in the metadata of a safetensors file
VERSION = 1
_MOST_IMAGE_CHANNELS = 4


def plan_entry(plan: Plan) -> dict[str, Any]:
    """What a checkpoint holds under `ENTRY`."""
    return {"version": VERSION, "plan": plan.to_dict()}


def stored_plan(checkpoint: Mapping[str, Any], source: str) -> Plan | None:
    entry = checkpoint.get(ENTRY)
    if entry is None:
        return None
    check_version(entry.get("version") if isinstance(entry, Mapping) else None, VERSION, source)
    return Plan.from_dict(entry.get("plan"), f"The plan in {source}")


def load_pruned(model: M, path: PathLike, prefix: str | None = None) -> M:
    """Shrink a freshly built `model` to a file's sizes and load its weights. After an error the model is untouched.

    Args:
        path: A Lightning checkpoint, a bare `state_dict` or a safetensors export, pruned or dense.
        prefix: The part of the file to load, such as "net.". It is inferred where only one prefix fits.
    """
    state, plan = read_weights(path)
    names = _match_keys(model, state, prefix, str(path))
    weights = {ours: state[theirs] for ours, theirs in names.items()}
    conform(model, weights, plan, source=str(path), names=names)
    model.load_state_dict({**model.state_dict(), **weights})
    return model


def read_checkpoint(path: PathLike) -> Mapping[str, Any]:
    """A checkpoint as a dict, on the CPU. No code in the file is run."""
    file = Path(path)
    if not file.is_file():
        raise CheckpointError(f"There is no checkpoint file at {path}. Check the path.")
    if file.suffix in (".onnx", ".pt2"):
        raise CheckpointError(f"{path} is a model that runs by itself. Give a checkpoint or a .safetensors export.")
    try:
        data = _read_safetensors(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            found = str(error).split("GLOBAL ")[1].split()[0]
            raise CheckpointError(
                f"{path} holds a Python object ({found}), and prunekit loads weights only. If you trust the file, "
                "allow that class with torch.serialization.add_safe_globals, or save its state_dict alone."
            ) from error
        raise CheckpointError(
            f"{path} is truncated, damaged or not a checkpoint ({type(error).__name__}). Copy or save it again."
        ) from error
    if not isinstance(data, Mapping):
        raise CheckpointError(f"{path} holds a {type(data).__name__}, not a checkpoint or a state_dict.")
    return data


def read_weights(path: PathLike) -> tuple[Mapping[str, Any], Plan | None]:
    data = read_checkpoint(path)
    nested = (data.get(key) for key in ("state_dict", "model_state_dict", "model"))
    state = next((part for part in nested if isinstance(part, Mapping)), data)
    if not all(isinstance(key, str) for key in state) or not any(isinstance(v, Tensor) for v in state.values()):
        raise CheckpointError(f"{path} holds no weights: its keys are {listing([str(key) for key in state])}.")
    return state, stored_plan(data, str(path))


def _read_safetensors(file: Path) -> dict[str, Any]:
    from safetensors import safe_open

    with safe_open(file, framework="pt") as reader:
        entry = (reader.metadata() or {}).get(ENTRY)
        state = {key: reader.get_tensor(key) for key in reader.keys()}  # noqa: SIM118 (the reader is not iterable)
    return {"state_dict": state, ENTRY: json.loads(entry) if entry else None}


def _match_keys(model: nn.Module, state: Mapping[str, Any], prefix: str | None, source: str) -> dict[str, str]:
    """The file's key for each of the model's."""
    ours = {plain(key): key for key in model.state_dict()}
    theirs = {plain(key): key for key in state}

    def differences(file_prefix: str, model_prefix: str) -> tuple[list[str], list[str]]:
        offered = {model_prefix + key.removeprefix(file_prefix): key for key in theirs if key.startswith(file_prefix)}
        missing = [key for key in ours if key not in offered and not key.endswith("num_batches_tracked")]
        return missing, [key for renamed, key in offered.items() if renamed not in ours]

    starts = sorted({start for key in theirs for start in prefixes(key)}) if prefix is None else [dotted(prefix)]
    best = (starts[0], "")
    for model_prefix in common_prefixes(ours):
        first = next(iter(ours), "").removeprefix(model_prefix)
        pairs = [(start, model_prefix) for start in starts if start + first in theirs]
        if fits := [pair for pair in pairs if differences(*pair) == ([], [])]:
            file_prefix, _ = only_fit(fits, source)
            wanted = {key: file_prefix + name.removeprefix(model_prefix) for name, key in ours.items()}
            return {key: theirs[name] for key, name in wanted.items() if name in theirs}
        best = min([best, *pairs], key=lambda pair: sum(map(len, differences(*pair))))
    missing, extra = differences(*best)
    faults = [f"it lacks {listing(missing)}"] * bool(missing) + [f"the model has no {listing(extra)}"] * bool(extra)
    raise CheckpointError(
        f"{source} belongs to another architecture: {'; '.join(faults)}. Build the model that was saved, "
        "or load a part of it (such as the backbone alone) by passing that submodule or a prefix."
    )


def conform(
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
    if isinstance(slot.module, _ConvNd) and slot.name == "weight":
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
