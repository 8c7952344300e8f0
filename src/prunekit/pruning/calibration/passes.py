"""Running a scratch copy on a calibration batch, and seeing its layers' calls."""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from prunekit.graph.layers import LayerCall, WeightSources, is_stock_layer, layer_name
from prunekit.graph.multihead import sees_into_attention
from prunekit.graph.recurrent import unrolled
from prunekit.pruning.calibration.patches import Window
from prunekit.pruning.calibration.samples import Batch
from prunekit.utils.forwards import CallStack, StopForward, around_every_forward
from prunekit.utils.isolation import isolated
from prunekit.utils.model_copies import set_mode
from prunekit.utils.nested import tensors_in
from prunekit.utils.ops import op_name
from prunekit.utils.torch_compat import DropoutNd


class Executor:
    """Runs the ops of a pass. `PrefixCache` has one that skips some."""

    def run(self, op: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def load(self, tensor: Tensor) -> None:
        """Make sure that a tensor of the pass holds its values, before they are read outside an op."""


class SeenCall(NamedTuple):
    name: str
    number: int  # of this layer's calls in the pass
    call: LayerCall
    window: Window
    output: Tensor


def choose_path(model: nn.Module, *, training: bool) -> None:
    """As `set_mode`, and without dropout, whose noise would differ between the dense and the pruned model."""
    set_mode(model, training=training)
    for module in model.modules():
        if isinstance(module, DropoutNd):
            module.training = False


class LayerPass(TorchFunctionMode):
    """Calls `visit` after each call of the layers in `wanted`, and stops once each has run that many times.

    A tensor that `visit` returns replaces the layer's output.
    """

    def __init__(
        self, model: nn.Module, wanted: Mapping[str, float], visit: Callable[[SeenCall], Tensor | None]
    ) -> None:
        super().__init__()
        self.model, self.wanted, self.visit = model, wanted, visit
        self.sources = WeightSources(model)
        self._modules = dict(model.named_modules())
        self.follows_weights = not all(n in self._modules and is_stock_layer(self._modules[n]) for n in wanted)
        self._stack = CallStack()
        self._calls: Counter[str] = Counter()
        self.executor = Executor()

    def run(self, batch: Batch, *, executor: Executor | None = None, with_gradients: bool = False) -> Any:
        """The program's result, or None if the pass stopped before it."""
        self._calls.clear()
        self.executor = executor or Executor()
        with (
            isolated(batch.index),
            torch.set_grad_enabled(with_gradients),
            around_every_forward(self.model, self._stack.run),
            unrolled(self.model),
            self,
            contextlib.suppress(StopForward),
        ):
            return batch.program.run(self.model)
        return None

    def is_complete(self) -> bool:
        return all(self._calls[layer] >= calls for layer, calls in self.wanted.items())

    def before_op(self, op: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """For subclasses: an op may overwrite its arguments."""

    def after_op(self, op: str, layer: str | None, arguments: Any, output: Any) -> None:
        if self.follows_weights and isinstance(output, Tensor | list | tuple):
            self.sources.follow(tensors_in(arguments), tensors_in(output))

    @sees_into_attention
    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, op, path = kwargs or {}, op_name(function), self._stack.innermost
        self.before_op(op, function, args, kwargs)
        output = self.executor.run(op, function, args, kwargs)
        call = LayerCall.of(op, args, kwargs)
        name = layer_name(path, self._modules[path], self.sources.key(call.weight) or "", call.kind) if call else None
        if call and name is not None and name in self.wanted:
            changed = self.visit(SeenCall(name, self._calls[name], call, Window.of(call, args, kwargs), output))
            output = output if changed is None else changed
            self._calls[name] += 1
            if self.is_complete():
                raise StopForward
        self.after_op(op, name, (args, kwargs), output)
        return output
