"""Finding what follows each layer: a BatchNorm, a residual add, an activation."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from prunekit.pruning.calibration.passes import SeenCall
from prunekit.pruning.calibration.prefix_cache import READS_NO_VALUES
from prunekit.pruning.calibration.residuals import Branch, ResidualPass
from prunekit.utils.failures import suppress_model_errors
from prunekit.utils.nested import tensors_in

# Elementwise, rising or nearly so, and with a slope of at most about 1.
_ACTIVATIONS = ("relu", "relu6", "hardtanh", "leaky_relu", "gelu", "silu", "hardswish", "mish", "elu", "celu")


@dataclass(frozen=True, eq=False)
class Activation:
    """`function(scale * outputs + offset)` of a layer's outputs, with a scale and an offset for each channel."""

    function: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    scale: Tensor
    offset: Tensor

    @classmethod
    def identity(cls, width: int) -> "Activation":
        return cls("leaky_relu", (1.0,), {}, torch.ones(width), torch.zeros(width))

    def __call__(self, outputs: Tensor) -> Tensor:
        """Of rows of outputs."""
        return getattr(F, self.function)(torch.addcmul(self.offset, outputs, self.scale), *self.args, **self.kwargs)

    def of_channels(self, stays: Tensor, like: Tensor) -> "Activation":
        return replace(self, scale=self.scale[stays].to(like), offset=self.offset[stays].to(like))


@dataclass
class _Follows:
    """What was seen behind one layer. The lists have an entry for each call in which it was there."""

    size: int  # of its weight
    channel_axis: int
    calls: int = 0
    reads: Counter[tuple[int, int]] = field(default_factory=Counter)  # of each tensor on a branch, by call and step
    sum_reads: int = 0
    shortcuts: list[frozenset[str]] = field(default_factory=list)  # the ancestors of each
    rivals: set[str] = field(default_factory=set)  # the layers whose branches are its shortcuts
    norm_means: list[str | None] = field(default_factory=list)
    activations: list[Activation] = field(default_factory=list)

    def has_one_reader(self, *, steps: float = math.inf) -> bool:
        return all(count == 1 for (_, step), count in self.reads.items() if step <= steps)

    def ends_branch(self) -> bool:
        return len(self.shortcuts) == self.calls and self.has_one_reader()


class BranchRecorder(ResidualPass):
    """One whole pass, after which it can be asked about the `followed` layers.

    Attributes:
        ancestors: The layers that each tensor depends on, for a subclass to fill in.
    """

    def __init__(
        self, model: nn.Module, layers: Collection[str], visit: Callable[[SeenCall], None], followed: Collection[str]
    ) -> None:
        super().__init__(model, dict.fromkeys(layers, math.inf), self._note_call, followed, self._note_add)
        self.ancestors = WeakIdKeyDictionary()
        self._visit_call = visit
        self._follows: dict[str, _Follows] = {}
        self._norm_calls: dict[str | None, int] = defaultdict(int)
        self._sums = WeakIdKeyDictionary()  # the branches that each residual add has joined
        self._joined: list[Branch] = []

    def own_key(self, tensor: Tensor | None) -> str | None:
        """Its state_dict key, if it is one of the model's tensors and not computed from one."""
        key = None if tensor is None else self.sources.key(tensor)
        return key if key and self.sources.own[key] is tensor else None

    def _note_call(self, seen: SeenCall) -> None:
        axis = seen.call.channel_axis % seen.output.ndim
        self._follows.setdefault(seen.name, _Follows(seen.call.weight.numel(), axis)).calls += 1
        self._visit_call(seen)

    def _note_add(self, branch: Branch, shortcut: Tensor) -> None:
        follows = self._follows[branch.layer]
        with suppress_model_errors(RuntimeError):  # a step without a gradient, such as a cast to integers
            branch.pulled_back(shortcut)
            follows.shortcuts.append(self.ancestors.get(shortcut, frozenset()))
            self._joined.append(branch)
        if other := self.branches.get(shortcut):
            follows.rivals.add(other.layer)

    def before_op(self, op: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._joined = []
        for tensor in tensors_in((args, kwargs)) if op not in READS_NO_VALUES and not op.startswith("new_") else ():
            if branch := self.branches.get(tensor):
                self._follows[branch.layer].reads[branch.number, len(branch.steps)] += 1
            for branch in self._sums.get(tensor, ()):
                self._follows[branch.layer].sum_reads += 1
        if op == "batch_norm" and len(args) == 3:  # the input and the running statistics
            key, branch = self.own_key(args[1]), self.branches.get(args[0])
            self._norm_calls[key] += 1
            if branch and not branch.steps and self._follows[branch.layer].channel_axis == 1:
                self._follows[branch.layer].norm_means.append(key)
        if op in _ACTIVATIONS and args and len(tensors_in((args, kwargs))) == 1:
            options = {name: value for name, value in kwargs.items() if name != "inplace"}
            for branch in filter(None, [self.branches.get(args[0]), *self._sums.get(args[0], ())]):
                follows = self._follows[branch.layer]
                with suppress_model_errors(RuntimeError):
                    scale, offset = branch.by_channel(args[0], follows.channel_axis)
                    follows.activations.append(Activation(op, tuple(args[1:]), options, scale.cpu(), offset.cpu()))
        super().before_op(op, function, args, kwargs)

    def after_op(self, op: str, layer: str | None, arguments: Any, output: Any) -> None:
        super().after_op(op, layer, arguments, output)
        if isinstance(output, Tensor):
            self._sums[output] = self._joined

    def shortcut(self, name: str) -> frozenset[str] | None:
        """The ancestors of the shortcut that the layer's branch is added to, if it is.

        Where two branches meet, as with a projection shortcut, the larger layer makes up for the other.
        """
        own = self._follows[name]
        rivals = [(self._follows[rival].size, rival) for rival in own.rivals if self._follows[rival].ends_branch()]
        if not own.ends_branch() or any(rival >= (own.size, name) for rival in rivals):
            return None
        return frozenset().union(*own.shortcuts)

    def norm_mean(self, name: str) -> str | None:
        """The key of the running mean of a BatchNorm that is the layer's only reader, and reads nothing else."""
        own = self._follows[name]
        key = own.norm_means[0] if own.norm_means else None
        is_own = own.norm_means.count(key) == own.calls == self._norm_calls[key]
        return key if is_own and own.has_one_reader(steps=0) else None

    def activation(self, name: str) -> Activation | None:
        """The one through which alone the layer's outputs are read, after its shortcut has been added."""
        own = self._follows[name]
        if len(own.activations) != own.calls or not own.has_one_reader():
            return None
        if own.shortcuts and (self.shortcut(name) is None or own.sum_reads != own.calls):
            return None
        first = own.activations[0]
        return first if all(torch.allclose(a.offset, first.offset) for a in own.activations) else None
