"""What a refit must know about each layer on the calibration samples: its edges, what it shares, what it may change."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prunekit.errors import TraceError
from prunekit.graph import Graph, Structure
from prunekit.graph.layers import LayerCall
from prunekit.graph.structure import structure_of, tail_of
from prunekit.graph.tape import Node, Tape, Value, Visitor, record
from prunekit.pruning.calibration.patches import Window
from prunekit.pruning.calibration.replay import ReplayRules, faithful_layout
from prunekit.pruning.calibration.samples import Batch, Calibration, choose_path
from prunekit.surgery.tensors import named_tensors
from prunekit.utils.failures import raise_machine_failure
from prunekit.utils.isolation import isolated

_MORE_BATCHES = 8  # looked at while some layer has not run
_MOST_CHECKED = 4  # paths whose tapes are compared with the model
_WEAK_SCALE = 0.1  # of the typical scale: a channel below it is not asked to carry the whole shortcut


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

    def __call__(self, rows: Tensor) -> Tensor:
        return getattr(F, self.function)(torch.addcmul(self.offset, rows, self.scale), *self.args, **self.kwargs)

    def of_channels(self, stays: Tensor, like: Tensor) -> "Activation":
        return replace(self, scale=self.scale[stays].to(like), offset=self.offset[stays].to(like))


@dataclass(eq=False)
class Reader:
    """Layers that read the very same patches, as a detector's two heads do, and so share one X'X.

    Attributes:
        weights: For each layer, the keys of its weight, or of the parameters that it is computed from. Empty if the
            layers cannot be refitted, as when a weight is tied.
        shifts: For each layer, the key of its bias, or of a running mean that can stand in for one. Or empty.
        taps: The size of the kernel.
        positions: How many outputs each channel has for one sample, over all calls.
        calls: How often each layer runs in a pass.
        training: Whether it runs on the training path only.
        follows_dense: Whether its rows are those of the dense model. RoIs are not: each model proposes its own.
        upstream: The layers that its input or its shortcut depends on.
        shortcuts: For each layer that ends a residual branch, the factors that put the shortcut into its own units.
        activations: For each layer whose outputs are read through one alone.
    """

    layers: list[str]
    weights: list[list[str]]
    shifts: list[str]
    is_computed: bool
    taps: int
    positions: int
    calls: int
    training: bool
    follows_dense: bool
    upstream: frozenset[str] = field(default=frozenset(), repr=False)
    shortcuts: dict[str, Tensor] = field(default_factory=dict, repr=False)
    activations: dict[str, Activation] = field(default_factory=dict, repr=False)

    @property
    def name(self) -> str:
        return self.layers[0]

    @property
    def keys(self) -> list[str]:
        """The keys of the tensors that a refit changes."""
        return [*itertools.chain(*self.weights), *self.shifts]


class Survey(NamedTuple):
    """The model as it runs on the calibration samples.

    Attributes:
        readers: In forward order.
        structure: Of all the paths that the samples take in eval mode.
    """

    readers: list[Reader]
    structure: Structure
    rules: ReplayRules


def readers_of(graph: Graph, groups: Collection[int]) -> list[str]:
    """The layers that read these groups. A grouped convolution is none: what it keeps is not touched by a cut."""
    layers = graph.layers.items()
    return [name for name, layer in layers if layer.groups == 1 and {*graph.groups_in(layer.inputs)} & {*groups}]


def survey(calibration: Calibration, layers: Collection[str], *, with_tails: bool = False) -> Survey:
    """Find those `layers` that run on the samples. `with_tails` lets a refit use their norms, adds and activations."""
    readers: list[Reader] = []
    structures: dict[bool, list[Structure]] = {False: [], True: []}
    missing, layouts = set(layers), list[torch.memory_format | None]()
    for batch, training, tape, calls in _passes(calibration, missing):
        structures[training].append(structure := structure_of(tape))
        finder = _ReaderFinder(calibration.dense, tape, structure, calls, with_tails)
        with isolated():
            readers += finder.readers([name for name in tape.calls if name in missing], training, len(batch.seeds))
        missing.difference_update(tape.calls)
        if not training and len(layouts) < _MOST_CHECKED:
            layouts.append(faithful_layout(tape, calibration.dense, batch))

    by_rank = calibration.ranks.gathered((readers, structures))
    readers, known = [], set[str]()
    for reader in (reader for own, _ in by_rank for reader in own):
        if known.isdisjoint(reader.layers):
            readers.append(reader)
            known.update(reader.layers)
    in_eval, in_training = ([each for _, own in by_rank for each in own[mode]] for mode in (False, True))
    structure, whole = _merged(in_eval), _merged(in_eval + in_training)
    for reader in readers:
        edges = [whole.edges[name] for name in reader.layers]
        shortcuts = [source for name in reader.shortcuts for source in whole.edges[name].shortcut or ()]
        reader.upstream = whole.upstream([*edges[0].sources, *shortcuts])
    layout = layouts[0] if len(set(layouts)) == 1 else torch.preserve_format if layouts and all(layouts) else None
    ends = structure.last_layers if structure.outputs == structure.heads else []
    return Survey(readers, structure, ReplayRules({name: structure.edges[name].calls for name in ends}, layout))


def _passes(calibration: Calibration, missing: Collection[str]) -> Iterator[tuple[Batch, bool, Tape, "LayerCalls"]]:
    """One for each way of calling the model in eval mode, and more while layers are `missing`."""
    examples, failure, has_run = calibration.examples(), None, False
    for batch in [*examples, *itertools.islice(calibration, _MORE_BATCHES)]:
        for training in (False, True):
            if missing or (batch in examples and not training):
                choose_path(calibration.dense, training=training)
                try:
                    with isolated(batch.seed):
                        tape = record(calibration.dense, batch.program(), calls := LayerCalls())
                except Exception as error:  # a step may need what only one of the two paths returns
                    raise_machine_failure(error)
                    failure = error
                    continue
                has_run = True
                yield batch, training, tape, calls
    if failure and not has_run:
        raise TraceError(
            f"The model does not run on a calibration batch ({type(failure).__name__}: {failure}). "
            "Each batch must be what the model is called with."
        ) from failure


def _merged(structures: Sequence[Structure]) -> Structure:
    merged = Structure({}, [], [], [])
    for structure in structures:
        for name, edges in structure.edges.items():
            known = merged.edges.setdefault(name, replace(edges))
            known.sources = list(dict.fromkeys(known.sources + edges.sources))
            known.shortcut = known.shortcut and list(dict.fromkeys(known.shortcut + (edges.shortcut or [])))
            known.calls, known.is_routed = max(known.calls, edges.calls), known.is_routed or edges.is_routed
        merged.is_steered |= structure.is_steered
    heads = {head.layers[0]: head for structure in structures for head in structure.heads}
    merged.heads = [head for name, head in heads.items() if name in merged.last_layers]
    merged.returned = list({out.address: out for structure in structures for out in structure.returned}.values())
    return merged


class CallParts(NamedTuple):
    weight: Value
    bias: Value | None
    window: Window
    patches: Any  # equal for calls that read the same ones


class LayerCalls(Visitor):
    """Tells apart the arguments of each layer's calls."""

    def __init__(self) -> None:
        self.parts: dict[Node, CallParts] = {}

    def wants(self, node: Node) -> Sequence[Value]:
        return () if node.layer is None else node.inputs

    def visit(self, node: Node, tensors: Mapping[Value, Tensor]) -> None:
        args, kwargs = node.filled(tensors)
        call = LayerCall.of(node.op, args, kwargs)
        assert call is not None
        values = {id(tensors[value]): value for value in node.inputs}
        x, window = values[id(call.input)], Window.of(call, args, kwargs)
        size = node.outputs[0].shape[2:] if window.kernel else ()
        # A deformable convolution shares its patches with no other layer.
        patches = node if call.unfold else (x, *node.follows, window, size, call.groups)
        self.parts[node] = CallParts(values[id(call.weight)], values.get(id(call.bias)), window, patches)


class _ReaderFinder:
    def __init__(self, model: nn.Module, tape: Tape, structure: Structure, calls: LayerCalls, with_tails: bool) -> None:
        self.tape, self.edges, self.parts, self.with_tails = tape, structure.edges, calls.parts, with_tails
        self.slots = named_tensors(model)
        self.tensors = {key: slot.tensor for key, slot in self.slots.items()}
        self.users = self._users()
        # Layers that a depth cut may part, as those of two cross attentions, are readers of their own.
        closed = sorted((each.layers for each in structure.branches if each.is_closed), key=len, reverse=True)
        self.branch_of = {name: layers[0] for layers in closed for name in layers}

    def _users(self) -> dict[str, set[str | None]]:
        """By key, the layers that use each of the model's tensors, and None for any other use."""
        users: dict[str, set[str | None]] = defaultdict(set)
        made_of: dict[Value, set[str]] = {}
        for node in self.tape.nodes:
            keys = {key for value in node.operands for key in ([value.key] if value.key else made_of.get(value, ()))}
            if node.layer is None and node.outputs and node.outputs[0].is_static:
                made_of |= dict.fromkeys(node.outputs, keys)
            else:
                for key in keys:
                    users[key].add(node.layer)
        holders: dict[Tensor, tuple[str, nn.Module]] = {}
        for key, (module, _, tensor) in self.slots.items():
            first_key, holder = holders.setdefault(tensor, (key, module))
            if holder is not module:
                users[first_key].add(None)  # tied to a module that may not run here
        return users

    def readers(self, names: Sequence[str], training: bool, samples: int) -> list[Reader]:
        found: dict[Any, Reader] = {}
        for name in names:
            reader = self._reader(name, training, samples)
            patches = [self.parts[call].patches for call in self.tape.calls[name]]
            kind = bool(reader.weights), reader.is_computed, bool(reader.shifts), self.branch_of.get(name)
            if (first := found.setdefault((*patches, kind), reader)) is not reader:
                first.layers += reader.layers
                first.weights += reader.weights
                first.shifts += reader.shifts
                first.shortcuts |= reader.shortcuts
                first.activations |= reader.activations
        return list(found.values())

    def _reader(self, name: str, training: bool, samples: int) -> Reader:
        calls, edges = self.tape.calls[name], self.edges[name]
        weight, bias, window, _ = self.parts[calls[0]]
        keys = self._weight_keys(name)
        shift = bias.key if bias and bias.key and self.users[bias.key] == {name} else None
        if shift is None and edges.norm is not None and self.with_tails:
            shift = f"{edges.norm}.running_mean"
        width = calls[0].outputs[0].shape[-len(window.kernel) - 1]
        reader = Reader(
            [name],
            [keys] if keys else [],
            [shift] if keys and shift else [],
            weight.key is None,
            math.prod(window.kernel),
            sum(call.outputs[0].shape.numel() for call in calls) // (width * samples),
            len(calls),
            training,
            not training and not edges.is_routed,
        )
        if self.with_tails and reader.follows_dense and (edges.shortcut is not None or edges.activation):
            self._add_tail(reader, [self._by_channel(call, -len(window.kernel) - 1) for call in calls])
        return reader

    def _weight_keys(self, name: str) -> list[str]:
        weights = list(dict.fromkeys(self.parts[call].weight for call in self.tape.calls[name]))
        if not all(weight.is_static for weight in weights):
            return []
        if weights[0].key is None:
            first = weights[0].computed(self.tensors)
            if not all(torch.equal(other.computed(self.tensors), first) for other in weights[1:]):
                return []  # its calls take different parts of one tensor
        keys = [key for key in weights[0].own_keys() if weights[0].key or isinstance(self.tensors[key], nn.Parameter)]
        return keys if all(self.users[key] == {name} for key in keys) else []

    def _add_tail(self, reader: Reader, by_call: list[tuple[Tensor, Tensor]]) -> None:
        name, (scale, offset) = reader.name, by_call[0]
        if not all(torch.allclose(a, b) for other in by_call[1:] for a, b in zip(other, (scale, offset), strict=True)):
            return  # as with a shared head that has a norm for each level
        if self.edges[name].shortcut is not None:
            squares = scale.square()
            reader.shortcuts[name] = scale / squares.clamp(min=max(_WEAK_SCALE**2 * float(squares.mean()), 1e-12))
        if self.edges[name].activation and (node := tail_of(self.tape.calls[name][0]).activation):
            args, kwargs = node.arguments
            options = {key: value for key, value in kwargs.items() if key not in ("inplace", "input")}
            reader.activations[name] = Activation(node.op, tuple(args[1:]), options, scale, offset)

    def _by_channel(self, call: Node, axis: int) -> tuple[Tensor, Tensor]:
        """The scale and the offset that the affine steps behind a call give each of its channels."""
        output, steps = call.outputs[0], tail_of(call).steps
        width = output.shape[axis]
        if not steps:
            return torch.ones(width, device="cpu"), torch.zeros(width, device="cpu")
        device = self.parts[call].weight.computed(self.tensors).device
        constants = {v: v.computed(self.tensors).detach() for step in steps for v in step.inputs if v.is_static}
        with torch.enable_grad():
            start = torch.zeros(output.shape, dtype=output.dtype, device=device, requires_grad=True)
            end = start.clone()
            for step in steps:
                (end,) = step.run({value: constants.get(value, end) for value in step.inputs})
            scale, scaled = (
                torch.autograd.grad(end, start, vector, retain_graph=True)[0].movedim(axis, 0).reshape(width, -1)
                for vector in (torch.ones_like(end), end.detach())
            )
        counts = scale.ne(0).sum(-1).clamp(min=1)  # a crop leaves some positions out
        scale, scaled = torch.stack([scale.sum(-1) / counts, scaled.sum(-1) / counts]).cpu()
        return scale, (scaled / scale).where(scale != 0, 0)
