"""Finding out what each attention's code lets it lose, and then proving every group."""

from collections.abc import Sequence

from torch import nn

from prunekit.analysis.rehearsal.inputs import perturb_weights, with_live_inputs
from prunekit.analysis.rehearsal.search import Search
from prunekit.analysis.rehearsal.trial import Route
from prunekit.graph import Graph, Tracer
from prunekit.graph.findings import Layout
from prunekit.graph.layouts import Attention
from prunekit.graph.reasons import HELD_EMBEDDING
from prunekit.graph.resolve import Resolution, resolve_fully

_FEW_HEADS = 2  # with so few, one head would take half of the embedding along


def proven_graph(copy: nn.Module, tracer: Tracer, routes: Sequence[Route]) -> Graph:
    """The groups that `tracer` has found, rehearsed on `copy`, whose values are changed.

    Groups that cannot be cut are frozen, and those that cannot be cut far get a higher floor.
    """
    perturb_weights(copy)
    tracer.layouts = {}
    resolution = resolve_fully(tracer, copy)
    routes = [with_live_inputs(copy, resolution.graph, route) for route in routes]
    search = Search(copy, resolution, routes)
    if resolution.attentions and not search.passes_at_once():
        waiting = _bound_to_embedding(copy, search)
        for attempt in range(3 if waiting else 0):
            for path, layouts in waiting.items():
                tracer.layouts[path] = layouts[min(attempt, len(layouts) - 1)]
            search = Search(copy, resolve_fully(tracer, copy), routes)
            waiting = {path: waiting[path] for path in _still_failing(search) if path in waiting}
            if not waiting:
                break
    search.prove()
    _hold_embeddings_of_multihead_attention(copy, search.resolution)
    return search.graph


def _hold_embeddings_of_multihead_attention(model: nn.Module, resolution: Resolution) -> None:
    """torch's class cannot run on another embedding, so it is reported as held until a budget releases it."""
    for attention in resolution.attentions:
        if type(model.get_submodule(attention.module)) is nn.MultiheadAttention:
            for place in resolution.groups_of(attention.projections[0].inputs):
                resolution.graph.groups[place].freeze_reason = HELD_EMBEDDING


def _bound_to_embedding(model: nn.Module, search: Search) -> dict[str, list[Layout]]:
    """The modules whose heads cannot go alone, with the layouts to try. One module of each class is tested."""
    resolution, is_free = search.resolution, dict[type, bool]()
    attentions = [(type(model.get_submodule(each.module)), each) for each in resolution.attentions]
    for kind, attention in attentions:
        if kind not in is_free and attention.heads > 1 and (places := resolution.groups_of(attention.channels)):
            is_free[kind] = search.can_cut(places[0])
    for kind, attention in attentions:
        if kind not in is_free and (places := resolution.groups_of(attention.projections[0].inputs)):
            is_free[kind] = search.can_cut(places[0])
    return {each.module: _fallbacks(each) for kind, each in attentions if not is_free.get(kind, True)}


def _fallbacks(attention: Attention) -> list[Layout]:
    """Best first. With the last, the embedding may still shrink beside heads that stay."""
    whole_heads = [Layout.HEADS_WITH_EMBEDDING] * (attention.heads > 1)
    narrower = [Layout.HEAD_SIZE_WITH_EMBEDDING] * attention.product.can_narrow
    return [*(narrower + whole_heads if attention.heads <= _FEW_HEADS else whole_heads + narrower), Layout.HEADS]


def _still_failing(search: Search) -> set[str]:
    """The modules that are tied to their embedding and gain nothing by it."""
    resolution, works = search.resolution, dict[int, bool]()
    failing = {path for path, layout in resolution.layouts.items() if layout is not Layout.HEADS}
    for attention in resolution.attentions:
        for place in resolution.groups_of(attention.channels)[:1] if attention.module in failing else ():
            if place not in works:
                works[place] = search.can_cut(place)
            if works[place]:
                failing.remove(attention.module)
    return failing
