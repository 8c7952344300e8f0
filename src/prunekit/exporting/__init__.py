"""Writing a model as ONNX, torch.export or safetensors. A file appears only once it has been reloaded and compared."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from prunekit.errors import ConfigError, ExportError
from prunekit.exporting import onnx_file, pt2_file, safetensors_file
from prunekit.exporting.subject import Exported
from prunekit.utils.files import PathLike, atomic_path

__all__ = ["Exported", "check_target", "export"]

_WRITERS = {".onnx": onnx_file.write, ".pt2": pt2_file.write, ".safetensors": safetensors_file.write}


def export(model: nn.Module, example_input: Any, path: PathLike, *, classes: Sequence[str] | None = None) -> Exported:
    """Write what `model` computes in eval mode. The model and the RNGs are left as they were.

    >>> export(nn.Linear(4, 2), torch.zeros(1, 4), "model.onnx").inputs  # doctest: +SKIP
    {'input': ['batch', 4]}

    Args:
        path: Its suffix chooses the format: `.onnx`, `.pt2` or `.safetensors`. After an error it is as it was.
        classes: Names to store in the file's metadata, in the order of the model's labels.
    """
    check_target(path)
    if not isinstance(model, nn.Module):
        raise ConfigError(f"export takes a torch.nn.Module first, not a {type(model).__name__}.")
    try:
        with atomic_path(path) as draft:
            return _WRITERS[draft.suffix](model, example_input, draft, classes)
    except OSError as error:
        raise ExportError(f"{path} cannot be written: {error.strerror or error}. Choose another path.") from error


def check_target(path: PathLike) -> None:
    if Path(path).suffix not in _WRITERS:
        raise ConfigError(f"The suffix of {path} names no format. End the name with one of {', '.join(_WRITERS)}.")
    if Path(path).is_dir():
        raise ConfigError(f"{path} is a folder. Give the name of a file.")
