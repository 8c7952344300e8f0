"""The weights with their plan, for `load_pruned`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prunekit.checkpoint import ENTRY, load_pruned
from prunekit.errors import ExportError
from prunekit.exporting.agreement import verify
from prunekit.exporting.prepared import PreparedModel, metadata
from prunekit.exporting.result import Exported
from prunekit.surgery import regrow
from prunekit.utils.forwards import has_forward
from prunekit.utils.model_copies import scratch_copy
from prunekit.utils.names import listing, without_compile_wrapper
from prunekit.utils.nested import tensors_in


def write(model: nn.Module, example_input: Any, path: Path, classes: Sequence[str] | None) -> Exported:
    from safetensors.torch import save

    prepared = PreparedModel(model, example_input, device=None) if has_forward(model) else None
    state = model.state_dict()
    if others := [key for key, value in state.items() if not isinstance(value, Tensor)]:
        raise ExportError(f"safetensors holds only tensors, which {listing(others)} is not. Save a checkpoint instead.")
    if not state:
        raise ExportError(f"{type(model).__name__} has no weights to save. Export it as .onnx or .pt2.")
    # The format refuses shared memory, so a tied tensor is stored under each of its keys.
    weights = {
        without_compile_wrapper(k): v.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for k, v in state.items()
    }
    path.write_bytes(save(weights, {ENTRY: metadata(model, example_input, classes), "format": "pt"}))

    reloaded = _blank(model)
    with torch.inference_mode(False):
        load_pruned(reloaded, path, prefix="")
    for key, tensor in reloaded.state_dict().items():
        saved = weights[without_compile_wrapper(key)]
        if tensor.shape != saved.shape or not ((tensor.cpu() == saved) | saved.isnan()).all():
            raise ExportError(f"'{key}' does not come back from the file as it went in. Nothing was written.")
    if prepared is None:
        return Exported()
    again = PreparedModel(reloaded, example_input, device=None)
    return verify(prepared, lambda tensors: tensors_in(again.run(tensors)), ())


def _blank(model: nn.Module) -> nn.Module:
    """The dense architecture with no weights, as a new process would build it."""
    copy = scratch_copy(model)
    regrow(copy)
    with torch.inference_mode(False), torch.no_grad():
        for parameter in copy.parameters():
            parameter.zero_()
    return copy
