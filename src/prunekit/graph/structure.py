"""How a model's layers are connected, as plain data: edges, residual branches, inputs and outputs."""

import heapq
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from torch import nn

from prunekit.graph.caches import is_named_as_cache
from prunekit.graph.layers import DEFORMABLE, KINDS, input_position
from prunekit.graph.samples import Input, describe_inputs
from prunekit.graph.tape import Node, Tape, Value, record
from prunekit.program import Program
from prunekit.utils.nested import Address
from prunekit.utils.ops import ADDS, DROPOUTS, RESHAPES

# Elementwise, rising or nearly so, and with a slope of at most about 1.
_ACTIVATIONS = ("relu", "relu6", "hardtanh", "leaky_relu", "gelu", "silu", "hardswish", "mish", "elu", "celu")
MOVES = RESHAPES | {"permute", "transpose", "movedim", "roll", "getitem"}
_KEEPS = DROPOUTS | {"contiguous", "clone", "to", "float"}
# With constants for their other arguments, these move each element and scale it, and never mix two.
_AFFINE = ADDS | MOVES | _KEEPS | {"batch_norm", "mul", "imul", "rmul", "sub", "isub", "neg"}
_PICKS = ("getitem", "gather", "index_select", "masked_select")
_PUTS = ("setitem", "index_add", "index_put", "index_copy", "scatter", "scatter_add", "scatter_reduce")


@dataclass
class Edges:
    """What lies around one layer.

    Attributes:
        sources: The layers whose outputs reach its input with no layer between.
        calls: How often it runs in a pass.
        is_routed: Whether the model's own results pick its rows, as with RoIs or experts.
        shortcut: If it ends a residual branch, the same as `sources` for the shortcut that it is added to.
        norm: The path of the BatchNorm that alone reads it, and reads nothing else.
        activation: The op through which alone it is read, behind its norm and its shortcut.
    """

    sources: list[str]
    calls: int
    is_routed: bool
    shortcut: list[str] | None
    norm: str | None
    activation: str | None


@dataclass
class Branch:
    """What a residual add puts onto a stream.

    Attributes:
        layers: Its layers, in order. It ends in the last.
        starts_at: The layers that last wrote to the tensor at which it leaves the stream.
        added_in: The path of the module whose own code adds it.
        shortcut: The layers on the other way to the add, such as a projection.
        is_identity: Whether the other way leaves the tensor as it is.
        is_closed: Whether nothing but the add reads what it computes, and its layers run nowhere but in its repeats.
        modules: The outermost modules that run within it and nowhere else, in order.
        fills_cache: Whether it leaves keys and values in a cache that the model returns. It may still be closed.
    """

    layers: list[str]
    starts_at: list[str]
    added_in: str
    shortcut: list[str]
    is_identity: bool
    is_closed: bool
    modules: list[str]
    fills_cache: bool = False


@dataclass
class Output:
    """A last layer's output, or a tensor that the model returns.

    Attributes:
        address: Where it lies in the model's result. None for a last layer's output.
        layers: That last layer, or those whose outputs reach the tensor with no layer between.
        kind: "logits" (a last layer's row for each sample), "maps", "tokens", "features" (any other row for each
            sample), "cache" or "other".
        channel_axis: Where its classes or channels lie, if that can be told.
    """

    address: Address | None
    layers: list[str]
    shape: list[int]
    kind: str
    channel_axis: int | None


@dataclass
class Structure:
    """One pass of a model. Layers have the names that they have in `Graph.layers`.

    Attributes:
        edges: By layer, in the order of their first calls.
        heads: The last layers that do not just add to a stream.
        returned: The tensors in the model's result.
        is_steered: Whether its results decide which layers run, or on how many rows, as in a mixture of experts.
            A detector's RoIs do not count: there is a set number of them.
    """

    edges: dict[str, Edges]
    branches: list[Branch]
    heads: list[Output]
    returned: list[Output]
    inputs: list[Input] = field(default_factory=list)
    is_steered: bool = False

    @cached_property
    def last_layers(self) -> list[str]:
        """The layers that no other reads, but to pick its rows: a proposal network's heads are among them."""
        read = {
            source
            for name, edges in self.edges.items()
            for source in edges.sources
            if source != name and edges.is_routed == self.edges[source].is_routed
        }
        return [name for name in self.edges if name not in read]

    @property
    def outputs(self) -> list[Output]:
        """The outputs that matter: the heads, since a detector returns picked boxes, and what a backbone returns."""
        if self.heads and len(self.heads) == len(self.last_layers):
            return self.heads
        heads = {head.layers[0] for head in self.heads}
        others = [out for out in self.returned if out.kind not in ("cache", "other") and not heads & {*out.layers}]
        return self.heads + others

    def upstream(self, layers: Iterable[str]) -> frozenset[str]:
        """These layers, and all that their inputs depend on."""
        found, waiting = set(), set(layers)
        while waiting:
            found.add(name := waiting.pop())
            waiting.update(source for source in self.edges[name].sources if source not in found)
        return frozenset(found)


def describe(model: nn.Module, program: Program) -> Structure:
    """The structure of a copy of a model, in its present mode. This runs it, so call it within `isolated`."""
    structure = structure_of(record(model, program))
    structure.inputs = describe_inputs(program, model)
    return structure


class Tail(NamedTuple):
    """The ops through which alone one call's output is read: affine steps, then an add, then an activation."""

    steps: list[Node]
    add: Node | None
    activation: Node | None


def tail_of(call: Node) -> Tail:
    steps, reader = [], _sole_reader(call)
    while reader and affine_input(reader):
        steps.append(reader)
        reader = _sole_reader(reader)
    add = reader if reader and is_residual_add(reader) else None
    reader = _sole_reader(add) if add else reader
    return Tail(steps, add, reader if reader and reader.op in _ACTIVATIONS and len(reader.inputs) == 1 else None)


def origin_of(value: Value) -> tuple[Node | None, list[Node]]:
    """The op whose output `value` is, but for affine steps, and those steps in order."""
    steps: list[Node] = []
    while value.node and (earlier := affine_input(value.node)):
        steps.insert(0, value.node)
        value = earlier
    return value.node, steps


def _sole_reader(node: Node) -> Node | None:
    value = node.outputs[0]
    return value.readers[0] if len(value.readers) == 1 and not value.is_returned else None


def affine_input(node: Node) -> Value | None:
    """The tensor that an op only moves, scales and shifts, element by element, if it is such an op."""
    moving = [value for value in node.inputs if not value.is_static]
    is_affine = node.op in _AFFINE and len(moving) == len(node.outputs) == 1 and not node.arguments[1].get("training")
    is_affine &= node.op not in MOVES or len(node.inputs) == 1  # an index may repeat elements
    return moving[0] if is_affine and node.outputs[0].dtype.is_floating_point else None


def is_residual_add(node: Node) -> bool:
    if node.op not in ADDS or len(node.inputs) != 2 or node.arguments[1]:
        return False
    left, right = node.inputs
    return left is not right and left.shape == right.shape and not (left.is_static or right.is_static)


def structure_of(tape: Tape) -> Structure:
    flow = _Flow(tape)
    structure = Structure({name: flow.edges(calls) for name, calls in tape.calls.items()}, [], [], [])
    structure.is_steered = flow.is_steered()
    structure.branches = [branch for node in tape.nodes if is_residual_add(node) and (branch := flow.branch(node))]
    repeats = Counter(tuple(branch.layers) for branch in structure.branches if branch.is_closed)
    for branch in structure.branches:
        branch.is_closed = all(len(tape.calls[name]) == repeats[tuple(branch.layers)] for name in branch.layers)
    for name in structure.last_layers:
        call = tape.calls[name][0]
        if tail_of(call).add is None:
            structure.heads.append(_output(None, [name], call.outputs[0], call, is_head=True))
    heads = {head.layers[0] for head in structure.heads}
    for address, value in tape.returned.items():
        layers = flow.sources([value], (node for node in tape.nodes if value.memory in node.writes))
        last = tape.calls[layers[-1]][-1] if layers else None
        structure.returned.append(_output(address, layers, value, last, is_head=bool(layers) and heads >= {*layers}))
    return structure


def _output(address: Address | None, layers: list[str], value: Value, last: Node | None, *, is_head: bool) -> Output:
    """`last` is the call that last wrote to the tensor."""
    shape = list(value.shape)
    if value.is_cached or is_named_as_cache(address or ()):
        return Output(address, layers, shape, "cache", None)
    if last is None or len(shape) < 2 or not value.dtype.is_floating_point:
        return Output(address, layers, shape, "other", None)
    if len(shape) == 2:
        return Output(address, layers, shape, "logits" if is_head else "features", 1)
    axes = (1, -1) if last.op == DEFORMABLE or KINDS[last.op].startswith("conv") else (-1, 1)
    axis = next((axis for axis in axes if shape[axis] == last.outputs[0].shape[axes[0]]), None)
    return Output(address, layers, shape, "maps" if (axis or axes[0]) == 1 else "tokens", axis and axis % len(shape))


def _reads_lengths(node: Node) -> bool:
    """Whether it reads only the batch sizes of a packed sequence, which no layer has had a say in."""
    return bool(node.inputs) and all(
        value.node
        and not value.dtype.is_floating_point
        and (value.node.op == "pack_padded_sequence" or (value.node.op == "getitem" and _reads_lengths(value.node)))
        for value in node.inputs
    )


class _Flow:
    """Where each op's results come from."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self._order = {name: position for position, name in enumerate(tape.calls)}
        self._nearest: dict[Node, frozenset[str]] = {}  # the layers that last wrote to each op's results
        self._routed: set[Node] = set()
        self._sampled: set[Node] = set()  # those of them that stem from RoIs, which never join a stream again
        self._gathered: set[Node] = set()  # and those that stem from picks within each row
        self._ops_in = Counter(path for node in tape.nodes for path in node.paths)
        for node in tape.nodes:
            behind = frozenset().union(*(self._nearest[earlier] for earlier in node.earlier))
            self._nearest[node] = behind if node.layer is None else frozenset([node.layer])
            self._follow_picks(node, bool(behind))

    def _follow_picks(self, node: Node, is_behind_layers: bool) -> None:
        has_index = any(self._is_computed_index(value) for value in node.inputs)
        routed = self._routed.intersection(node.earlier)
        samples = is_behind_layers and ("roi_" in node.op or node.op == "grid_sample")
        if samples or not self._sampled.isdisjoint(routed):
            self._sampled.add(node)
        elif node.op in _PICKS and has_index:
            if node.op == "gather" and routed <= self._gathered:
                self._gathered.add(node)
        elif not routed or (node.op in _PUTS and has_index) or self._joins_stream(node):
            return
        elif routed <= self._gathered:
            if node.op in ("sum", "mean", "squeeze"):
                return
            self._gathered.add(node)
        self._routed.add(node)

    def _joins_stream(self, node: Node) -> bool:
        """Whether it puts its rows onto those of a tensor that is not routed, as a residual add does."""
        return node.op in (*ADDS, "mul") and any(
            not value.is_static and value.node not in self._routed and value.shape == node.outputs[0].shape
            for value in node.inputs
        )

    def is_steered(self) -> bool:
        last = max((calls[-1].index for calls in self.tape.calls.values()), default=0)
        steers = (node.may_steer for node in self.tape.nodes[:last] if self._nearest[node] and not _reads_lengths(node))
        return any(steers) and not any("roi_" in node.op for node in self._sampled)

    def _is_computed_index(self, value: Value) -> bool:
        return bool(value.node and not value.dtype.is_floating_point and self._nearest[value.node])

    def sources(self, values: Iterable[Value], nodes: Iterable[Node] = ()) -> list[str]:
        makers = [*(value.node for value in values if value.node), *nodes]
        return sorted(frozenset().union(*(self._nearest[node] for node in makers)), key=self._order.__getitem__)

    def edges(self, calls: list[Node]) -> Edges:
        tails = [tail_of(call) for call in calls]
        shortcuts = [self._shortcut(call, tail) for call, tail in zip(calls, tails, strict=True)]
        activations = {
            tail.activation.op if tail.activation and (shortcut or not tail.add) else None
            for tail, shortcut in zip(tails, shortcuts, strict=True)
        }
        return Edges(
            self.sources((), (earlier for call in calls for earlier in call.earlier)),
            len(calls),
            not self._routed.isdisjoint(calls),
            self.sources(filter(None, shortcuts)) if all(shortcuts) else None,
            self._norm(calls, tails),
            activations.pop() if len(activations) == 1 else None,
        )

    def _shortcut(self, call: Node, tail: Tail) -> Value | None:
        """Where two branches meet, as with a projection shortcut, only the larger layer ends a branch."""
        if tail.add is None:
            return None
        shortcut = next(value for value in tail.add.inputs if origin_of(value)[0] is not call)
        rival = origin_of(shortcut)[0]
        is_outweighed = rival and rival.layer and tail_of(rival).add is tail.add and _size(rival) > _size(call)
        return None if is_outweighed else shortcut

    def _norm(self, calls: list[Node], tails: list[Tail]) -> str | None:
        norms = [tail.steps[0] for tail in tails if tail.steps and tail.steps[0].op == "batch_norm"]
        means = {norm.inputs[1] for norm in norms}
        if len(norms) != len(calls) or len(means) != 1 or len((mean := means.pop()).readers) != len(calls):
            return None
        path, _, name = (mean.key or "").rpartition(".")
        shape, weight = calls[0].outputs[0].shape, calls[0].inputs[1].shape
        return path if name == "running_mean" and len(shape) == len(weight) else None  # so the channels are axis 1

    def branch(self, add: Node) -> Branch | None:
        start, sides = _ways_to(add)
        if start is None:
            return None
        shortcut, own = sorted(sides, key=lambda nodes: sum(_size(node)[0] for node in nodes if node.layer))
        if not _layers(own):
            return None
        members = {*own, *self._helpers(set(own), start)}
        layers = _layers(sorted(members, key=lambda node: node.index))
        members |= {maker for node in members for value in node.inputs if value.is_static for maker in value.makers()}
        if (cast := start.node) and cast.op in _KEEPS and cast.paths == own[0].paths != add.paths:
            members.add(cast)  # a norm's, which handed the stream back as it was
        inside = Counter(path for node in members for path in node.paths)
        whole = {path for path, count in inside.items() if count == self._ops_in[path]}
        owners = [next((path for path in node.paths if path in whole), None) for node in own]
        is_read_outside = any(
            (value.is_returned and not value.is_cached)
            or any(reader not in members and reader is not add for reader in value.readers)
            for node in own
            for value in node.outputs
        )
        return Branch(
            layers,
            self.sources([start]),
            add.paths[-1] if add.paths else "",
            _layers(shortcut),
            all(node.op in _KEEPS for node in shortcut),
            not is_read_outside,
            list(dict.fromkeys(path for path in owners if path is not None)),
            any(value.is_cached for node in members for value in node.outputs),
        )

    def _helpers(self, members: set[Node], start: Value) -> set[Node]:
        """The ops among a branch's that only serve it or its cache: masks, old keys, cross attention's layers."""
        first, last = start.node.index + 1 if start.node else 0, max(node.index for node in members)
        found: set[Node] = set()
        for node in reversed(self.tape.nodes[first:last]):
            readers = [reader for value in node.outputs for reader in value.readers]
            ends = [value.is_cached or value.is_static for value in node.outputs if value.is_returned]
            is_private = bool(readers or ends) and all(ends) and all(x in members or x in found for x in readers)
            # Of the branches that read an encoder, the first stays. Without them all it would get no gradient.
            others = (value for value in node.inputs if node.layer and value.node and not value.is_static)
            if is_private and all(value.readers[0].index < first for value in others):
                found.add(node)
        return found


def _size(call: Node) -> tuple[int, str | None]:
    weight = call.inputs[input_position(call.op) + 1]
    return max(value.shape.numel() for value in call.inputs if value.is_static or value is weight), call.layer


def _layers(nodes: list[Node]) -> list[str]:
    return list(dict.fromkeys(node.layer for node in nodes if node.layer is not None))


def _ways_to(add: Node) -> tuple[Value | None, list[list[Node]]]:
    """The latest tensor that both sides of an add come from, and the ops on each way from there."""
    sides: dict[Value, set[int]] = {}
    waiting: list[tuple[int, int, Value]] = []

    def reach(value: Value, by: set[int]) -> None:
        if value not in sides:
            heapq.heappush(waiting, (-value.node.index if value.node else 1, len(sides), value))
        sides.setdefault(value, set()).update(by)

    for side, value in enumerate(add.inputs):
        reach(value, {side})
    passed: list[Value] = []
    while waiting:
        value = heapq.heappop(waiting)[2]
        if len(sides[value]) == 2:
            return value, [
                _descendants(value, [v.node for v in passed if v.node and side in sides[v]]) for side in (0, 1)
            ]
        passed.append(value)
        if value.node:
            for earlier in value.node.operands:
                if not earlier.is_static:
                    reach(earlier, sides[value])
    return None, []


def _descendants(start: Value, latest_first: list[Node]) -> list[Node]:
    """The ops that depend on `start`, in order. The others make masks and their like."""
    found: dict[Node, None] = {}
    for node in reversed(latest_first):
        if any(value is start or value.node in found for value in node.operands):
            found[node] = None
    return list(found)
