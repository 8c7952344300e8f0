"""Fetching pretrained weights: from a file, from Hugging Face, or by torchvision's name for them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchvision import models

from prunekit.checkpoint import read_weights
from prunekit.errors import CheckpointError

_FILE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar", ".onnx", ".pt2")
_HUB_FILES = ("model.safetensors", "pytorch_model.bin")


def torchvision_weights(source: str, architecture: str | None) -> Any:
    """The entry that a name such as `DEFAULT` stands for; None if `source` is no such name."""
    if not re.fullmatch(r"[A-Z][A-Z0-9_]*", source) or Path(source).exists():
        return None
    if architecture not in models.list_models():
        raise CheckpointError(
            f"torchvision has no weights {source!r} for this network. Give a file, or a Hugging Face repository "
            "such as timm/resnet18.a1_in1k."
        )
    choices = models.get_model_weights(architecture).__members__
    if source not in choices:
        raise CheckpointError(
            f"torchvision has no weights {source!r} for {architecture}. It has: {', '.join(choices)}."
        )
    return choices[source]


def fetch(source: str, architecture: str | None) -> Mapping[str, Any]:
    """The `state_dict` that `source` names."""
    if (entry := torchvision_weights(source, architecture)) is not None:
        try:
            # Through the builder, which renames the keys of torchvision's older files.
            return models.get_model(architecture, weights=entry).state_dict()
        except (OSError, RuntimeError) as error:
            raise CheckpointError(f"Cannot download {entry.url} ({error}). Fetch it, and give its path.") from error
    path = Path(source).expanduser()
    if path.is_dir():
        path = next((path / name for name in _HUB_FILES if (path / name).is_file()), path / _HUB_FILES[0])
    elif not path.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not source.endswith(_FILE_SUFFIXES):
        path = _download(source)
    return read_weights(path)[0]


def _download(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    failures = []
    for name in _HUB_FILES:
        try:
            return Path(hf_hub_download(repository, name))
        except Exception as error:  # The hub's errors share no base with those of its HTTP client.
            failures.append(error)
    raise CheckpointError(
        f"{repository!r} is no file here, and Hugging Face did not give its {_HUB_FILES[0]} "
        f"({type(failures[0]).__name__}). Check the name and the connection, or give a file's path."
    ) from failures[0]
