"""Noting every tensor that a network's modules return in one pass, without keeping the tensors."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from prunekit.distill.intercept import hookable_modules, intercept
from prunekit.distill.taps import Location
from prunekit.distill.terms import Tap
from prunekit.distill.values import Arguments
from prunekit.utils.nested import Address, addressed, tensors_in
from prunekit.utils.torch_compat import in_backward, own_children


@dataclass(eq=False)
class ModuleCall:
    """One call of a module in the pass."""

    path: str
    number: int  # among the calls of its module
    module: nn.Module
    parent: "ModuleCall | None"
    input_shapes: list[torch.Size]
    first_output: int  # how many outputs the pass had when the call began
    arguments: Arguments | None  # only while it runs
    outputs: list["ModuleOutput"] = field(default_factory=list)
    read_nodes: list[Any] = field(default_factory=list)  # of a layer's inputs, while it runs
    boxes: Tap | None = None  # for a module that pools one row a box: where it takes the boxes
    boxes_source: Tap | None = None  # and where an enclosing module took the same boxes

    def enclosing(self) -> Iterator["ModuleCall"]:
        """The calls around this one, from the inside out."""
        if self.parent:
            yield self.parent
            yield from self.parent.enclosing()


@dataclass(eq=False)
class ModuleOutput:
    """One tensor that a call returned."""

    call: ModuleCall
    address: Address
    shape: torch.Size
    edge: GradientEdge | None  # where it lies in the autograd graph; the teacher has none
    value: Tensor | None  # the student's is dropped once a later layer has read it
    is_from_layer: bool
    is_passed_on: bool  # the module returns its own input
    channel_axis: int
    layers_before: int  # how many convolutions and linear layers had run
    feeds_layer: bool
    inner_reader: ModuleCall | None = None  # the layer that read it before any module with weights was given it

    @property
    def node(self) -> Any:
        return self.edge and self.edge.node

    @property
    def location(self) -> Location:
        return self.call.number, self.address


class ModuleOutputs:
    """The outputs of one pass, in the order in which their modules returned, while `active`.

    For the student (`in_graph`) only those that a gradient can reach are noted. For the teacher, the values of those
    with a shape in `wanted` are kept.
    """

    def __init__(self, network: nn.Module, *, in_graph: bool) -> None:
        self.network, self.in_graph = network, in_graph
        self.active = False
        self.wanted: Collection[torch.Size] = ()
        self.clear()

    def clear(self) -> None:
        self.outputs: list[ModuleOutput] = []
        self.calls: Counter[str] = Counter()
        self.input_shape: torch.Size | None = None  # what the first layer took
        self.takes_masks = False  # or token ids: whether a module with weights took whole numbers for each position
        self._running: ModuleCall | None = None
        self._by_node: dict[Any, list[ModuleOutput]] = defaultdict(list)
        self._first_readers: dict[Any, ModuleCall | None] = {}  # each node's `inner_reader`, once it is read
        self._given_nodes: set[Any] = set()  # of the tensors that modules with weights were called with
        self._layers = 0
        self._width, self._axis = 0, 1  # the channels of the latest convolution or linear layer

    @property
    def samples(self) -> int:
        return self.input_shape[0] if self.input_shape else 0

    def attach(self, undo: ExitStack) -> None:
        for path, module in hookable_modules(self.network).items():
            undo.enter_context(
                intercept(self.network, module, partial(self._enter, path, module), self._leave, order=2)
            )

    def tap(self, output: ModuleOutput) -> Tap:
        """The tap that takes this output and no other."""
        key = output.address[0] if len(output.address) == 1 else output.address or None
        return Tap(output.call.path, key=key, call=output.call.number if self.calls[output.call.path] > 1 else None)

    def _enter(self, path: str, module: nn.Module, arguments: Arguments) -> None:
        if not self.active or in_backward():
            return
        tensors = tensors_in(arguments)
        shapes = [tensor.shape for tensor in tensors if tensor.is_floating_point() and not tensor.is_nested]
        self._running = ModuleCall(path, self.calls[path], module, self._running, shapes, len(self.outputs), arguments)
        self.calls[path] += 1
        if next(module.parameters(), None) is not None:
            self._given_nodes.update(tensor.grad_fn for tensor in tensors)
            self.takes_masks |= any(tensor.ndim > 1 and not tensor.is_floating_point() for tensor in tensors)
        if _is_layer(module) and self._counts(self._running):
            self._running.read_nodes = [tensor.grad_fn for tensor in tensors]  # before an op in place moves them
            if self.input_shape is None and shapes:
                self.input_shape = shapes[0]

    def _leave(self, result: Any) -> None:
        call = self._running
        if not self.active or in_backward() or call is None:
            return
        self._running = call.parent
        if self._counts(call):
            returned = tensors_in(result)
            is_loss = bool(returned) and all(tensor.ndim <= 1 for tensor in returned)  # with weights of its own
            if not is_loss:
                self._mark_as_read(call)
            self._note_boxes(call, result)
            self._note_outputs(call, result)
        call.arguments, call.read_nodes = None, []

    def _counts(self, call: ModuleCall) -> bool:
        """Whether the call is part of the model. A wholly frozen network that the step calls is part of its loss."""
        outermost = [call, *call.enclosing()][-1].module
        weights = outermost.parameters
        return not self.in_graph or next(weights(), None) is None or any(p.requires_grad for p in weights())

    def _note_outputs(self, call: ModuleCall, result: Any) -> None:
        inputs = tensors_in(call.arguments)
        # Reentrant checkpointing hides the layers inside a module.
        hides_layers = (
            self.in_graph and len(self.outputs) == call.first_output and any(True for _ in call.module.parameters())
        )
        is_layer = bool(inputs) and (_is_layer(call.module) or hides_layers)
        weight = next((p for p in call.module.parameters(recurse=False) if p.ndim > 1), None)
        for address, tensor in addressed(result):
            if tensor.ndim < 2 or not tensor.is_floating_point() or tensor.is_nested or not tensor.numel():
                continue
            if (self.in_graph and tensor.grad_fn is None) or not all(type(key) in (int, str) for key in address):
                continue
            if weight is not None and not own_children(call.module):
                self._axis = 1 if weight.ndim > 2 else -1
                self._width, self._layers = tensor.shape[self._axis], self._layers + 1
            edge = get_gradient_edge(tensor) if self.in_graph else None
            is_read = edge is not None and edge.node in self._first_readers
            keeps_value = not is_read if self.in_graph else tensor.shape in self.wanted
            value = tensor.detach().clone() if keeps_value else None  # the next op may overwrite it
            is_passed_on = bool(own_children(call.module)) and any(tensor is given for given in inputs)
            axis = -self._axis if tensor.shape[-self._axis] == self._width != tensor.shape[self._axis] else self._axis
            origin = (axis, self._layers)
            if edge and (known := self._by_node.get(edge.node)):  # an inner module has returned the same tensor
                origin = (known[0].channel_axis, known[0].layers_before)
            output = ModuleOutput(call, address, tensor.shape, edge, value, is_layer, is_passed_on, *origin, is_read)
            call.outputs.append(output)
            self.outputs.append(output)
            if edge:
                self._by_node[edge.node].append(output)
                output.inner_reader = self._first_readers.get(edge.node)

    def _mark_as_read(self, call: ModuleCall) -> None:
        waiting = list(call.read_nodes)
        while waiting:
            node = waiting.pop()
            if node is not None and node not in self._first_readers:
                self._first_readers[node] = None if node in self._given_nodes else call
                for output in self._by_node.get(node, ()):
                    output.feeds_layer, output.value = True, None
                waiting += [earlier for earlier, _ in node.next_functions]

    def _note_boxes(self, call: ModuleCall, result: Any) -> None:
        if not isinstance(result, Tensor) or not any(len(shape) == 4 for shape in call.input_shapes):
            return
        for key, argument in (call.arguments or {}).items():
            boxes = tensors_in(argument)
            are_boxes = all(b.ndim == 2 and b.shape[1] in (4, 5) and not b.requires_grad for b in boxes)
            if boxes and are_boxes and result.ndim == 4 and sum(map(len, boxes)) == len(result):
                call.boxes = Tap(call.path, input=True, key=key)
                for outer in call.enclosing():
                    for outer_key in (k for k, given in (outer.arguments or {}).items() if given is argument):
                        call.boxes_source = Tap(outer.path, input=True, key=outer_key)


def _is_layer(module: nn.Module) -> bool:
    """Whether the module has weights of its own."""
    is_opaque = isinstance(module, torch.jit.ScriptModule) or nn.utils.parametrize.is_parametrized(module)
    return next(module.parameters(recurse=is_opaque), None) is not None
