"""Turning the tracer's ties and freezes into groups."""

import copy
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from prunekit.graph.findings import Layout
from prunekit.graph.groups import Graph, Group, Units, UnitsByAxis
from prunekit.graph.layouts import Attention, apply_layouts, find_attention, tie_embeddings
from prunekit.graph.ledger import Axes, Labels
from prunekit.graph.op import FIXED_SIZE
from prunekit.graph.reasons import EXCLUDED, IS_EXCLUDED, OP, OUTPUT, STRUCTURE, FreezeReason
from prunekit.graph.tracer import Tracer
from prunekit.surgery.parent_attributes import constant_buffers
from prunekit.surgery.tensors import named_tensors


@dataclass
class Resolution:
    """A graph, with what the rehearsal needs to know of the trace.

    Attributes:
        unit_of: The unit of each of the ledger's ids.
        parts, buffers: Those of the tracer, as units.
    """

    graph: Graph
    unit_of: np.ndarray
    attentions: list[Attention]
    layouts: dict[str, Layout]
    parts: dict[str, list[tuple[str, Units]]]
    buffers: dict[str, Units]

    def groups_of(self, labels: Labels) -> list[int]:
        return self.graph.groups_in(self.unit_of[labels])


def resolve_fully(tracer: Tracer, model: nn.Module) -> Resolution:
    """The groups that the passes so far show, not yet rehearsed. `tracer` is left as it is."""
    tracer = copy.copy(tracer)
    tracer.ledger = tracer.ledger.copy()
    apply_layouts(tracer)
    attentions = find_attention(tracer)
    tie_embeddings(tracer, attentions, model)
    root = tracer.ledger.roots()
    reasons, reason_of = _reasons(tracer, model, root)
    groups, unit_of_root = _form_groups(tracer, root, reasons, reason_of)
    unit_of = unit_of_root[root]
    prunable = np.repeat([False, *(g.freeze_reason is None for g in groups)], [1, *(g.size for g in groups)])
    shared: dict[bytes, Units] = {}  # equal arrays are stored once, here and in a checkpoint

    def units(labels: Labels) -> Units:
        found = unit_of[labels]
        return shared.setdefault(found.tobytes(), found)

    def by_axis(axes: Axes) -> UnitsByAxis:
        return {axis: units(x) for axis, x in enumerate(axes) if x is not None and prunable[unit_of[x]].any()}

    graph = Graph(
        groups,
        {name: replace(x, inputs=units(x.inputs), outputs=units(x.outputs)) for name, x in tracer.layers.items()},
        {key: found for key, axes in tracer.tensors.items() if (found := by_axis(axes))},
        {
            boundary: [{address: by_axis(axes) for address, axes in call.items()} for call in calls]
            for boundary, calls in tracer.boundaries.items()
        },
        unseen_modules(tracer, model),
    )
    _find_narrowest(graph)
    _find_holding_outputs(graph, tracer, unit_of)
    for labels in tracer.cropped:
        for group_index in graph.groups_in(unit_of[labels]):
            groups[group_index].is_cropped = True
    for attention in attentions:
        _mark_attention(graph, attention, unit_of)
    normalised = set(graph.group_of[unit_of[np.concatenate([unit_of[:0], *tracer.normalised])]].tolist())
    for index, group in enumerate(groups):
        group.is_exact = index not in normalised and not group.narrows_attention
    for key, axes in tracer.tensors.items():
        path = key.rpartition(".")[0] or key
        held = np.concatenate([unit_of[labels] for labels in axes if labels is not None] or [unit_of[:0]])
        for group_index in np.unique(graph.group_of[held[held > 0]]):
            if path not in groups[group_index].members[-4:]:
                groups[group_index].members.append(path)
    parts = {path: [(made_by, units(x)) for made_by, x in found] for path, found in tracer.parts.items()}
    buffers = {key: units(labels) for key, labels in tracer.buffers.items() if prunable[unit_of[labels]].any()}
    return Resolution(graph, unit_of, attentions, dict(tracer.layouts), parts, buffers)


def _find_narrowest(graph: Graph) -> None:
    channels = np.zeros(len(graph.group_of), int)
    for layer in graph.layers.values():
        for units in (layer.inputs, layer.outputs):
            np.gcd.at(channels, *np.unique(units, return_counts=True))
    for group in graph.groups:
        group.narrowest = int(np.gcd.reduce(channels[group.units]))


def _find_holding_outputs(graph: Graph, tracer: Tracer, unit_of: np.ndarray) -> None:
    def indices(units: Units) -> set[int]:
        return set(np.unique(graph.group_of[units[units > 0]]).tolist())

    hidden = set[int]().union(*(indices(layer.inputs) for layer in graph.layers.values()))
    for labels, reason in tracer.ledger.freezes:
        if reason.kind != OUTPUT and not reason.module:  # an op outside the modules is the step's own
            hidden -= indices(unit_of[labels])
    for labels, reason in tracer.ledger.freezes:
        if reason.kind == OUTPUT:
            for group in (graph.groups[index] for index in hidden & indices(unit_of[labels])):
                if group.is_frozen_by(OUTPUT) and reason.output not in group.held_by:
                    group.held_by.append(reason.output)


def _mark_attention(graph: Graph, attention: Attention, unit_of: np.ndarray) -> None:
    narrows = attention.layout is Layout.HEAD_SIZE_WITH_EMBEDDING
    for layer in attention.projections:
        if not layer.rank or attention.layout is not Layout.HEADS:
            for group_index in graph.groups_in(unit_of[layer.inputs]):
                graph.groups[group_index].is_embedding = True
                graph.groups[group_index].narrows_attention |= narrows
    if attention.product.heads is None or narrows:
        return
    units = unit_of[np.unique(attention.product.heads)]
    for group_index, heads in Counter(graph.group_of[units[units > 0]].tolist()).items():
        group = graph.groups[group_index]
        read = (int((graph.group_of[layer.inputs] == group_index).sum()) for layer in graph.layers.values())
        if heads > group.heads:
            group.heads, group.head_size = heads, next((n for n in read if n > heads), group.width) // heads


def unseen_modules(tracer: Tracer, model: nn.Module) -> dict[str, list[int]]:
    """The modules that never ran, and the parameters that no op touched in those that did."""
    slots = named_tensors(model)
    used, touched = ({id(slots[key].tensor) for key in keys} for keys in (tracer.used, tracer.tensors))
    unseen = {}
    for path, module in model.named_modules():
        own = {name: p for name, p in module.named_parameters(recurse=False) if not nn.parameter.is_lazy(p)}
        if path and own and path not in tracer.called and used.isdisjoint(map(id, own.values())):
            widths = {size for parameter in own.values() for size in parameter.shape[:2]}
            unseen[path] = sorted(widths | {vars(module).get("in_channels", 1)})
        else:
            idle = {name: p for name, p in own.items() if id(p) not in used and id(p) not in touched}
            unseen |= {f"{path}.{name}".lstrip("."): list(parameter.shape) for name, parameter in idle.items()}
    return unseen


def _reasons(tracer: Tracer, model: nn.Module, root: np.ndarray) -> tuple[list[FreezeReason], np.ndarray]:
    """The reasons, and for each root the number of its first one, or -1."""
    reasons: list[FreezeReason] = []
    reason_of = np.full(len(root), -1)

    def freeze(labels: Labels, reason: FreezeReason) -> None:
        roots = root[labels]
        reason_of[roots[reason_of[roots] < 0]] = len(reasons)
        reasons.append(reason)

    slots = named_tensors(model)
    excluded = {id(slot.tensor) for key, slot in slots.items() if key.rpartition(".")[0] in tracer.excluded}
    for key, axes in tracer.tensors.items():
        for labels in axes:
            if labels is not None and id(slots[key].tensor) in excluded:
                freeze(labels, IS_EXCLUDED)
    for labels, reason in sorted(tracer.ledger.freezes, key=lambda freeze: freeze[1].kind not in (OUTPUT, EXCLUDED)):
        freeze(labels, reason)
    for key, labels in tracer.buffers.items():
        path, _, name = key.rpartition(".")
        if name not in constant_buffers(model.get_submodule(path)):  # a pass has written to it
            freeze(labels, FreezeReason(OP, FIXED_SIZE, module=path))
    is_read = np.zeros(len(root), bool)
    for layer in tracer.layers.values():
        is_read[root[layer.inputs]] |= layer.groups == 1
    freeze(np.flatnonzero(~is_read[root]), FreezeReason(STRUCTURE, "is read by no layer, so it is taken for an output"))
    return reasons, reason_of


def _form_groups(
    tracer: Tracer, root: np.ndarray, reasons: list[FreezeReason], reason_of: np.ndarray
) -> tuple[list[Group], np.ndarray]:
    # Two units belong together if each axis holds equally many of their channels: compare sums of random tags.
    axes = [labels for axes in tracer.tensors.values() for labels in axes if labels is not None]
    axes += [labels for layer in tracer.layers.values() for labels in (layer.inputs, layer.outputs)]
    signature = (reason_of >= 0).astype(np.int64)
    for labels, tag in zip(axes, np.random.default_rng(0).integers(2**40, size=len(axes)), strict=True):
        np.add.at(signature, root[labels], tag)

    groups: list[Group] = []
    unit_of = np.zeros(len(root), int)
    taken: Counter[str] = Counter()
    for layer in sorted(tracer.layers.values(), key=lambda layer: layer.groups > 1):
        roots = root[layer.outputs]
        new = roots[(roots > 0) & (unit_of[roots] == 0)]
        for tag in _in_order(signature[new]):
            channels = new[signature[new] == tag]
            members = _in_order(channels)
            first = groups[-1].units.stop if groups else 1
            unit_of[members] = np.arange(first, first + len(members))
            reason = reasons[reason_of[members].min()] if reason_of[members[0]] >= 0 else None
            if reason is None and len(members) == 1:
                text = "is a single channel" if len(channels) == 1 else "has channels that can only go all together"
                reason = FreezeReason(STRUCTURE, text)
            name = layer.name if layer.name == layer.module else layer.weight
            taken[name] += 1
            name = name if taken[name] == 1 else f"{name}#{taken[name]}"
            groups.append(Group(name, len(channels), reason, [], first, len(members)))
    return groups, unit_of


def _in_order(values: np.ndarray) -> np.ndarray:
    """The distinct values, by first appearance."""
    return values[np.sort(np.unique(values, return_index=True)[1])]
