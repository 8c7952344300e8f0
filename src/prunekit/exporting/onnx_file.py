"""ONNX, as one file, checked in onnxruntime."""

import io
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from prunekit.checkpoint import ENTRY
from prunekit.errors import ExportError, warn
from prunekit.exporting import substitutes
from prunekit.exporting.agreement import Runner
from prunekit.exporting.capture import Attempt, Draft, exported_program, first_that_agrees, traced_sizes
from prunekit.exporting.free_axes import FreeAxis
from prunekit.exporting.guards import Boundaries, CheckedReads, boundaries
from prunekit.exporting.prepared import BATCH, SIZE, FlatModel, Free, PreparedModel, has_torchscript
from prunekit.exporting.result import Exported

OPSET = 18
_DEFORM_CONV_OPSET = 19


def check_installed() -> None:
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if find_spec(name) is None]:
        raise ExportError(f"An ONNX export needs {', '.join(missing)}. Run: pip install {' '.join(missing)}")


def write(prepared: PreparedModel, path: Path, entry: str, dynamic_size: bool) -> Exported:
    reads: set[str] = set()

    def save(graph: Any, ends: Boundaries) -> Draft:
        _remove_notes(graph)
        graph.metadata_props.add(key=ENTRY, value=entry)
        for axis, limit in ends.limits.items():
            _refuse_larger(graph.graph, axis, limit)
        path.write_bytes(graph.SerializeToString())
        return Draft(load(path, prepared), ends)

    def by_export(free: Free) -> Draft:
        reads.clear()
        return save(*_from_program(prepared, free))

    def by_tracing(free: Free) -> Draft:
        return save(_from_trace(prepared, free, reads), Boundaries())

    # torchvision wrote its detectors for the tracer, which alone can follow them at any image size.
    attempts: list[Attempt] = [(by_tracing, {SIZE}), (by_tracing, ()), (by_export, ())]
    if not prepared.is_detector:
        size = {SIZE} if dynamic_size else set()
        attempts = [(exporter, size | batch) for exporter in (by_export, by_tracing) for batch in ({BATCH}, set())]
    result = first_that_agrees(prepared, attempts, "ONNX", dynamic_size)
    if reads:
        warn(
            f"The model reads a tensor or a size as a Python value ({', '.join(sorted(reads))}). The file refuses an "
            "input for which that value is not the example's, with an error about an index out of bounds."
        )
    return result


def load(path: Path, prepared: PreparedModel) -> Runner:
    return runner(path.read_bytes(), prepared)


def session(content: bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads slow whatever runs next
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def runner(content: bytes, prepared: PreparedModel) -> Runner:
    loaded = session(content)
    used = {argument.name for argument in loaded.get_inputs()}

    def run(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [torch.as_tensor(array) for array in loaded.run(None, feed(prepared, tensors, used))]

    return run


def feed(prepared: PreparedModel, tensors: Sequence[Tensor], used: Collection[str]) -> dict[str, Any]:
    """The inputs by name, for onnxruntime. The exporters drop those that a model does not use."""
    return {name: tensor.numpy() for name, tensor in zip(prepared.input_names, tensors, strict=True) if name in used}


class _Exportable(FlatModel):
    """A flat model that runs with the substitutes that its free axes need, and under `reads` if it is traced."""

    def __init__(self, prepared: PreparedModel, free: Free, reads: CheckedReads | None = None) -> None:
        super().__init__(prepared)
        self.has_free_sizes, self.reads = SIZE in free, reads

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with self.reads or nullcontext(), substitutes.PoolingAtAnySize() if self.has_free_sizes else nullcontext():
            outputs = super().forward(*tensors)
        return self.reads.checked(outputs) if self.reads else outputs


def _from_program(prepared: PreparedModel, free: Free) -> tuple[Any, Boundaries]:
    program = exported_program(prepared, _Exportable(prepared, free), lambda tensors: (tuple(tensors), {}), free)
    program.example_inputs = None  # or torch 2.9 writes checks of the sizes, which its own conversion cannot run
    names: dict[str, Any] = {"input_names": prepared.input_names, "output_names": prepared.output_names}
    is_deformable = any("deform_conv2d" in str(node.target) for node in program.graph.nodes)
    opset = _DEFORM_CONV_OPSET if is_deformable else OPSET
    converted = torch.onnx.export(program, dynamo=True, opset_version=opset, verbose=False, **names)
    assert converted is not None
    graph = converted.model_proto
    _name_axes(graph.graph, prepared.free_axes(free))
    _name_nodes(graph.graph)
    return graph, boundaries(program, traced_sizes(prepared, free))  # only now: the conversion adds guards


def _name_nodes(graph: Any) -> None:
    """Name each node after its module, as the tracer does: "/model/layer1/0/conv1/Conv_12"."""
    for number, node in enumerate(graph.node):
        notes = {note.key: note.value for note in node.metadata_props}
        if scopes := re.findall(r"'(model\b[^']*)'", notes.get("pkg.torch.onnx.name_scopes", "")):
            node.name = f"/{scopes[-1].replace('.', '/')}/{node.op_type}_{number}"


def layer_path(node: Any) -> str:
    """The path of the module that a convolution or a product came from, if its weight's name or its own tells."""
    if weight := re.fullmatch(r"model\.(.+)\.weight", node.input[1]):
        return weight[1]
    return ".".join(node.name.split("/")[2:-1])


def _remove_notes(message: Any) -> None:
    """Delete the exporters' notes at every depth. They hold stack traces, with the paths of this machine."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type and field.message_type.name != "TensorProto":
            for part in [value] if hasattr(value, "ListFields") else value:
                _remove_notes(part)


def _refuse_larger(graph: Any, free: FreeAxis, limit: int) -> None:
    """Make the graph fail where an axis is longer than `limit`. ONNX has no assertion, but Gather checks its index."""
    from onnx import TensorProto, helper

    index, axis = free.positions[0]
    given, name = graph.input[index].name, f"{free.name}_must_not_exceed_{limit}"
    for node in graph.node:
        node.input[:] = [name if each == given else each for each in node.input]
    shape, size, most, is_over, over, zeros, zero, same = (f"{name}_{number}" for number in range(8))
    nodes = [
        helper.make_node("Shape", [given], [shape]),
        helper.make_node("Shape", [given], [size], start=axis, end=axis + 1),
        helper.make_node("Constant", [], [most], value_ints=[limit]),
        helper.make_node("Greater", [size, most], [is_over]),
        helper.make_node("Cast", [is_over], [over], to=TensorProto.INT64),
        helper.make_node("Constant", [], [zeros], value_ints=[0]),
        helper.make_node("Gather", [zeros, over], [zero], name=name),
        helper.make_node("Add", [shape, zero], [same]),
        helper.make_node("Reshape", [given, same], [name]),
    ]
    for position, node in enumerate(nodes):
        graph.node.insert(position, node)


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


def _from_trace(prepared: PreparedModel, free: Free, lines: set[str]) -> Any:
    """The graph by the TorchScript tracer. `lines` gets the lines of code that read a tensor as a Python value."""
    import onnx

    axes = dict(zip(prepared.input_names, prepared.free_axes(free), strict=True))
    if prepared.is_detector:
        axes |= {name: {0: "detections"} for name in prepared.output_names}
    file: Any = io.BytesIO()
    reads = CheckedReads()
    with substitutes.for_tracing():
        module: Any = _Exportable(prepared, free, reads)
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
    lines.update(reads.lines)
    return onnx.load_from_string(file.getvalue())
