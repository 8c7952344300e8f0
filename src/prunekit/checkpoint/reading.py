"""Reading checkpoints, weights files and `save_pretrained` folders, from a path or a URL."""

import json
import pickle
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor

from prunekit.checkpoint.plan import ENTRY, Plan, plan_entry, stored_plan
from prunekit.errors import CheckpointError
from prunekit.utils.failures import raise_machine_failure
from prunekit.utils.files import PathLike, file_name, is_file, is_folder, join, local_copy, read_bytes
from prunekit.utils.names import listing

# The files of a `save_pretrained` folder. Weights that are split into shards have an index in their place.
EDITED_WEIGHTS = "pruned.safetensors"  # hides them from a library that would load them without their edits
HUB_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
FOLDER_WEIGHTS = (HUB_WEIGHTS[0], EDITED_WEIGHTS, HUB_WEIGHTS[1])
FOLDER_CONFIG = "config.json"
FOLDER_PLAN = "prunekit_plan.json"
_INDEX = ".index.json"


def read_checkpoint(path: PathLike, *, weights_only: bool = True) -> Mapping[str, Any]:
    """A checkpoint, or a folder's weights, as a dict on the CPU. With `weights_only`, no code in the file is run."""
    return _read_file(path, weights_only) if is_file(path) or not is_folder(path) else _read_folder(path, weights_only)


def read_weights(path: PathLike) -> tuple[Mapping[str, Any], Plan | None]:
    checkpoint = read_checkpoint(path)
    return weights_in(checkpoint, str(path)), stored_plan(checkpoint, str(path))


def weights_in(checkpoint: Mapping[str, Any], source: str) -> Mapping[str, Any]:
    nested = (checkpoint.get(key) for key in ("state_dict", "model_state_dict", "model"))
    state = next((part for part in nested if isinstance(part, Mapping)), checkpoint)
    if not all(isinstance(key, str) for key in state) or not any(isinstance(v, Tensor) for v in state.values()):
        raise CheckpointError(f"{source} holds no weights: its keys are {listing([str(key) for key in state])}.")
    return state


def refused_object(error: BaseException | None) -> str | None:
    """The class that a weights-only load refused, if that is what this error is about."""
    if isinstance(error, pickle.UnpicklingError) and "GLOBAL " in str(error):
        return str(error).split("GLOBAL ")[1].split()[0]
    return None


def read_config(path: PathLike) -> dict[str, Any] | None:
    """The settings that a `save_pretrained` folder holds. None for a file, or a folder without any."""
    if is_folder(path) and not is_file(path) and is_file(file := join(path, FOLDER_CONFIG)):
        return _read_json_object(file)
    return None


def _read_json_object(path: PathLike) -> dict[str, Any]:
    try:
        data = json.loads(read_bytes(path))
    except OSError as error:
        raise _unreadable(path, error) from error
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is truncated or is not JSON ({error}). Copy or save it again.") from error
    if not isinstance(data, dict):
        raise CheckpointError(f"{path} holds a {type(data).__name__}, not a JSON object. Copy or save it again.")
    return data


def _read_file(path: PathLike, weights_only: bool) -> Mapping[str, Any]:
    try:
        with local_copy(path) as file:
            file.stat()
            return _parse(file, str(path), weights_only)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise CheckpointError(f"There is no checkpoint file at {path}. Check the path.") from error
    except OSError as error:
        raise _unreadable(path, error) from error


def _unreadable(path: PathLike, error: OSError) -> CheckpointError:
    reason = "there is no such file" if isinstance(error, FileNotFoundError) else error.strerror or error
    return CheckpointError(f"{path} cannot be read: {reason}.")


def _parse(file: Path, source: str, weights_only: bool) -> Mapping[str, Any]:
    suffix = file_name(file).suffix
    if suffix in (".onnx", ".pt2"):
        raise CheckpointError(f"{source} is a model that runs by itself. Give a checkpoint or a .safetensors export.")
    try:
        data = _safetensors(file) if suffix == ".safetensors" else torch.load(file, "cpu", weights_only=weights_only)
    except PermissionError:
        raise
    except Exception as error:
        raise_machine_failure(error)
        raise CheckpointError(_explain(error, source)) from error
    if not isinstance(data, Mapping):
        raise CheckpointError(f"{source} holds a {type(data).__name__}, not a checkpoint or a state_dict.")
    return data


def _explain(error: Exception, source: str) -> str:
    if found := refused_object(error):
        return (
            f"{source} holds a Python object ({found}), and loading that can run any code. If you trust the file, "
            "pass weights_only=False to load_pruned or to the Trainer's method, or allow that class with "
            "torch.serialization.add_safe_globals."
        )
    if isinstance(error, ImportError) or (isinstance(error, AttributeError) and "module" in str(error)):
        return f"{source} holds a Python object whose class cannot be imported ({error}). Install or define it."
    return f"{source} is truncated, damaged or not a checkpoint ({type(error).__name__}). Copy or save it again."


def _safetensors(file: Path) -> dict[str, Any]:
    from safetensors import safe_open

    with safe_open(file, framework="pt") as reader:
        entry = (reader.metadata() or {}).get(ENTRY)
        state = {key: reader.get_tensor(key) for key in reader.keys()}  # noqa: SIM118 (the reader is not iterable)
    return {"state_dict": state, ENTRY: json.loads(entry) if entry else None}


def _read_folder(folder: PathLike, weights_only: bool) -> Mapping[str, Any]:
    files = [join(folder, name) for name in _weight_files(folder)]
    parts = [_read_file(file, weights_only) for file in files]
    state = {key: t for file, part in zip(files, parts, strict=True) for key, t in weights_in(part, file).items()}
    plan = join(folder, FOLDER_PLAN)
    entry = plan_entry(Plan.from_dict(_read_json_object(plan), plan)) if is_file(plan) else parts[0].get(ENTRY)
    return {"state_dict": state, ENTRY: entry}


def _weight_files(folder: PathLike) -> list[str]:
    for name in FOLDER_WEIGHTS:
        whole, index = join(folder, name), join(folder, name + _INDEX)
        if not is_file(index):
            if is_file(whole):
                return [name]
            continue
        shards = _shards(index)
        # Saving again with another shard size leaves the earlier index, or the earlier file, behind.
        if not is_file(whole):
            return shards
        if not all(is_file(join(folder, shard)) for shard in shards):
            return [name]
        raise CheckpointError(f"{folder} holds two saves, {name} and the shards of {name}{_INDEX}. Delete the older.")
    raise CheckpointError(
        f"There is no checkpoint file at {folder}: it is a folder without {' or '.join(HUB_WEIGHTS)}. "
        "Give a file, or a folder that save_pretrained wrote."
    )


def _shards(index: str) -> list[str]:
    by_key = _read_json_object(index).get("weight_map")
    names = list(by_key.values()) if isinstance(by_key, dict) else []
    if not names or not all(isinstance(name, str) and PurePath(name).name == name for name in names):
        raise CheckpointError(f"{index} is damaged: its weight_map must name files of the same folder. Save it again.")
    return list(dict.fromkeys(names))
