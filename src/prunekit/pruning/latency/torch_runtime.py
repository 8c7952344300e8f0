"""Running and profiling a model in eager torch."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prunekit.cost import timing
from prunekit.graph.layers import DEFORMABLE, KINDS
from prunekit.program import Program
from prunekit.pruning.latency.table import PROFILED_RUNS, Profile, TimedOp, profile_of
from prunekit.surgery.tensors import named_tensors
from prunekit.utils.nested import tensors_in
from prunekit.utils.ops import OpMode


class TorchRunner:
    """Each call is one inference. `weights` are the keys of the layers' weights."""

    def __init__(self, model: nn.Module, program: Program, weights: Collection[str], device: torch.device) -> None:
        self.model, self.program, self.weights, self.device = model, program, weights, device

    def __call__(self) -> None:
        self.program.run(self.model)

    def profile(self) -> Profile:
        return profile_of([self._watch().ops for _ in range(1 + PROFILED_RUNS)][1:])

    def signature(self) -> tuple[list[Any], list[Any]]:
        """The ops that run, with their results' shapes: those up to the last layer, and those after it."""
        self()  # a first call may fill the model's own caches
        watch = self._watch()
        end = max((index + 1 for index, op in enumerate(watch.ops) if op.is_layer), default=0)
        return watch.shapes[:end], watch.shapes[end:]

    def _watch(self) -> "_OpTimer":
        keys = {id(slot.tensor): key for key, slot in named_tensors(self.model).items() if key in self.weights}
        with _OpTimer(keys, self.device) as timer:
            self()
        return timer


class _OpTimer(OpMode):
    def __init__(self, keys: dict[int, str], device: torch.device) -> None:
        super().__init__()
        self.keys, self.device = keys, device
        self.ops: list[TimedOp] = []
        self.shapes: list[Any] = []

    def run_op(self, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        start = timing.clock(self.device)
        output = function(*args, **kwargs)
        seconds = timing.clock(self.device) - start
        if results := tensors_in(output):
            weight = next((self.keys[id(x)] for x in tensors_in((args, kwargs)) if id(x) in self.keys), None)
            self.ops.append(TimedOp(weight, name in KINDS or name == DEFORMABLE, seconds))
            self.shapes.append([name, *map(_shape, results)])
        return output


def _shape(tensor: Tensor) -> list[int]:
    return [] if tensor.is_nested else list(tensor.shape)
