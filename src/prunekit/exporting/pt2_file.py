"""torch.export's format. The loaded module is called as the model is."""

from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prunekit.checkpoint import ENTRY
from prunekit.errors import ExportError
from prunekit.exporting.agreement import Runner
from prunekit.exporting.capture import exported_program, first_that_agrees
from prunekit.exporting.subject import Exported, Free, Subject, has_torchscript, metadata
from prunekit.utils.model_copies import scratch_copy
from prunekit.utils.nested import tensors_in


def write(model: nn.Module, example_input: Any, path: Path, classes: Sequence[str] | None) -> Exported:
    subject = Subject(model, example_input)
    if has_torchscript(model):
        raise ExportError("torch.export cannot follow this model's TorchScript. Export it unscripted, or as .onnx.")
    entry = metadata(model, example_input, classes)

    def save(free: Free) -> Runner:
        copy = scratch_copy(subject.model)
        copy.register_forward_hook(lambda module, args, output: _in_plain_containers(output))
        torch.export.save(exported_program(subject, copy, subject.arguments, free), path, extra_files={ENTRY: entry})
        return load(path, subject)

    frees: list[Free] = ["batch", None]
    if subject.is_detector:
        # torch.export cannot follow a resize that keeps the image's proportions, only one to a fixed size (SSD).
        frees = ["size", None] if any(getattr(each, "fixed_size", None) for each in model.modules()) else [None]
    return first_that_agrees(subject, [(save, free) for free in frees], "a torch.export program")


def load(path: Path, subject: Subject) -> Runner:
    module = torch.export.load(path).module()

    def run(tensors: Sequence[Tensor]) -> list[Tensor]:
        args, kwargs = subject.arguments(tensors)
        with torch.no_grad():
            return tensors_in(module(*args, **kwargs))

    return run


def _in_plain_containers(value: Any) -> Any:
    """A result's own class would have to be importable wherever the file is loaded."""
    if isinstance(value, Tensor) or not tensors_in(value):
        return value
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_in_plain_containers, value))
    items = value.items() if hasattr(value, "items") else vars(value).items()
    return (OrderedDict if type(value) is OrderedDict else dict)((k, _in_plain_containers(v)) for k, v in items)
