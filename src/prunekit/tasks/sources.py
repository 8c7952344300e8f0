"""Fetching pretrained weights: from a file, from Hugging Face, or by torchvision's name for them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchvision import models

from prunekit.checkpoint import read_weights
from prunekit.checkpoint.reading import FOLDER_WEIGHTS
from prunekit.errors import CheckpointError

_FILE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar", ".onnx", ".pt2")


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
    is_repository = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not source.endswith(_FILE_SUFFIXES)
    return read_weights(_download(source) if is_repository and not Path(source).exists() else source)[0]


def _download(repository: str) -> str:
    from huggingface_hub import errors, hf_hub_download

    failures = []
    for name in FOLDER_WEIGHTS:
        try:
            return str(hf_hub_download(repository, name))
        except errors.GatedRepoError as error:
            raise CheckpointError(
                f"Hugging Face's {repository!r} is gated. Accept its terms on its page, and log in: hf auth login."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise CheckpointError(
                f"{repository!r} is no file here, and no repository on Hugging Face. Check the name, or log in if it "
                "is private."
            ) from error
        except Exception as error:  # The hub's errors share no base with those of its HTTP client.
            # The hub reports a lost connection as a missing entry too. The cache may still hold the next file.
            if not isinstance(error, errors.EntryNotFoundError) or isinstance(error, errors.LocalEntryNotFoundError):
                failures.append(error)
    if not failures:
        raise CheckpointError(
            f"Hugging Face's {repository!r} has neither {' nor '.join(FOLDER_WEIGHTS)}. Download its weights, and give "
            "their path."
        )
    cause = failures[0].__cause__ or failures[0]
    raise CheckpointError(
        f"Hugging Face did not give {repository!r}: the download failed ({type(cause).__name__}: {cause}). Try again, "
        "or download it elsewhere and give its path."
    ) from failures[0]
