"""What a reconstruction must know about the layers: what feeds them, what they share, and what may be refitted."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from prunekit.errors import TraceError
from prunekit.pruning.calibration.branches import Activation, BranchRecorder
from prunekit.pruning.calibration.passes import SeenCall, choose_path
from prunekit.pruning.calibration.samples import Calibration
from prunekit.utils.failures import raise_machine_failure
from prunekit.utils.nested import tensors_in
from prunekit.utils.torch_compat import version_of

_BATCHES = 4  # looked at while some layer has not run
_ROUTED = ""  # stands among a tensor's ancestors once the model's own results have picked its rows
_READS_ONLY_TYPE = ("type_as", "to", "zeros_like", "ones_like", "empty_like")


@dataclass(eq=False)
class Consumer:
    """Layers that read the very same patches, as a detector's two heads do, and so share one X'X.

    Attributes:
        weights, biases: The state_dict keys to refit, one a layer. Empty where they are computed, tied or absent.
        taps: The size of the kernel.
        calls: How often each layer runs in a pass.
        training: Whether it runs on the training path only.
        follows_dense: Whether its rows are those of the dense model. RoIs are not: each model proposes its own.
        ancestors: The layers that its input depends on.
        shortcuts: For each layer that ends a residual branch, the layers that the shortcut depends on.
        norm_means: The key of the running mean that follows each layer, which can stand in for a missing bias.
        activations: For each layer whose outputs are read through one alone.
    """

    layers: list[str]
    weights: list[str]
    biases: list[str]
    taps: int
    calls: int
    training: bool
    follows_dense: bool
    ancestors: frozenset[str] = field(repr=False)
    shortcuts: dict[str, frozenset[str]] = field(default_factory=dict, repr=False)
    norm_means: list[str] = field(default_factory=list, repr=False)
    activations: dict[str, Activation] = field(default_factory=dict, repr=False)

    @property
    def name(self) -> str:
        return self.layers[0]

    @property
    def can_shift(self) -> bool:
        """Whether a refit can add a constant to each output."""
        return bool(self.biases) or len(self.norm_means) == len(self.layers)

    def depends_on(self) -> frozenset[str]:
        """The layers that its input or its shortcut depends on."""
        return self.ancestors.union(*self.shortcuts.values())


def layer_inputs(calibration: Calibration, layers: Collection[str], *, follow_outputs: bool = False) -> list[Consumer]:
    """Those `layers` that run on the calibration data, in forward order.

    `follow_outputs` also finds their `shortcuts`, `norm_means` and `activations`.
    """
    readers: list[Consumer] = []
    missing, failure = set(layers), None
    for batch in itertools.islice(calibration, _BATCHES):
        for training in (False, True):
            if missing:
                choose_path(calibration.dense, training=training)
                watch = _InputRecorder(calibration.dense, layers, layers if follow_outputs else ())
                try:
                    watch.run(batch)
                except Exception as error:  # a step may need what only one of the two paths returns
                    raise_machine_failure(error)
                    failure = error
                    continue
                readers += watch.readers(missing, training)
                missing -= watch.seen.keys()
    if failure and not readers:
        raise TraceError(
            f"The model does not run on a calibration batch ({type(failure).__name__}: {failure}). "
            "Each batch must be what the model is called with."
        ) from failure
    return calibration.ranks.agree(readers)


@dataclass
class _Calls:
    weight: str | None
    bias: str | None
    taps: int
    inputs: list[Any] = field(default_factory=list)
    ancestors: frozenset[str] = frozenset()


class _InputRecorder(BranchRecorder):
    def __init__(self, model: nn.Module, layers: Collection[str], followed: Collection[str]) -> None:
        super().__init__(model, layers, self._note, followed)
        self.seen: dict[str, _Calls] = {}
        self._users: dict[str, set[str | None]] = defaultdict(set)
        self._serials, self._next_serial = WeakIdKeyDictionary(), itertools.count()
        for path, module in model.named_modules():
            for parameter in module.parameters(recurse=False):
                if (key := self.own_key(parameter)) and key.rpartition(".")[0] != path:
                    self._users[key].add(None)  # tied to a module that may not run here

    def _note(self, seen: SeenCall) -> None:
        x, weight, bias = seen.call.input, self.own_key(seen.call.weight), self.own_key(seen.call.bias)
        calls = self.seen.setdefault(seen.name, _Calls(weight, bias, math.prod(seen.window.kernel)))
        serial = next(self._next_serial)
        if not seen.call.unfold:  # a deformable convolution shares its patches with no other layer
            serial = self._serials.setdefault(x, serial)
        size = seen.output.shape[2:] if seen.window.kernel else ()
        calls.inputs.append((serial, version_of(x), seen.window, size, seen.call.groups))
        calls.ancestors |= self.ancestors.get(x, frozenset())

    def after_op(self, op: str, layer: str | None, arguments: Any, output: Any) -> None:
        super().after_op(op, layer, arguments, output)
        written = arguments[0][0] if op == "setitem" else output
        outputs = tensors_in(written) if isinstance(written, Tensor | list | tuple) else []
        if not outputs:
            return
        ancestors = frozenset([layer] if layer else [])
        for tensor in tensors_in(arguments):
            if (key := self.own_key(tensor)) and not (op in _READS_ONLY_TYPE or op.startswith("new_")):
                self._users[key].add(layer)
            if behind := self.ancestors.get(tensor):
                picks = not tensor.is_floating_point() and op in ("getitem", "gather", "index_select", "masked_select")
                ancestors |= behind | {_ROUTED} if picks or "roi_" in op or op == "grid_sample" else behind
        for tensor in outputs:
            self.ancestors[tensor] = ancestors

    def readers(self, names: Collection[str], training: bool) -> list[Consumer]:
        found: dict[Any, Consumer] = {}
        for name, calls in self.seen.items():
            if name in names:
                weights = [calls.weight] if calls.weight and self._users[calls.weight] == {name} else []
                biases = [calls.bias] if weights and calls.bias and self._users[calls.bias] == {name} else []
                follows_dense = not training and _ROUTED not in calls.ancestors
                new = Consumer([], [], [], calls.taps, len(calls.inputs), training, follows_dense, calls.ancestors)
                reader = found.setdefault((*calls.inputs, len(weights), len(biases)), new)
                reader.layers.append(name)
                reader.weights += weights
                reader.biases += biases
                reader.norm_means += filter(None, [self.norm_mean(name)])
                if (shortcut := self.shortcut(name)) is not None:
                    reader.shortcuts[name] = shortcut
                if activation := self.activation(name):
                    reader.activations[name] = activation
        return list(found.values())
