"""Loading pruned weights into a freshly built model."""

import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from prunekit.checkpoint.keys import common_prefixes, dotted, may_be_absent, only_fit, prefixes
from prunekit.checkpoint.plan import Plan
from prunekit.checkpoint.resizing import resize_to_match
from prunekit.checkpoint.versions import VERSION, check_version
from prunekit.errors import CheckpointError
from prunekit.utils.files import PathLike
from prunekit.utils.names import listing, plain

M = TypeVar("M", bound=nn.Module)

ENTRY = "prunekit"  # the key in a Lightning checkpoint, and in the metadata of a safetensors file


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
    resize_to_match(model, weights, plan, source=str(path), names=names)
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
        if found := refused_object(error):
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


def refused_object(error: BaseException | None) -> str | None:
    """The class that a weights-only load refused, if that is what this error is about."""
    if isinstance(error, pickle.UnpicklingError) and "GLOBAL " in str(error):
        return str(error).split("GLOBAL ")[1].split()[0]
    return None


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
        missing = [key for key in ours if key not in offered and not may_be_absent(key)]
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
