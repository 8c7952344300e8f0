"""ONNX, as one file, checked in onnxruntime."""

import io
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from prunekit.checkpoint import ENTRY
from prunekit.errors import ExportError, warn
from prunekit.exporting import detectors
from prunekit.exporting.agreement import Runner
from prunekit.exporting.capture import Attempt, exported_program, first_that_agrees
from prunekit.exporting.prepared import BATCH, SIZE, FlatModel, Free, PreparedModel, has_torchscript
from prunekit.exporting.result import Exported

OPSET = 18
_DEFORM_CONV_OPSET = 19


def check_installed() -> None:
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if find_spec(name) is None]:
        raise ExportError(f"An ONNX export needs {', '.join(missing)}. Run: pip install {' '.join(missing)}")


def write(prepared: PreparedModel, path: Path, entry: str, dynamic_size: bool) -> Exported:
    fixed_branches: set[str] = set()

    def save(graph: Any) -> Runner:
        graph.metadata_props.add(key=ENTRY, value=entry)
        path.write_bytes(graph.SerializeToString())
        return load(path, prepared)

    def by_export(free: Free) -> Runner:
        fixed_branches.clear()
        return save(_from_program(prepared, free))

    def by_tracing(free: Free) -> Runner:
        return save(_from_trace(prepared, free, fixed_branches))

    # torchvision wrote its detectors for the tracer, which alone can follow them at any image size.
    attempts: list[Attempt] = [(by_tracing, {SIZE}), (by_tracing, ()), (by_export, ())]
    if not prepared.is_detector:
        size = {SIZE} if dynamic_size else set()
        attempts = [(exporter, size | batch) for exporter in (by_export, by_tracing) for batch in ({BATCH}, set())]
    result = first_that_agrees(prepared, attempts, "ONNX", dynamic_size)
    if fixed_branches:
        warn(
            f"The model reads a tensor as a Python value ({', '.join(sorted(fixed_branches))}), and the file holds the "
            "example's value. Check it on your own data, as `prunekit export --evaluate` does."
        )
    return result


def load(path: Path, prepared: PreparedModel) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session = onnxruntime.InferenceSession(path.read_bytes(), options, providers=["CPUExecutionProvider"])
    used = {argument.name for argument in session.get_inputs()}

    def run(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [torch.as_tensor(array) for array in session.run(None, feed(prepared, tensors, used))]

    return run


def feed(prepared: PreparedModel, tensors: Sequence[Tensor], used: Collection[str]) -> dict[str, Any]:
    """The exporters drop the inputs that a model does not use."""
    return {name: tensor.numpy() for name, tensor in zip(prepared.input_names, tensors, strict=True) if name in used}


def _from_program(prepared: PreparedModel, free: Free) -> Any:
    program = exported_program(prepared, FlatModel(prepared), lambda tensors: (tuple(tensors), {}), free)
    names: dict[str, Any] = {"input_names": prepared.input_names, "output_names": prepared.output_names}
    is_deformable = any("deform_conv2d" in str(node.target) for node in program.graph.nodes)
    opset = _DEFORM_CONV_OPSET if is_deformable else OPSET
    converted = torch.onnx.export(program, dynamo=True, opset_version=opset, verbose=False, **names)
    assert converted is not None
    graph = converted.model_proto
    _name_axes(graph.graph, prepared.free_axes(free))
    for node in graph.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    return graph


def _name_axes(graph: Any, free_axes: Sequence[Mapping[int, str]]) -> None:
    """Put our names for the exporter's symbols, also inside expressions. torch 2.9 has no `rename_axes`."""
    names: dict[str, str] = {}
    for value, axes in zip(graph.input, free_axes, strict=False):
        for axis, name in axes.items():
            names.setdefault(value.type.tensor_type.shape.dim[axis].dim_param, name)
    for value in (*graph.input, *graph.output, *graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if symbol := dim.dim_param:
                dim.dim_param = names.get(symbol) or re.sub(r"\w+", lambda word: names.get(word[0], word[0]), symbol)


def _from_trace(prepared: PreparedModel, free: Free, fixed_branches: set[str]) -> Any:
    import onnx

    axes = dict(zip(prepared.input_names, prepared.free_axes(free), strict=True))
    if prepared.is_detector:
        axes |= {name: {0: "detections"} for name in prepared.output_names}
    file: Any = io.BytesIO()
    with warnings.catch_warnings(record=True) as caught, detectors.for_tracing():
        warnings.simplefilter("always", torch.jit.TracerWarning)
        module: Any = FlatModel(prepared)
        example = tuple(tensor.clone() for tensor in prepared.example)
        if has_torchscript(module):  # the exporter's own tracer cannot enter it
            module = torch.jit.trace(module, example, check_trace=False)
        torch.onnx.export(
            module,
            example,
            file,
            dynamo=False,
            opset_version=OPSET,
            input_names=prepared.input_names,
            output_names=prepared.output_names,
            dynamic_axes=axes,
        )
    for warning in caught:
        place = Path(warning.filename)
        if "Converting a tensor to" in str(warning.message) and {"torch", "torchvision"}.isdisjoint(place.parts):
            fixed_branches.add(f"{place.name}:{warning.lineno}")
    return onnx.load_from_string(file.getvalue())
