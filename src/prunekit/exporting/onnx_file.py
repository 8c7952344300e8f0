"""ONNX, as one file, checked in onnxruntime."""

import io
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prunekit.checkpoint import ENTRY
from prunekit.errors import ExportError, warn
from prunekit.exporting import detectors
from prunekit.exporting.agreement import Runner
from prunekit.exporting.capture import Way, exported_program, first_that_agrees
from prunekit.exporting.subject import Exported, Flat, Free, Subject, has_torchscript, metadata

OPSET = 18


def write(model: nn.Module, example_input: Any, path: Path, classes: Sequence[str] | None) -> Exported:
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if find_spec(name) is None]:
        raise ExportError(f"An ONNX export needs {', '.join(missing)}. Run: pip install 'prunekit[onnx]'")
    subject = Subject(model, example_input)
    entry = metadata(model, example_input, classes)
    fixed_branches: set[str] = set()

    def save(graph: Any) -> Runner:
        graph.metadata_props.add(key=ENTRY, value=entry)
        path.write_bytes(graph.SerializeToString())
        return load(path, subject)

    def by_export(free: Free) -> Runner:
        fixed_branches.clear()
        return save(_from_program(subject, free))

    def by_tracing(free: Free) -> Runner:
        return save(_from_trace(subject, free, fixed_branches))

    # torchvision wrote its detectors for the tracer, which alone can follow them at any image size.
    ways: list[Way] = [(by_tracing, "size"), (by_tracing, None), (by_export, None)]
    if not subject.is_detector:
        ways = [(by_export, "batch"), (by_export, None), (by_tracing, "batch"), (by_tracing, None)]
    result = first_that_agrees(subject, ways, "ONNX")
    if fixed_branches:
        warn(
            f"The model reads a tensor as a Python value ({', '.join(sorted(fixed_branches))}), and the file holds the "
            "example's value. Check it on your own data, as `prunekit export --evaluate` does."
        )
    return result


def load(path: Path, subject: Subject) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session = onnxruntime.InferenceSession(path.read_bytes(), options, providers=["CPUExecutionProvider"])
    used = {argument.name for argument in session.get_inputs()}

    def run(tensors: Sequence[Tensor]) -> list[Tensor]:
        feed = {name: t.numpy() for name, t in zip(subject.input_names, tensors, strict=True) if name in used}
        return [torch.as_tensor(array) for array in session.run(None, feed)]

    return run


def _from_program(subject: Subject, free: Free) -> Any:
    program = exported_program(subject, Flat(subject), lambda tensors: (tuple(tensors), {}), free)
    names: dict[str, Any] = {"input_names": subject.input_names, "output_names": subject.output_names}
    converted = torch.onnx.export(program, dynamo=True, opset_version=OPSET, verbose=False, **names)
    assert converted is not None
    for value, axes in zip(converted.model.graph.inputs, subject.free_axes(free), strict=False):
        converted.rename_axes({str(value.shape[axis]): name for axis, name in axes.items() if value.shape})
    graph = converted.model_proto
    for node in graph.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    return graph


def _from_trace(subject: Subject, free: Free, fixed_branches: set[str]) -> Any:
    import onnx

    axes = dict(zip(subject.input_names, subject.free_axes(free), strict=True))
    if subject.is_detector:
        axes |= {name: {0: "detections"} for name in subject.output_names}
    file: Any = io.BytesIO()
    with warnings.catch_warnings(record=True) as caught, detectors.for_tracing():
        warnings.simplefilter("always", torch.jit.TracerWarning)
        module: Any = Flat(subject)
        example = tuple(tensor.clone() for tensor in subject.example)
        if has_torchscript(module):  # the exporter's own tracer cannot enter it
            module = torch.jit.trace(module, example, check_trace=False)
        torch.onnx.export(
            module,
            example,
            file,
            dynamo=False,
            opset_version=OPSET,
            input_names=subject.input_names,
            output_names=subject.output_names,
            dynamic_axes=axes,
        )
    for warning in caught:
        place = Path(warning.filename)
        if "Converting a tensor to" in str(warning.message) and {"torch", "torchvision"}.isdisjoint(place.parts):
            fixed_branches.add(f"{place.name}:{warning.lineno}")
    return onnx.load_from_string(file.getvalue())
