"""Quantising any set of an ONNX graph's layers, with ranges that are measured once."""

import copy
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from prunekit.errors import ExportError
from prunekit.exporting import onnx_file
from prunekit.exporting.capture import silenced

_LAYERS = {"Conv", "Gemm", "MatMul"}
_ACTIVATIONS = {"Relu", "Clip"}
_JOINS = {"Add", "Concat"}
# Ops with INT8 kernels, which spare two layers the way through float.
_LINKS = {*_ACTIVATIONS, *_JOINS, "MaxPool", "AveragePool", "GlobalAveragePool", "Resize"}
_LEVELS = 255
# Weights of 7 bits: with 8, sums overflow on x86 processors without VNNI, wherever the file was made.
_REDUCE_RANGE = True


class Histogram:
    """The values of one tensor, counted by their leading bits, so that the range need not be known beforehand."""

    _SHIFT = 18  # leaves the sign, the exponent and five bits: bins about 2% wide

    def __init__(self) -> None:
        self.least = self.most = 0.0  # a quantised range always holds zero
        self._counts = np.zeros(2 ** (32 - self._SHIFT), np.int64)

    def add(self, values: np.ndarray) -> None:
        values = values[np.isfinite(values) & (values != 0)]  # zero is exact in any range
        self.least, self.most = float(values.min(initial=self.least)), float(values.max(initial=self.most))
        self._counts += np.bincount(values.view(np.uint32) >> self._SHIFT, minlength=len(self._counts))

    def best_range(self) -> tuple[float, float]:
        """The range with the least squared error, from rounding within it and from clipping beyond it."""
        (bins,) = self._counts.nonzero()
        centres = ((bins << self._SHIFT) + (1 << self._SHIFT - 1)).astype(np.uint32).view(np.float32)
        values, counts = centres.astype(np.float64).clip(self.least, self.most), self._counts[bins]
        shares = np.geomspace(1, 0.05, 100)
        lows, highs = self.least * shares, self.most * shares
        below, above = (lows[:, None] - values).clip(0) ** 2 @ counts, (values - highs[:, None]).clip(0) ** 2 @ counts
        rounding = ((highs - lows[:, None]) / _LEVELS) ** 2 / 12 * counts.sum()
        low, high = np.unravel_index((below[:, None] + above + rounding).argmin(), rounding.shape)
        return float(lows[low]), float(highs[high])


class Quantizer:
    """A float graph, from which `quantized` makes INT8 ones once `calibrate` has run.

    Attributes:
        layers: The convolutions and linear layers, in order: each one's node, and what to call it.
    """

    def __init__(self, path: Path) -> None:
        import onnx
        from onnxruntime import quantization

        original = onnx.load(path)
        self._metadata = {entry.key: entry.value for entry in original.metadata_props}
        with silenced(), tempfile.TemporaryDirectory(prefix="prunekit-") as folder:
            # Folds BatchNorm into the convolutions. The symbolic pass cannot follow NMS, and only finds sizes.
            quantization.quant_pre_process(str(path), folded := f"{folder}/folded.onnx", skip_symbolic_shape=True)
            self._model = onnx.load(folded)
        weights, self.layers = {tensor.name for tensor in self._model.graph.initializer}, {}
        for number, node in enumerate(self._model.graph.node):
            name = f"{node.op_type}_{number}"  # the exporters leave some names empty
            if node.op_type in _LAYERS and node.input[1] in weights:
                self.layers[name] = onnx_file.layer_path(node) or name
            node.name = name
        if not self.layers:
            raise ExportError("The model has no convolution or linear layer to quantise. Leave int8 out.")
        self.inputs = {value.name for value in self._model.graph.input}
        self._full: dict[str, tuple[float, float]] = {}
        self._clipped: dict[str, tuple[float, float]] = {}
        self._biases: dict[str, np.ndarray] = {}  # of each layer, once it is in INT8

    def calibrate(self, feeds: Iterable[Mapping[str, np.ndarray]]) -> None:
        import onnx

        nodes, watched = self._nodes(self.layers), copy.deepcopy(self._model)
        weights = {tensor.name for tensor in watched.graph.initializer}
        is_float = {
            value.name: value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
            for value in (*watched.graph.value_info, *watched.graph.input, *watched.graph.output)
        }
        touched = {name for node in nodes for name in (*_data(node), node.output[0])}
        histograms = {name: Histogram() for name in sorted(touched - weights) if is_float.get(name, True)}
        del watched.graph.output[:], watched.graph.value_info[:]
        watched.graph.output.extend(onnx.ValueInfoProto(name=name) for name in histograms)
        session = onnx_file.session(watched.SerializeToString())
        biased = [node for node in nodes if _has_plain_bias(node, weights)]
        sums: dict[str, Any] = {node.input[0]: 0.0 for node in biased if node.input[0] in histograms}
        counts = dict.fromkeys(sums, 0)
        for feed in feeds:
            for name, values in zip(histograms, session.run(None, feed), strict=True):
                histograms[name].add(values)
                if name in sums:
                    sums[name] += values.sum((0, *range(2, values.ndim))).astype(np.float64)
                    counts[name] += values.size // values.shape[1]
        arrays = {tensor.name: tensor for tensor in watched.graph.initializer}
        for node in biased:
            if counts.get(given := node.input[0]):
                weight, bias = (onnx.numpy_helper.to_array(arrays[name]) for name in node.input[1:])
                self._biases[node.name] = (bias + _lost_by_rounding(weight, sums[given] / counts[given])).astype("f")
        self._full = {name: (histogram.least, histogram.most) for name, histogram in histograms.items()}
        # What the last layers give is not clipped, since its extremes are the predictions.
        hidden = self._upstream_of_layers()
        self._clipped = self._full | {name: each.best_range() for name, each in histograms.items() if name in hidden}

    def quantized(self, layers: Collection[str], *, clip: bool) -> bytes:
        """The file with these layers in INT8. With `clip` a range may leave out rare extremes, for finer steps."""
        import onnx
        from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
        from onnxruntime.quantization.calibrate import TensorsData

        nodes, model = self._nodes(layers), copy.deepcopy(self._model)
        for node in model.graph.node:
            if node.name in layers and node.name in self._biases:
                node.input[2] = f"{node.name}_bias"  # a new name, since layers may share the old one
                model.graph.initializer.append(onnx.numpy_helper.from_array(self._biases[node.name], node.input[2]))
        ranges = {name: tuple(map(np.float32, ends)) for name, ends in (self._clipped if clip else self._full).items()}
        with silenced():
            quantizer = QDQQuantizer(
                model,
                per_channel=True,
                reduce_range=_REDUCE_RANGE,
                weight_qType=QuantType.QInt8,
                activation_qType=QuantType.QUInt8,
                tensors_range=TensorsData(CalibrationMethod.MinMax, ranges),
                nodes_to_quantize=[node.name for node in nodes],
                nodes_to_exclude=[],
                op_types_to_quantize=sorted({node.op_type for node in nodes}),
                extra_options={},
            )
            model = quantizer.quantize_model()
        # Told these shapes, onnxruntime fuses a detector's reshapes in a way that fails where it finds no box.
        del model.graph.value_info[:]
        onnx.helper.set_model_props(model, self._metadata)
        return model.SerializeToString()

    def with_readers(self, in_float: Collection[str]) -> set[str]:
        """These layers, and what reads any that lies between INT8 tensors: onnxruntime would quantise it crudely."""
        nodes, found = self._model.graph.node, set(in_float)
        rounded = {name for node in self._nodes(self.layers.keys() - found) for name in (*node.input, *node.output)}
        given = {node.output[0] for node in nodes if node.name in found and node.input[0] in rounded}
        given |= {node.output[0] for node in nodes if node.op_type in _ACTIVATIONS and node.input[0] in given}
        return found | {node.name for node in nodes if node.name in self.layers and node.input[0] in given}

    def _upstream_of_layers(self) -> set[str]:
        found: set[str] = set()
        for node in reversed(self._model.graph.node):
            if node.name in self.layers or not found.isdisjoint(node.output):
                found.update(node.input)
        return found

    def _nodes(self, layers: Collection[str]) -> list[Any]:
        """These layers, and the links that lead from one to another.

        Everything else stays in float: attention, norms, and whatever precedes or follows the network, such as box
        decoding and NMS, where 256 values are far too few.
        """
        graph = self._model.graph
        weights = {tensor.name for tensor in graph.initializer}
        in_float = [node for node in graph.node if node.name in self.layers and node.name not in layers]
        unrounded = {name for node in in_float for name in (node.input[0], node.output[0])}
        from_int8: set[str] = set()
        for node in graph.node:
            if node.op_type in _LINKS and not unrounded.isdisjoint(node.input):
                if node.op_type not in _JOINS:
                    unrounded.update(node.output)
            elif node.name in layers or (node.op_type in _LINKS and not from_int8.isdisjoint(node.input)):
                from_int8.update(node.output)
        chosen, to_int8 = [], set()
        for node in reversed(graph.node):
            is_link = node.output[0] in from_int8 and node.output[0] in to_int8 and weights.isdisjoint(_data(node))
            if node.name in layers or is_link:
                to_int8.update(node.input)
                chosen.append(node)
        made = {node.output[0] for node in chosen}
        return chosen + [node for node in graph.node if node.op_type in _ACTIVATIONS and node.input[0] in made]


def _has_plain_bias(node: Any, weights: Collection[str]) -> bool:
    """Whether `node` has a constant bias, channels on axis 1 of its input, and a row of weights for each output."""
    settings = {each.name: each.i or each.f for each in node.attribute}
    defaults = {"transB": 1, "transA": 0, "alpha": 1, "beta": 1}
    is_linear = node.op_type == "Gemm" and "transB" in settings and defaults | settings == defaults
    return (node.op_type == "Conv" or is_linear) and len(node.input) == 3 and all(n in weights for n in node.input[1:])


def _lost_by_rounding(weight: np.ndarray, input_means: np.ndarray) -> np.ndarray:
    """How much the mean of each output channel falls once its weights are rounded. The bias can make up for that."""
    from onnx import TensorProto
    from onnxruntime.quantization.quant_utils import get_qmin_qmax_for_qType

    kernels = weight.reshape(*weight.shape[:2], -1)
    largest = get_qmin_qmax_for_qType(TensorProto.INT8, _REDUCE_RANGE, symmetric=True)[1]
    steps = np.abs(kernels).max((1, 2), keepdims=True).clip(1e-30) / largest
    lost = (kernels - np.round(kernels / steps) * steps).sum(2)
    by_group = input_means.reshape(-1, 1, weight.shape[1])
    return (lost.reshape(len(by_group), -1, weight.shape[1]) * by_group).sum(2).ravel()


def _data(node: Any) -> Sequence[str]:
    """The inputs that are values, not settings such as bounds or scales."""
    return node.input if node.op_type in _JOINS else node.input[:1]
