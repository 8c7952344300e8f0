"""What rules read and write during one pass: each tensor's labels, and the calls that cost something."""

from typing import NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from prunekit.graph.findings import Findings
from prunekit.graph.layers import WeightSources
from prunekit.graph.ledger import Axes, Birth
from prunekit.graph.recorder import Recorder
from prunekit.graph.statistics import ChannelStatistics
from prunekit.surgery.parent_attributes import constant_buffers, key_of
from prunekit.utils.forwards import CallStack


class CallCost(NamedTuple):
    """What one call of a layer costs, or a product in attention that follows the layer's width."""

    layer: str
    macs: int
    activations: int
    channels: tuple[int, ...] = ()  # for a product in attention: outputs of the layer, whose groups set its cost


class PassState:
    """The labels of one pass's tensors, and its calls so far."""

    def __init__(self, tracer: Findings, model: nn.Module, samples: int, recorder: Recorder | None) -> None:
        super().__init__()
        self.tracer, self.model, self.samples, self.recorder = tracer, model, samples, recorder
        self.modules, self.sources = dict(model.named_modules()), WeightSources(model)
        self.statistics = ChannelStatistics()
        self.calls: list[CallCost] = []
        self._labels = WeakIdKeyDictionary()
        self._stack = CallStack()
        for path, module in self.modules.items():
            for name, buffer in constant_buffers(module).items():
                if (key := key_of(path, name)) not in tracer.buffers:
                    tracer.buffers[key] = tracer.ledger.fresh(len(buffer), Birth.FACTORY)
                self._labels[buffer] = [tracer.buffers[key]]

    @property
    def path(self) -> str:
        """The path of the innermost module that is running."""
        return self._stack.innermost

    def axes(self, tensor: Tensor) -> Axes:
        known = self._labels.get(tensor)
        if known is not None:
            return known
        key = self.sources.key(tensor)
        if key is None or self.sources.own[key] is not tensor:
            return [None] * tensor.ndim
        if key not in self.tracer.tensors:
            self.tracer.tensors[key] = [self.tracer.ledger.fresh(size, Birth.PARAMETER) for size in tensor.shape]
        return self.tracer.tensors[key]

    def label(self, tensor: Tensor, axes: Axes) -> None:
        if self.sources.own.get(self.sources.key(tensor) or "") is not tensor:
            self._labels[tensor] = axes
