"""Writing down a real step as a Program, so that it can be repeated without the step's side effects."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from prunekit.graph.layers import WeightSources
from prunekit.program import Program, Result, Step, Weight
from prunekit.utils.nested import addressed, map_nested, tensors_in
from prunekit.utils.ops import op_name


class Recorder:
    """Keeps the outermost module calls, and the ops that carry their results to the next."""

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._results = WeakIdKeyDictionary()
        self._needed = self._needed_before = 0

    def program(self) -> Program | None:
        """Everything up to the last layer; what follows is the loss. None if no layer ran."""
        return Program(tuple(self._steps[: self._needed])) if self._needed else None

    def mark_needed(self) -> None:
        self._needed = len(self._steps)

    def saw_layer(self, key: str, learns: bool) -> None:
        if self._steps:
            step = self._steps[-1]
            self._steps[-1] = replace(step, weights=step.weights | {key}, learns=step.learns or learns)
        self.mark_needed()

    def begin(
        self, target: str | Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], sources: WeightSources
    ) -> None:
        def stand_in(tensor: Tensor) -> Tensor | Result | Weight:
            key = sources.key(tensor)
            if key is not None and sources.own[key] is tensor:
                return Weight(key)
            with torch.inference_mode(False):
                return self._results.get(tensor) or tensor.detach().clone()

        self._needed_before = self._needed
        self._steps.append(Step(target, *map_nested(stand_in, (tuple(args), kwargs))))

    def end(self, output: Any) -> None:
        for address, tensor in addressed(output):
            self._results[tensor] = Result(len(self._steps) - 1, address)

    def forget_last(self) -> None:
        """Leave out the call that has just begun. Whatever follows takes its results as constants."""
        self._steps.pop()
        self._needed = self._needed_before

    @property
    def last_learns(self) -> bool:
        return self._steps[-1].learns

    def add_op(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        output: Any,
        sources: WeightSources,
    ) -> None:
        if op_name(function) == "grad":
            return  # a repeat has no gradients, so whatever follows takes this one as a constant
        if any(tensor in self._results or sources.key(tensor) for tensor in tensors_in((args, kwargs))):
            self.begin(function, args, kwargs, sources)
            self.end(output)
