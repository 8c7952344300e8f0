"""torch.export's format. The loaded module is called as the model is."""

import io
import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from prunekit.checkpoint import ENTRY
from prunekit.errors import ExportError
from prunekit.exporting.agreement import Runner
from prunekit.exporting.capture import Draft, exported_program, first_that_agrees, traced_sizes
from prunekit.exporting.guards import boundaries
from prunekit.exporting.prepared import BATCH, SIZE, Free, PreparedModel, has_torchscript
from prunekit.exporting.result import Exported
from prunekit.utils.failures import suppress_model_errors
from prunekit.utils.model_copies import scratch_copy
from prunekit.utils.nested import tensors_in
from prunekit.utils.torch_compat import size_guards

_ONE_SIZE_LEFT_OUT = re.compile(r" != (?![01]$)")  # torch.export's own short cuts, for 0 and 1, are not checked


def write(prepared: PreparedModel, path: Path, entry: str, dynamic_size: bool) -> Exported:
    if has_torchscript(prepared.model):
        raise ExportError("torch.export cannot follow this model's TorchScript. Export it unscripted, or as .onnx.")

    def save(free: Free) -> Draft:
        copy = scratch_copy(prepared.model)
        copy.register_forward_hook(lambda module, args, output: _in_plain_containers(output))
        program, content = exported_program(prepared, copy, prepared.arguments, free), io.BytesIO()
        for graph in program.graph_module.modules():
            if isinstance(graph, torch.fx.GraphModule):
                for node in graph.graph.nodes:
                    node.meta.pop("stack_trace", None)  # it holds the paths of this machine
        if SIZE in free and not _takes_example(program, prepared):
            # Code may have a short cut for its usual size. The checks show whether the graph gives the same there.
            size_guards(program)[:] = [code for code in size_guards(program) if not _ONE_SIZE_LEFT_OUT.search(code)]
        torch.export.save(program, content, extra_files={ENTRY: entry})
        path.write_bytes(content.getbuffer())  # torch's own writer does not raise OSError on a full disk
        ends = boundaries(program, traced_sizes(prepared, free))
        # The checks of sizes are a hook, which `forward` passes by.
        return Draft(load(path, prepared), ends, _runner(program.module(check_guards=False).forward, prepared))

    frees: list[Free] = [{BATCH, SIZE}, {SIZE}] if dynamic_size else [{BATCH}, ()]
    if prepared.is_detector:
        # torch.export cannot follow a resize that keeps the image's proportions, only one to a fixed size (SSD).
        can_be_free = any(getattr(each, "fixed_size", None) for each in prepared.model.modules())
        frees = [{SIZE}, ()] if can_be_free or dynamic_size else [()]
    return first_that_agrees(prepared, [(save, free) for free in frees], "a torch.export program", dynamic_size)


def load(path: Path, prepared: PreparedModel) -> Runner:
    return _runner(torch.export.load(path).module(), prepared)


def _takes_example(program: torch.export.ExportedProgram, prepared: PreparedModel) -> bool:
    with suppress_model_errors():
        _runner(program.module(), prepared)([tensor.clone() for tensor in prepared.example])
        return True
    return False


def _runner(module: Callable[..., Any], prepared: PreparedModel) -> Runner:
    def run(tensors: Sequence[Tensor]) -> list[Tensor]:
        args, kwargs = prepared.arguments(tensors)
        with torch.no_grad():
            return tensors_in(module(*args, **kwargs))

    return run


def _in_plain_containers(value: Any) -> Any:
    """`value` in tuples, lists and dicts. Its own class would have to be importable where the file is loaded."""
    if isinstance(value, Tensor) or not tensors_in(value):
        return value
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_in_plain_containers, value))
    items = value.items() if hasattr(value, "items") else vars(value).items()
    return (OrderedDict if type(value) is OrderedDict else dict)((k, _in_plain_containers(v)) for k, v in items)
