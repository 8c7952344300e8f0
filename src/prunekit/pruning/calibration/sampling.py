"""Taking rows from a pass: what layers read and write at sampled positions, and what the dense model wrote there."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from prunekit.graph.layers import LayerCall
from prunekit.graph.structure import MOVES, affine_input, is_residual_add, origin_of
from prunekit.graph.tape import Node, Value, Visitor
from prunekit.pruning.calibration.patches import SampledPositions, Window, as_matrix
from prunekit.pruning.calibration.samples import Batch
from prunekit.pruning.calibration.store import Stored, TensorStore


class Request(NamedTuple):
    """What to take from each call of one layer.

    Attributes:
        positions: How many to sample from each sample's outputs and shortcut.
        patches: The same for its patches. Rows belong together where the two are equal.
        shortcut: If that is wanted, the factors that put it into the units of the layer's outputs.
    """

    calls: int
    batch_axis: int
    positions: int
    patches: int = 0
    outputs: bool = False
    shortcut: Tensor | None = None


@dataclass
class Rows:
    """One call of a layer, at the sampled positions."""

    positions: SampledPositions
    patches: Tensor | None
    outputs: Tensor | None
    shortcut: Tensor | None = None


class Affine(NamedTuple):
    """A layer as `patches @ weight + bias`."""

    weight: Tensor
    bias: Tensor | None
    kind: str

    @property
    def matrix(self) -> Tensor:
        return as_matrix(self.weight.detach(), self.kind)


class RowTaker(Visitor):
    """Takes the requested rows from one batch's pass.

    Attributes:
        layers: Each layer's weight and bias as they were called, since they may be computed.
    """

    def __init__(self, requests: Mapping[str, Request], batch: Batch) -> None:
        self.requests, self.batch = requests, batch
        self.rows: dict[str, list[Rows]] = {}
        self.layers: dict[str, Affine] = {}

    def _request(self, node: Node) -> Request | None:
        return None if node.layer is None else self.requests.get(node.layer)

    def wants(self, node: Node) -> Sequence[Value]:
        if request := self._request(node):
            return [*node.inputs, *node.outputs] if request.outputs else node.inputs
        return [shortcut for *_, shortcut in self._branches(node)]

    def _branches(self, add: Node) -> Iterator[tuple[Node, list[Node], Value]]:
        """The calls whose shortcut is wanted and is added here, each with the steps behind it and that shortcut."""
        if is_residual_add(add):
            for own, shortcut in (add.inputs, add.inputs[::-1]):
                call, steps = origin_of(own)
                if call and (request := self._request(call)) and request.shortcut is not None:
                    yield call, steps, shortcut

    def visit(self, node: Node, tensors: Mapping[Value, Tensor]) -> None:
        if node.layer is not None:
            self._take(node.layer, node, tensors)
        for call, steps, shortcut in self._branches(node):
            rows, factors = self.rows[call.layer or ""][call.number], self.requests[call.layer or ""].shortcut
            assert factors is not None
            rows.shortcut = rows.positions.outputs(_moved_back(tensors[shortcut], steps)).mul_(factors)

    def _take(self, name: str, node: Node, tensors: Mapping[Value, Tensor]) -> None:
        request, output = self.requests[name], node.outputs[0]
        args, kwargs = node.filled(tensors)
        call = LayerCall.of(node.op, args, kwargs)
        assert call is not None
        window = Window.of(call, args, kwargs)
        spots = {
            count: SampledPositions(window, node, request.batch_axis, self.batch, count)
            for count in {request.positions, request.patches} - {0}
        }
        patches = spots[request.patches].patches(call) if request.patches else None
        outputs = spots[request.positions].outputs(tensors[output]) if request.outputs else None
        self.rows.setdefault(name, []).append(Rows(spots[request.positions], patches, outputs))
        self.layers[name] = Affine(call.weight, call.bias, call.kind)

    def is_done(self) -> bool:
        """A layer that runs several times may run more often on this batch than on those that were looked at."""
        return len(self.rows) == len(self.requests) and all(
            request.calls == 1 and (request.shortcut is None or self.rows[name][0].shortcut is not None)
            for name, request in self.requests.items()
        )


def _moved_back(tensor: Tensor, steps: Sequence[Node]) -> Tensor:
    """A tensor that is laid out as the result of these affine steps, in the layout of their input."""
    for step in reversed(steps):
        if step.op in MOVES and (value := affine_input(step)):
            with torch.enable_grad():
                start = tensor.new_empty(value.shape, requires_grad=True)
                (end,) = step.run({value: start})
                (tensor,) = torch.autograd.grad(end, start, tensor)
    return tensor


class DenseTargets:
    """What the dense model's layers wrote at the sampled positions, with the shortcut of each that ends a branch.

    A layer that writes far more than it reads, as onto a vocabulary, has its patches kept, and its outputs made anew.
    """

    def __init__(self, store: TensorStore) -> None:
        self._store = store
        self._rows: dict[tuple[Batch, str], list[Stored]] = {}
        self._wide: dict[str, Affine] = {}

    def keep(self, name: str, taken: RowTaker) -> None:
        kept = self._rows[taken.batch, name] = []
        for rows in taken.rows.get(name, ()):
            if rows.outputs is None:
                assert rows.patches is not None
                self._wide[name] = taken.layers[name]
                kept.append(self._store.put(rows.patches))
            else:
                kept.append(self._store.put(rows.outputs if rows.shortcut is None else rows.outputs + rows.shortcut))

    def load(self, name: str, batch: Batch) -> Iterator[Tensor]:
        """Each call's rows."""
        for stored in self._rows.get((batch, name), ()):
            rows = stored.load()
            if layer := self._wide.get(name):
                rows = rows @ layer.matrix if layer.bias is None else torch.addmm(layer.bias, rows, layer.matrix)
            yield rows
