"""Running a scratch copy on a calibration batch, and seeing its layers' calls."""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from prunekit.graph.layers import LayerCall, WeightSources, is_stock_layer, layer_name, op_name
from prunekit.pruning.calibration.patches import Window
from prunekit.pruning.calibration.samples import Batch
from prunekit.utils.forwards import CallStack, StopForward, around_every_forward
from prunekit.utils.isolation import isolated
from prunekit.utils.model_copies import set_path
from prunekit.utils.nested import tensors_in
from prunekit.utils.torch_compat import DropoutNd


class SeenCall(NamedTuple):
    name: str
    number: int  # of this layer's calls in the pass
    call: LayerCall
    window: Window
    output: Tensor


def choose_path(model: nn.Module, *, training: bool) -> None:
    """As `set_path`, and without dropout, whose noise would differ between the dense and the pruned model."""
    set_path(model, training=training)
    for module in model.modules():
        if isinstance(module, DropoutNd):
            module.training = False


class LayerPass(TorchFunctionMode):
    """Calls `visit` after each call of the layers in `wanted`, and stops once each has run that many times."""

    def __init__(self, model: nn.Module, wanted: Mapping[str, float], visit: Callable[[SeenCall], None]) -> None:
        super().__init__()
        self.model, self.wanted, self.visit = model, wanted, visit
        self.sources = WeightSources(model)
        self._modules = dict(model.named_modules())
        self._has_functional_layers = not all(n in self._modules and is_stock_layer(self._modules[n]) for n in wanted)
        self._stack = CallStack()
        self._calls: Counter[str] = Counter()

    def run(self, batch: Batch) -> None:
        self._calls.clear()
        with (
            isolated(batch.index),
            around_every_forward(self.model, self._stack.run),
            self,
            contextlib.suppress(StopForward),
        ):
            batch.program.run(self.model)

    def after_op(self, op: str, layer: str | None, arguments: Any, output: Any) -> None:
        if self._has_functional_layers and isinstance(output, Tensor | list | tuple):
            self.sources.follow(tensors_in(arguments), tensors_in(output))

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, op, path = kwargs or {}, op_name(function), self._stack.innermost
        output = function(*args, **kwargs)
        call = LayerCall.of(op, args, kwargs)
        name = layer_name(path, self._modules[path], self.sources.key(call.weight) or "", call.kind) if call else None
        if call and name is not None and name in self.wanted:
            self.visit(SeenCall(name, self._calls[name], call, Window.of(call, args, kwargs), output))
            self._calls[name] += 1
            if all(self._calls[layer] >= calls for layer, calls in self.wanted.items()):
                raise StopForward
        self.after_op(op, name, (args, kwargs), output)
        return output
