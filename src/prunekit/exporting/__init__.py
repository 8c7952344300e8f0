"""Writing a model as ONNX, torch.export or safetensors. A file appears only once it has been reloaded and compared."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from prunekit.errors import ConfigError, ExportError
from prunekit.exporting import onnx_file, pt2_file, safetensors_file
from prunekit.exporting.int8 import describe, quantize
from prunekit.exporting.prepared import PreparedModel, metadata
from prunekit.exporting.result import Exported, Quantized
from prunekit.utils.files import PathLike, atomic_path, file_name, is_folder
from prunekit.utils.log import logger

__all__ = ["Exported", "Quantized", "check_target", "describe_inputs", "export", "export_quietly"]

_GRAPH_WRITERS = {".onnx": onnx_file.write, ".pt2": pt2_file.write}
_SUFFIXES = (*_GRAPH_WRITERS, ".safetensors")


def export(
    model: nn.Module,
    example_input: Any,
    path: PathLike,
    classes: Sequence[str] | None = None,
    dynamic_size: bool = False,
    int8: Iterable[Any] | None = None,
) -> Exported:
    """Write what `model` computes in eval mode. The model and the RNGs are left as they were.

    >>> export(nn.Linear(4, 2), torch.zeros(1, 4), "model.onnx").inputs  # doctest: +SKIP
    {'input': ['batch', 4]}

    Args:
        path: A path or URL whose suffix chooses the format: `.onnx`, `.pt2` or `.safetensors`. After an error it is
            as it was.
        classes: Names to store in the file's metadata, in the order of the model's labels.
        dynamic_size: Leave every axis free that the model lets vary, such as a length or a width, or raise.
        int8: Quantise the ONNX file, with the ranges that these batches give. Each is like `example_input`, or a
            loader's `(input, target)`.
    """
    exported = export_quietly(model, example_input, path, classes, dynamic_size, int8)
    if exported.checked and (dynamic_size or exported.limits):
        logger.info(f"The file takes {describe_inputs(exported)}.")
    if exported.int8:
        logger.info(f"With {exported.int8.layers} layers in INT8, {describe(exported.int8)}")
    return exported


def export_quietly(
    model: nn.Module,
    example_input: Any,
    path: PathLike,
    classes: Sequence[str] | None,
    dynamic_size: bool,
    int8: Iterable[Any] | None,
) -> Exported:
    """`export`, for a caller that describes the result itself."""
    suffix = check_target(path, int8=int8 is not None)
    if not isinstance(model, nn.Module):
        raise ConfigError(f"export takes a torch.nn.Module first, not a {type(model).__name__}.")
    if int8 is not None and not isinstance(int8, Iterable):
        raise ConfigError(f"int8 takes the batches to calibrate on, such as a list or a DataLoader, not {int8!r}.")
    try:
        with atomic_path(path) as draft:
            if suffix not in _GRAPH_WRITERS:
                return safetensors_file.write(model, example_input, draft, classes)
            prepared = PreparedModel(model, example_input)
            entry = metadata(model, example_input, classes)
            exported = _GRAPH_WRITERS[suffix](prepared, draft, entry, dynamic_size)
            if int8 is not None:
                exported.int8 = quantize(prepared, draft, exported, int8)
            return exported
    except OSError as error:
        raise ExportError(f"{path} cannot be written: {error.strerror or error}. Choose another path.") from error


def describe_inputs(exported: Exported) -> str:
    inputs = "; ".join(f"{name} [{', '.join(map(str, shape))}]" for name, shape in exported.inputs.items())
    return inputs + "".join(f", with {name} up to {size}" for name, size in exported.limits.items())


def check_target(path: PathLike, *, int8: bool = False) -> str:
    """Raise unless an export can go to `path`. Returns its suffix."""
    suffix = file_name(path).suffix
    if suffix not in _SUFFIXES:
        raise ConfigError(f"The suffix of {path} names no format. End the name with one of {', '.join(_SUFFIXES)}.")
    if is_folder(path):
        raise ConfigError(f"{path} is a folder. Give the name of a file.")
    if int8 and suffix != ".onnx":
        raise ConfigError(f"INT8 is for onnxruntime, and {path} is no ONNX file. End the name with .onnx.")
    if suffix == ".onnx":
        onnx_file.check_installed()
    return suffix
