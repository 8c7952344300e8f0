"""Running and profiling a model in onnxruntime."""

import functools
import json
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from prunekit.errors import ConfigError
from prunekit.exporting import export, onnx_file
from prunekit.exporting.prepared import BATCH, SIZE, FlatModel, PreparedModel, has_torchscript
from prunekit.program import Program
from prunekit.pruning.latency.table import PROFILED_RUNS, Profile, TimedOp, profile_of
from prunekit.pruning.latency.torch_runtime import TorchRunner
from prunekit.surgery.tensors import named_tensors
from prunekit.utils.failures import raise_machine_failure
from prunekit.utils.model_copies import scratch_copy

_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
_PRODUCTS = ("Conv", "Gemm", "MatMul", "Attention", "LSTM", "GRU", "RNN")
_CONTROL_FLOW = ("If", "Loop", "Scan")  # the nodes inside them are listed too


class _Node(NamedTuple):
    position: int
    layer: str | None  # the key of the last weight that was read


def version() -> str:
    onnx_file.check_installed()
    import onnxruntime

    return str(onnxruntime.__version__)


def _session(source: bytes, options: Any, device: torch.device) -> Any:
    import onnxruntime

    name = _PROVIDERS.get(device.type)
    if name in onnxruntime.get_available_providers():
        settings = {"device_id": device.index or 0} if device.type == "cuda" else {}
        session = onnxruntime.InferenceSession(source, options, providers=[(name, settings)])
        if name in session.get_providers():  # it falls back on the CPU where a library is missing
            return session
    fix = "Install onnxruntime-gpu, or use" if device.type == "cuda" else "Use"
    raise ConfigError(f"This onnxruntime cannot run on {device}. {fix} Latency(device='cpu').")


class OnnxRunner:
    """As `TorchRunner`, for a model on the CPU that is to run on `device`."""

    def __init__(self, model: nn.Module, program: Program, weights: Collection[str], device: torch.device) -> None:
        self.model, self.program, self.weights, self.device = model, program, weights, device
        self._network = _Network(model, program)
        self._prepared = PreparedModel(self._network, tuple(self._network.inputs))

    def __call__(self) -> None:
        session, feed, _ = self._loaded
        session.run(None, feed)

    def profile(self) -> Profile:
        """onnxruntime's profile. It is torch's where that names no layers, and on a GPU, where it times launches."""
        if self.device.type == "cpu" and self._traced is not None:
            return self._loaded[2]
        model = scratch_copy(self.model).to(self.device)
        return TorchRunner(model, self.program, self.weights, self.device).profile()

    @functools.cached_property
    def _traced(self) -> Any:
        """The traced ONNX model, or None. Tracing is faster than torch.export, and keeps the weights' names."""
        import onnx

        prepared, module = self._prepared, FlatModel(self._prepared)
        axes = prepared.free_axes({SIZE} if prepared.is_detector else {BATCH})  # as in the file that `export` writes
        example = tuple(tensor.clone() for tensor in prepared.example)
        with tempfile.TemporaryDirectory(prefix="prunekit-") as folder:
            try:
                with torch.enable_grad():  # or attention takes a fused kernel that has no ONNX form
                    torch.onnx.export(
                        torch.jit.trace(module, example, check_trace=False) if has_torchscript(module) else module,
                        example,
                        path := str(Path(folder, "model.onnx")),
                        dynamo=False,
                        opset_version=onnx_file.OPSET,
                        do_constant_folding=False,
                        input_names=prepared.input_names,
                        dynamic_axes=dict(zip(prepared.input_names, axes, strict=True)),
                    )
                return onnx.load(path)
            except Exception as error:
                raise_machine_failure(error)
                return None

    @functools.cached_property
    def _loaded(self) -> tuple[Any, dict[str, Any], Profile]:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
        # An idle session's threads would spin through the other one's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        with tempfile.TemporaryDirectory(prefix="prunekit-") as folder:
            options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
            if self._traced is None:
                export(self._network, tuple(self._network.inputs), path := Path(folder, "model.onnx"))
            source = path.read_bytes() if self._traced is None else self._traced.SerializeToString()
            session = _session(source, options, self.device)
            feed = onnx_file.feed(
                self._prepared, self._prepared.example, {given.name for given in session.get_inputs()}
            )
            for _ in range(1 + PROFILED_RUNS):
                session.run(None, feed)
            events = json.loads(Path(session.end_profiling()).read_bytes())
        return session, feed, profile_of(_timed_ops(events, self._nodes())[1:])

    def _nodes(self) -> dict[str, _Node]:
        """The traced model's nodes, by their names and those of their results."""
        if self._traced is None:
            return {}
        slots = named_tensors(self._prepared.model.get_submodule("model"))
        keys = {id(slot.tensor): key for key, slot in slots.items() if key in self.weights}
        constants = {f"model.model.{key}": keys.get(id(slot.tensor)) for key, slot in slots.items()}
        nodes: dict[str, _Node] = {}
        layer = None
        for position, node in enumerate(self._traced.graph.node):
            weight = next(filter(None, map(constants.get, node.input)), None)
            if all(name in constants for name in node.input):
                constants |= dict.fromkeys(node.output, weight)
            else:
                layer = weight or layer
                nodes |= dict.fromkeys((node.name, *node.output), _Node(position, layer))
        return nodes


def _timed_ops(events: Sequence[Any], nodes: Mapping[str, _Node]) -> list[list[TimedOp]]:
    """Each run in onnxruntime's profile, with its ops in the order of the model's code."""
    ops: list[tuple[int, TimedOp]] = []
    runs, node = [], _Node(0, None)
    for event in events:
        kind = event["args"].get("op_name", "")
        if event["name"] == "model_run":
            runs.append([op for _, op in sorted(ops, key=lambda pair: pair[0])])
            ops, node = [], _Node(0, None)
        elif event["name"].endswith("_kernel_time") and kind not in _CONTROL_FLOW:
            # A fused node adds to the name of one of its parts. One that onnxruntime inserts goes with the last.
            name = event["name"].removeprefix("fused ")
            node = next((nodes[name[:end]] for end in range(len(name), 0, -1) if name[:end] in nodes), node)
            is_product = any(word in kind for word in _PRODUCTS)
            ops.append((node.position, TimedOp(node.layer if is_product else None, is_product, event["dur"] / 1e6)))
    return runs


class _Network(nn.Module):
    """A program as a function of its tensors."""

    def __init__(self, model: nn.Module, program: Program) -> None:
        super().__init__()
        self.model, self.program = model, program
        self.inputs = program.tensors()

    def forward(self, *tensors: Tensor) -> Any:
        supply = iter(tensors)
        return self.program.mapped(lambda _: next(supply)).run(self.model)
