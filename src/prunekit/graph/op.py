"""What a rule is given: one call of a torch function, and the means to say what it does to channels."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prunekit.graph.groups import Layer
from prunekit.graph.layers import LayerCall, layer_name
from prunekit.graph.ledger import Axes, Birth, Labels
from prunekit.graph.pass_state import CallCost, PassState
from prunekit.graph.reasons import OP, FreezeReason
from prunekit.program import Program
from prunekit.utils.user_code import users_line

Rule = Callable[["Op"], None]
RULES: dict[str, Rule] = {}

FIXED_SIZE = "meets a tensor whose size is fixed"
_LONGEST_FREE_AXIS = 16384


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Register a function as the rule for these ops: "softmax", or "namespace::name" for one in `torch.ops`."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _stack() -> Iterable[tuple[str, int]]:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename != Program.run.__code__.co_filename:
        yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


class Op:
    """A rule must carry every labelled axis of the inputs to the output, tie it to another, or freeze it.

    Attributes:
        inputs, outputs: Every tensor among the arguments, and in the result.
    """

    def __init__(
        self,
        watch: PassState,
        name: str,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        inputs: list[Tensor],
        outputs: list[Tensor],
    ) -> None:
        self.watch, self.ledger = watch, watch.tracer.ledger
        self.name, self.args, self.kwargs, self.inputs, self.outputs = name, args, kwargs, inputs, outputs

    @property
    def input(self) -> Tensor:
        return self.arg(0, "input", "self", "x", default=self.inputs[0])

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    def arg(self, position: int, *names: str, default: Any = None) -> Any:
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names if name in self.kwargs), default)

    def axes(self, tensor: Tensor) -> Axes:
        """The labels of each axis of `tensor`, as a new list."""
        return list(self.watch.axes(tensor))

    def is_weight(self, tensor: Tensor) -> bool:
        """Whether `tensor` is computed from parameters and buffers alone."""
        return self.watch.sources.key(tensor) is not None

    def label(self, axes: Axes, tensor: Tensor | None = None) -> None:
        """Give these labels to `tensor`, or to every output."""
        for target in self.outputs if tensor is None else [tensor]:
            if any(a is not None and len(a) != size for a, size in zip(axes, target.shape, strict=True)):
                raise ValueError(f"the labels do not fit a tensor of shape {tuple(target.shape)}")
            self.watch.label(target, axes)

    def free(self, size: int) -> Labels | None:
        """Labels for an axis whose size the code may have read from another tensor. The rehearsal will tell."""
        return self.ledger.fresh(size, Birth.FACTORY) if 1 < size <= _LONGEST_FREE_AXIS else None

    def tie(self, *axes: Labels | None) -> Labels | None:
        """Make axes of one length lose the same positions, and return their common labels."""
        known = [labels for labels in axes if labels is not None]
        if not known:
            return None
        best = max(known, key=self.ledger.rank) if len(known) > 1 else known[0]
        if len(known) == len(axes) and all(labels is best for labels in known):
            return best
        holds_channels = self.ledger.rank(best) not in (Birth.FACTORY, Birth.PARAMETER)
        self.tie_rows(np.stack([best, *(labels for labels in known if labels is not best)], axis=1))
        if len(known) < len(axes):
            self.freeze(*known, because=FIXED_SIZE)
            return best if holds_channels else None
        return best

    def tie_rows(self, table: np.ndarray) -> Labels:
        """Make all the ids in each row of `table` go together, and return one id for each row."""
        fixed = self.ledger.tie_rows(table)
        self.freeze(fixed, because=FIXED_SIZE)
        return table.max(axis=1) if len(fixed) else table[:, 0].copy()

    def freeze(self, *axes: Labels | None, because: str, kind: str = OP) -> None:
        """Keep these positions. `because` completes a sentence that begins "The group ..."."""
        known = [labels for labels in axes if labels is not None and labels.size]
        if known:
            reason = self.reason(because, kind)
            for labels in known:
                self.ledger.freeze(labels, reason)

    def normalise(self, *axes: Labels | None) -> None:
        """The op takes a statistic over these axes, so that a cut differs from zeros in the channels that go."""
        self.watch.tracer.normalised += [labels for labels in axes if labels is not None]

    def reason(self, because: str, kind: str = OP) -> FreezeReason:
        return FreezeReason(kind, because, self.name, self.watch.path, users_line(_stack()))

    def carry(self, *kept: int, because: str, of: Tensor | None = None, kind: str = OP) -> Axes:
        """The labels of the input (or `of`) on the `kept` axes, and None on the others, which are frozen."""
        axes = self.axes(self.input if of is None else of)
        wanted = {axis % len(axes) for axis in kept}
        self.freeze(*(labels for axis, labels in enumerate(axes) if axis not in wanted), because=because, kind=kind)
        return [labels if axis in wanted else None for axis, labels in enumerate(axes)]

    def freeze_all(self, because: str, kind: str = OP) -> None:
        for tensor in self.inputs:
            self.freeze(*self.axes(tensor), because=because, kind=kind)
        for tensor in self.outputs:
            self.watch.label(tensor, [None] * tensor.ndim)

    def record_layer(self, call: LayerCall, inputs: Labels, outputs: Labels) -> None:
        """This op is a layer that reads and writes these channels. All calls of one layer are tied together."""
        watch = self.watch
        key = watch.sources.key(call.weight) or ""
        name = layer_name(watch.path, watch.model.get_submodule(watch.path), key, call.kind)
        shape = call.input.shape
        is_sequence_first = call.channel_axis == -1 and len(shape) > 2 and shape[0] != shape[1] == watch.samples
        rank = call.weight.ndim - 2
        new = Layer(name, watch.path, key, call.kind, call.groups, rank, int(is_sequence_first), inputs, outputs)
        known = watch.tracer.layers.setdefault(name, new)
        for before, now in ((known.inputs, inputs), (known.outputs, outputs)):
            if len(before) == len(now):
                self.tie(before, now)
            else:
                self.freeze(before, now, because="meets a weight that is used in parts")
        watch.tracer.used.add(key)  # even on an input that is itself a weight, such as learned queries
        watch.calls.append(CallCost(name, call.macs(self.output), self.output.numel()))
        if watch.recorder:
            watch.recorder.saw_layer(key, torch.is_grad_enabled() and watch.sources.own[key].requires_grad)
