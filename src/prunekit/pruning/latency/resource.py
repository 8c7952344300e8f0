"""The `Latency` resource: a table of the layers' times, held to timings of whole models."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import nn

from prunekit.analysis import Analysis
from prunekit.cost.widths import RESOURCES
from prunekit.errors import ConfigError, TraceError, warn
from prunekit.graph.reasons import RISK
from prunekit.program import Program
from prunekit.pruning.budget import Budget
from prunekit.pruning.latency import inputs
from prunekit.pruning.latency.bench import PROFILES, Bench
from prunekit.pruning.latency.table import seconds_by
from prunekit.pruning.resources import CostFunction, Resource
from prunekit.surgery.edits import edits_of
from prunekit.surgery.origins import origins
from prunekit.utils.failures import suppress_model_errors
from prunekit.utils.isolation import isolated
from prunekit.utils.model_copies import working_copy
from prunekit.utils.options import check_choice, check_whole, plain_number
from prunekit.utils.progress import Progress

RUNTIMES = ("torch", "onnxruntime")
_LOWEST = 0.94  # a model that takes less than this share of its budget is given channels back
_LEAST_MISS = 1.02  # a model over its budget counts as this far over, so that the next is not just as close
_PATIENCE = 4  # after this many timings for one budget, any model that meets it will do
_MOST_TIMINGS = 8
_POWERS = 0.02, 4.0  # of the table's saving beyond width, between which a timing may put the real one


class Latency(Resource):
    """The time of one inference, as measured on this machine. With it, `keep=0.5` is twice as fast.

    >>> prune(model, example_input, keep=0.5, resource=Latency("onnxruntime", threads=4))  # doctest: +SKIP

    Args:
        runtime: "torch", or "onnxruntime".
        device: Where the model is to run. By default the model's own device in torch, and the CPU in onnxruntime.
        batch_size: How many samples one inference takes.
        threads: How many CPU threads it may use. By default, as many as torch does.
    """

    name, prices_sites = "latency", True

    def __init__(
        self,
        runtime: str = "torch",
        device: str | torch.device | None = None,
        batch_size: int = 1,
        threads: int | None = None,
    ) -> None:
        check_choice("runtime", runtime, RUNTIMES)
        check_whole("batch_size", batch_size, least=1)
        check_whole("threads", threads, least=1, optional=True)
        try:
            self.device = None if device is None else str(torch.device(device))
        except (RuntimeError, TypeError) as error:
            raise ConfigError(f"device={device!r} is not a device. Write it as 'cpu', 'cuda' or 'cuda:1'.") from error
        self.runtime, self.batch_size, self.threads = runtime, plain_number(batch_size), plain_number(threads)

    def __repr__(self) -> str:
        return f"Latency({', '.join(f'{name}={value!r}' for name, value in self._options().items())})"

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("runtime", "device", "batch_size", "threads")}

    def can_reuse(self, measurements: Any) -> bool:
        return bool(measurements["options"] == self._options())

    def measure(self, model: nn.Module, analysis: Analysis, *, progress: bool, budget: Budget | None = None) -> Any:
        budget = budget or Budget()
        floors, counts = _floors(analysis, budget), analysis.counts()
        strides = np.array([group.stride(budget.round_to) for group in analysis.groups], int)
        bar = Progress(progress, "Measuring latency", PROFILES + 1)
        with bar, self._bench(model, analysis, None) as (bench, sample):
            smallest, seconds = bench.ratio(floors)  # first, so that a noisy machine is known before any caching
            bar.advance()
            postprocessing, table = bench.postprocessing_share(), bench.table(floors, strides, bar.advance)
            # The ratios are to the model as it was built. The budget may be a share of one that was pruned before.
            base = 1.0
            if analysis.dense_counts is None and not analysis.levels.any() and _was_pruned_before(model, analysis):
                estimate = seconds_by(table, analysis.graph)
                base = bench.ratio(counts)[0] * estimate(analysis.full_counts()) / estimate(counts)
        fixed = seconds * postprocessing / (1 - postprocessing)
        return {
            "options": self._options(),
            "input": inputs.to_plain(sample),
            "table": table,
            "network_seconds": seconds,
            "postprocessing_seconds": fixed,
            "dense_seconds": base * seconds + fixed,
            "timings": [
                {
                    "counts": [*floors.tolist(), *analysis.levels.tolist()],
                    "seconds": smallest * seconds + fixed,
                    "keep": None,
                }
            ],
        }

    def cost_function(self, analysis: Analysis, measurements: Any) -> CostFunction:
        """Seconds. The table ranks the candidates, and the timed models say what its sums come to.

        The cuts beyond width have a correction of their own, since they may save time where narrower layers do not.
        """
        estimate, dense = seconds_by(measurements["table"], analysis.traced_graph), measurements["dense_seconds"]
        size, whole = len(analysis.groups), estimate(analysis.full_counts())
        points = {0.0: 0.0, whole: dense, 2 * whole: 2 * dense}
        by_width = [timed for timed in measurements["timings"] if not any(timed["counts"][size:])]
        for timed in (*by_width[:1], *by_width[:0:-1]):  # where two disagree on which model is faster, the first holds
            at, seconds = estimate(np.array(timed["counts"][:size], int)), min(timed["seconds"], dense)
            if at not in points and all((at - other) * (seconds - taken) >= 0 for other, taken in points.items()):
                points[at] = seconds
        sums, times = np.array(sorted(points.items())).T.copy()

        def cost(counts: np.ndarray, scales: np.ndarray | None = None, power: float = 1.0) -> float:
            seconds = float(np.interp(at := estimate(counts), sums, times))
            return seconds if scales is None else seconds * (estimate(counts, scales) / at) ** power

        last = next((timed for timed in reversed(measurements["timings"]) if timed not in by_width), None)
        if last is None or analysis.sites is None:
            return cost
        counts, levels = analysis.split(np.array(last["counts"], int))
        expected = cost(counts, analysis.sites.scales(levels)[0])
        found, promised = np.log([last["seconds"] / cost(counts), min(expected / cost(counts), 0.999)])
        return functools.partial(cost, power=float(np.clip(found / promised, *_POWERS)))

    def correct(self, model: nn.Module, analysis: Analysis, measurements: Any, counts: np.ndarray, keep: float) -> Any:
        timings, allowed = measurements["timings"], keep * measurements["dense_seconds"]
        counts = np.concatenate(analysis.split(counts))
        is_known = any(timed["counts"] == counts.tolist() and timed["seconds"] <= allowed for timed in timings)
        if is_known or keep == 1:
            return None
        with self._bench(model, analysis, measurements["input"]) as (bench, _):
            seconds = bench.ratio(counts)[0] * measurements["network_seconds"] + measurements["postprocessing_seconds"]
        size = len(analysis.groups)
        earlier = sum(timed["keep"] == keep and any(timed["counts"][size:]) == counts[size:].any() for timed in timings)
        if seconds > allowed and earlier + 1 >= _MOST_TIMINGS:
            warn(
                f"After {earlier + 1} timings the pruned model still takes {keep * seconds / allowed:.1%} of the dense "
                f"one's time, which misses keep={keep:g}. Lower keep, or prune again on a quiet machine."
            )
            return None
        if seconds > allowed:
            seconds = max(seconds, _LEAST_MISS * allowed)
        elif seconds >= _LOWEST * allowed or earlier >= _PATIENCE:
            return None
        return {**measurements, "timings": [*timings, {"counts": counts.tolist(), "seconds": seconds, "keep": keep}]}

    @contextmanager
    def _bench(self, model: nn.Module, analysis: Analysis, stored: Any) -> Iterator[tuple[Bench, Program]]:
        device, threads = self._device_for(model), torch.get_num_threads()
        try:
            torch.set_num_threads(self.threads or threads)
            with isolated():
                sample = analysis.program or (inputs.from_plain(stored) if stored else _guess(model, analysis))
                bench = Bench(model, analysis, sample, self.runtime, device, self.batch_size)
                yield bench, sample
        finally:
            torch.set_num_threads(threads)
        if noise := bench.noise:
            warn(
                f"Timing is too noisy to trust: a pruned model took {noise.median:.0%} of the dense one's time, with "
                f"quartiles of {noise.low:.0%} and {noise.high:.0%}, so the latency budget may be missed. "
                "Stop other work on this machine, or lower Latency's threads."
            )

    def _device_for(self, model: nn.Module) -> torch.device:
        if self.device is None:
            own = next((parameter.device for parameter in model.parameters()), None)
            return own if own and self.runtime == "torch" else torch.device("cpu")
        device, accelerator = torch.device(self.device), torch.accelerator.current_accelerator()
        is_here = accelerator and accelerator.type == device.type
        if device.type != "cpu" and not (is_here and (device.index or 0) < torch.accelerator.device_count()):
            raise ConfigError(
                f"Latency is measured on this machine, and torch sees no {device} here. "
                "Prune on a machine that has the target device, or use Latency(device='cpu')."
            )
        return device


def as_resource(resource: str | Resource) -> Resource | None:
    """The object behind a pruner's option; None for what every analysis counts."""
    if isinstance(resource, Resource):
        return resource
    check_choice("resource", resource, (*RESOURCES, "latency"))
    return Latency() if resource == "latency" else None


def _floors(analysis: Analysis, budget: Budget) -> np.ndarray:
    """The smallest counts, also of the groups that an earlier budget has spared, since this one may need them."""
    groups = [replace(group, freeze_reason=None) if group.is_frozen_by(RISK) else group for group in analysis.groups]
    return budget.floors(replace(analysis, graph=replace(analysis.graph, groups=groups)))


def _was_pruned_before(model: nn.Module, analysis: Analysis) -> bool:
    built = origins(model)
    axes = [(key, axis, len(units)) for key, each in analysis.graph.tensors.items() for axis, units in each.items()]
    return bool(edits_of(model)) or any(
        built[key]["dense"][axis] != traced for key, axis, traced in axes if key in built
    )


def _guess(model: nn.Module, analysis: Analysis) -> Program:
    """A program for a resumed run whose checkpoint has none: noise, given to the model or to what holds its layers."""
    copy = working_copy(model)
    paths = [layer.module.split(".") for layer in analysis.graph.layers.values()]
    shared = takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    for program in inputs.guesses(["", ".".join(names[0] for names in shared)], analysis.input_shapes):
        with suppress_model_errors():
            program.run(copy)
            return program
    raise TraceError(
        f"Latency cannot be timed in this resumed run: the checkpoint holds only the input's shape, "
        f"{analysis.input_shapes}, and the module's forward does not take that. "
        "Load the weights with `load_pruned`, and start a new fit."
    )
