"""The model and the data that a ready task's checkpoint describes, as options for LightningCLI."""

import argparse
import json
from collections.abc import Mapping
from typing import Any

import torch

from prunekit.checkpoint import read_checkpoint, refused_object
from prunekit.commands.shared.classes import is_subclass
from prunekit.data.base import ReadyDataModule
from prunekit.errors import CheckpointError, ConfigError
from prunekit.tasks.base import TASK_ENTRY, ReadyTask

# `ckpt_path` values that Lightning resolves by itself.
SYMBOLIC_PATHS = ("last", "hpc")
_ARCHITECTURE = ("model", "num_classes", "model_args", "frozen_batch_norm")


def options_from_checkpoint(named: argparse.Namespace) -> list[str]:
    path = named.checkpoint if named.ckpt_path in (None, *SYMBOLIC_PATHS) else named.ckpt_path
    is_ready = not named.model or "." not in named.model or is_subclass(named.model, ReadyTask)
    if not path or not is_ready or "://" in path:
        if not named.model:
            raise ConfigError(
                "No model is named. Give a recipe with -c (`prunekit recipes` lists some), or --ckpt_path FILE."
            )
        return []
    checkpoint = _read(path, is_trusted=named.is_trusted and path == named.ckpt_path)
    entry, argv = checkpoint.get(TASK_ENTRY) or {}, []
    options = dict(checkpoint.get("hyper_parameters") or {})
    if path != named.ckpt_path:
        options = {key: options[key] for key in _ARCHITECTURE if key in options}
    if task := _stored(entry.get("model"), ReadyTask, options, path):
        if not named.model or named.model.rpartition(".")[2] == task["class_path"].rpartition(".")[2]:
            argv += ["--model", json.dumps(task)]
    elif not named.model:
        raise CheckpointError(
            f"{path} does not say how to build its model. Add its recipe: -c config.yaml, from the log folder."
        )
    options = checkpoint.get("datamodule_hyper_parameters") or {}
    if not named.data and (data := _stored(entry.get("data"), ReadyDataModule, options, path)):
        argv += ["--data", json.dumps(data)]
    return argv


def _read(path: str, *, is_trusted: bool) -> Mapping[str, Any]:
    try:
        return read_checkpoint(path)
    except CheckpointError as error:
        if not (is_trusted and refused_object(error.__cause__)):
            raise
    return torch.load(path, "cpu", weights_only=False)


def _stored(class_path: object, base: type, options: Mapping[str, Any], source: str) -> dict[str, Any] | None:
    """A checkpoint is data, not code: it may name prunekit's own tasks and data modules, and no other class."""
    if not isinstance(class_path, str) or not class_path.startswith("prunekit.") or not is_subclass(class_path, base):
        return None
    if "class_path" in repr(options):
        raise CheckpointError(f"The options in {source} name a class to build, which only a recipe may do.")
    return {"class_path": class_path, "init_args": dict(options)}
