"""Timing copies of a model at other widths, on the target."""

import functools
import hashlib
import json
import os
import platform
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from prunekit.analysis import Analysis
from prunekit.cost import timing
from prunekit.errors import TraceError
from prunekit.program import Program, does_not_run
from prunekit.pruning.latency.inputs import batched
from prunekit.pruning.latency.table import Profile, Table, fit
from prunekit.pruning.latency.torch_runtime import TorchRunner
from prunekit.surgery import with_dense_shapes
from prunekit.utils.failures import raise_machine_failure
from prunekit.utils.files import write_text
from prunekit.utils.model_copies import scratch_copy, working_copy

PROFILES = 12
_METHOD = 1  # part of every cache key: raise it when a measurement comes to mean something else
_WANTED_ERROR, _TRUSTED_ERROR = 0.0025, 0.015  # as shares of the dense time
_SECONDS = 4.0  # for one ratio


class Bench:
    """One model, input and target. Use it under `isolated`, with the target's thread count set.

    A cut that has not been fine-tuned finds other objects than the final model will, and so spends another time on
    them. Post-processing is therefore left out of every ratio, and measured once, on the model as it is.
    """

    def __init__(
        self, model: nn.Module, analysis: Analysis, sample: Program, runtime: str, device: torch.device, batch_size: int
    ) -> None:
        self.analysis, self.device = analysis, device
        self.noise: timing.Spread | None = None  # of a ratio that cannot be trusted
        self._runner_type: Any = TorchRunner
        home, version = device, str(torch.__version__)
        if runtime == "onnxruntime":
            from prunekit.pruning.latency import onnx_runtime  # which imports the exporters

            self._runner_type, home, version = onnx_runtime.OnnxRunner, torch.device("cpu"), onnx_runtime.version()
        self._model = working_copy(model).to(home)
        self._weights = {layer.weight for layer in analysis.graph.layers.values()}
        try:
            sample.run(self._model)
        except Exception as error:
            raise_machine_failure(error)
            raise TraceError(f"Latency is timed in eval mode. {does_not_run(sample.input_shapes(), error)}") from error
        self._program = batched(sample, self._model, batch_size).mapped(lambda tensor: tensor.to(home))
        network, self._postprocessing = TorchRunner(self._model, self._program, self._weights, home).signature()
        tensors = [(key, x.shape, str(x.dtype), x.stride()) for key, x in self._model.named_parameters()]
        groups = [(group.name, group.size) for group in analysis.groups]
        machine = platform.node(), timing.cpu_name(), os.cpu_count(), timing.describe(device), torch.get_num_threads()
        self._key = _digest([_METHOD, runtime, version, machine, sample.input_shapes(), tensors, groups, network])

    def table(self, floors: np.ndarray, strides: np.ndarray, on_profile: Callable[[], object]) -> Table:
        def measure() -> Table:
            probes, profiles = _probes(floors, self.analysis.counts(), strides), []
            for counts in probes:
                profiles.append(self._runner(self._cut_to(counts)).profile())
                on_profile()
            return fit(self.analysis.graph, probes, profiles)

        return self._cached(["table", floors.tolist(), strides.tolist()], measure)

    def postprocessing_share(self) -> float:
        """The share of the dense model's time that is spent after its last layer."""
        return self._cached(["postprocessing", self._postprocessing], lambda: self._dense[1].postprocessing_share)

    def ratio(self, counts: np.ndarray) -> tuple[float, float]:
        """The time at `counts` over that of the model as it was built, and the latter: both less post-processing."""

        def measure() -> list[float]:
            (dense, dense_profile), pruned = self._dense, self._runner(self._cut_to(counts))
            rest, dense_rest = 1 - pruned.profile().postprocessing_share, 1 - dense_profile.postprocessing_share
            found = timing.time_ratio(pruned, dense, self.device, error=_WANTED_ERROR, seconds=_SECONDS)
            if found.error > _TRUSTED_ERROR:
                self.noise = found.spread
            return [found.spread.median * rest / dense_rest, found.seconds * dense_rest]

        widths, levels = self.analysis.split(counts)
        edits = self.analysis.sites.edits(levels) if self.analysis.sites else {}
        ratio, seconds = self._cached(["ratio", widths.tolist(), *edits.items()], measure)
        return ratio, seconds

    def _cached(self, key: list[Any], measure: Callable[[], Any]) -> Any:
        """A measurement, from disk if it is there. A file that is damaged, or cannot be written, only costs time."""
        key = [self._key, *key]
        with suppress(OSError, ValueError, TypeError, KeyError):
            entry = json.loads(_cache_file(key).read_bytes())
            if entry["digest"] == _digest([key, entry["value"]]):
                return entry["value"]
        value = measure()
        if self.noise is None:
            with suppress(OSError):
                write_text(_cache_file(key), json.dumps({"digest": _digest([key, value]), "value": value}))
        return value

    @functools.cached_property
    def _dense(self) -> tuple[Callable[[], object], Profile]:
        runner = self._runner(with_dense_shapes(scratch_copy(self._model, share_parameters=True)))
        return runner, runner.profile()

    def _runner(self, model: nn.Module) -> Any:
        return self._runner_type(model, self._program, self._weights, self.device)

    def _cut_to(self, counts: np.ndarray) -> nn.Module:
        analysis, (counts, levels) = self.analysis, self.analysis.split(counts)
        ends = zip(analysis.groups, counts, strict=True)
        units = [group.first + np.flatnonzero(analysis.alive[group.units])[count:] for group, count in ends]
        copy = scratch_copy(self._model, share_parameters=True)  # a cut replaces them, and writes into none
        replace(analysis).remove(copy, np.concatenate([np.zeros(0, int), *units]), levels=levels)
        return copy


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _cache_file(key: Any) -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    root = Path(os.environ.get("PRUNEKIT_CACHE") or caches / "prunekit")
    return Path(os.path.expanduser(root), "latency", f"{_digest(key)[:32]}.json")


def _probes(floors: np.ndarray, counts: np.ndarray, strides: np.ndarray) -> list[np.ndarray]:
    """Today's counts, and then each group at evenly spread widths, in an order of its own.

    So every layer meets many pairs of input and output widths, and one profile has a point for all the layers.
    """
    generator = np.random.default_rng(0)
    shares = (np.arange(PROFILES - 1)[:, None] + generator.random((PROFILES - 1, len(counts)))) / (PROFILES - 1)
    wanted = floors + generator.permuted(shares, axis=0) * (counts - floors)
    return [counts, *np.clip((wanted / strides).round().astype(int) * strides, floors, counts)]
