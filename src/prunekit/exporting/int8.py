"""Static INT8 quantisation of an ONNX file, by onnxruntime."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from torch import Tensor

from prunekit.errors import ConfigError, ExportError, warn
from prunekit.exporting import onnx_file
from prunekit.exporting.capture import silenced
from prunekit.exporting.int8_error import error_and_agreement
from prunekit.exporting.prepared import PreparedModel
from prunekit.exporting.result import Exported, Quantized
from prunekit.utils.isolation import forked_rng
from prunekit.utils.nested import items_of, tensors_in

_LAYERS = {"Conv", "Gemm", "MatMul"}
_ACTIVATIONS = {"Relu", "Clip"}
# Ops with INT8 kernels, which spare two layers the way through float.
_LINKS = {*_ACTIVATIONS, "Add", "Concat", "MaxPool", "AveragePool", "GlobalAveragePool", "Resize"}
_COMPARED_SAMPLES = 64
_MOST_ERROR, _LEAST_AGREEMENT = 0.25, 0.8  # beyond these, the user is warned

Call = list[Tensor]


def quantize(prepared: PreparedModel, path: Path, exported: Exported, batches: Iterable[Any]) -> Quantized:
    """Replace the float file at `path`. `batches` is read once."""
    samples = 0

    def calls() -> Iterator[Call]:
        nonlocal samples
        for number, batch in enumerate([batches] if isinstance(batches, Tensor) else batches):
            for call in _calls_of(prepared, exported, batch, number):
                samples += prepared.count_samples(call)
                yield call

    with forked_rng(), tempfile.TemporaryDirectory(prefix="prunekit-") as folder:
        stream, compared = calls(), []
        while samples < _COMPARED_SAMPLES and (more := list(islice(stream, 1))):
            compared += more
        if not compared:
            raise ConfigError("int8 holds no batch. Give a few batches of training images, prepared as in deployment.")
        in_float = list(map(onnx_file.load(path, prepared), compared))
        with _explaining_failure():
            layers = _rewrite(path, Path(folder, "folded.onnx"), prepared, chain(compared, stream))
            run = onnx_file.load(path, prepared)
            in_int8 = list(map(run, compared))
            run([tensor * 0 if tensor.is_floating_point() else tensor for tensor in prepared.example])  # no objects
    result = Quantized(samples, layers, *error_and_agreement(prepared, in_int8, in_float))
    if not (result.error <= _MOST_ERROR and (result.agreement is None or result.agreement >= _LEAST_AGREEMENT)):
        warn(f"INT8 changes this model a lot: {describe(result)} Score the file before you use it, or leave int8 out.")
    return result


def describe(result: Quantized) -> str:
    same = "" if result.agreement is None else f", and {result.agreement:.1%} of its predictions are the same"
    return f"its outputs are {result.error:.1%} from the float file's (RMS){same}."


@contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith("onnx"):
            raise
        raise ExportError(f"onnxruntime cannot run this model in INT8: {error}. Leave int8 out.") from error


def _calls_of(prepared: PreparedModel, exported: Exported, batch: Any, number: int) -> list[Call]:
    """A batch may be the input itself, or a loader's `(input, target)` or dict, of which the rest is left out."""
    readings = [batch]
    if isinstance(batch, Mapping) and prepared.keywords and batch.keys() >= set(prepared.keywords):
        readings = [[batch[name] for name in prepared.keywords]]
    elif isinstance(batch, list | tuple | Mapping):
        readings.append(list(items_of(batch).values())[: prepared.positionals])
    for reading in readings:
        tensors = tensors_in(reading)
        if calls := prepared.split_into_calls(exported.inputs, tensors):
            if not all(tensor.isfinite().all() for tensor in tensors):
                raise ConfigError(f"Batch {number} of int8 holds NaN or infinity, so it gives no range. Leave it out.")
            if any(t.is_floating_point() != u.is_floating_point() for t, u in zip(tensors, calls[0], strict=False)):
                raise ConfigError(
                    f"Batch {number} of int8 holds {tensors[0].dtype} values, unlike the example. "
                    "Prepare the batches as the model gets them."
                )
            return calls
    raise ConfigError(
        f"Batch {number} of int8 holds tensors of shape {[list(t.shape) for t in tensors_in(batch)][:4]}, but the file "
        f"takes {list(exported.inputs.values())}. Give a list of batches that are each like example_input."
    )


def _rewrite(path: Path, scratch: Path, prepared: PreparedModel, calls: Iterator[Call]) -> int:
    """Returns how many layers were quantised."""
    import onnx
    from onnxruntime import quantization

    metadata = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    with silenced():
        # Folds BatchNorm into the convolutions. The symbolic pass cannot follow NMS, and only finds sizes.
        quantization.quant_pre_process(str(path), str(scratch), skip_symbolic_shape=True)
    model = onnx.load(scratch)
    for number, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{number}"  # the exporters leave some names empty
    onnx.save(model, scratch)
    nodes = _nodes_to_quantize(model.graph)
    if not nodes:
        raise ExportError("The model has no convolution or linear layer to quantise. Leave int8 out.")
    used = {value.name for value in model.graph.input}
    feeds = (onnx_file.feed(prepared, call, used) for call in calls)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(feeds, None)

    with silenced():
        quantization.quantize_static(
            str(scratch),
            str(path),
            Reader(),
            op_types_to_quantize=sorted({node.op_type for node in nodes}),
            nodes_to_quantize=[node.name for node in nodes],
            per_channel=True,
            # Weights of 7 bits: with 8, sums overflow on x86 processors without VNNI, wherever the file was made.
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
        )
    model = onnx.load(path)
    # Told these shapes, onnxruntime fuses a detector's reshapes in a way that fails where it finds no box.
    del model.graph.value_info[:]
    onnx.helper.set_model_props(model, metadata)
    path.write_bytes(model.SerializeToString())
    return sum(node.op_type in _LAYERS for node in nodes)


def _nodes_to_quantize(graph: Any) -> list[Any]:
    """The layers with weights, and the links that lead from one to another.

    Everything else stays in float: attention, norms, and whatever precedes or follows the network, such as box
    decoding and NMS, where 256 values are far too few.
    """
    weights = {tensor.name for tensor in graph.initializer}
    layers = {node.name for node in graph.node if node.op_type in _LAYERS and node.input[1] in weights}
    from_layers: set[str] = set()
    for node in graph.node:
        if node.name in layers or (node.op_type in _LINKS and not from_layers.isdisjoint(node.input)):
            from_layers.update(node.output)
    chosen, to_layers = [], set()
    for node in reversed(graph.node):
        is_link = node.output[0] in from_layers and node.output[0] in to_layers and weights.isdisjoint(_data(node))
        if node.name in layers or is_link:
            to_layers.update(node.input)
            chosen.append(node)
    made = {node.output[0] for node in chosen}
    return chosen + [node for node in graph.node if node.op_type in _ACTIVATIONS and node.input[0] in made]


def _data(node: Any) -> Sequence[str]:
    """The inputs that are values, not settings such as bounds or scales."""
    return node.input if node.op_type in ("Add", "Concat") else node.input[:1]
