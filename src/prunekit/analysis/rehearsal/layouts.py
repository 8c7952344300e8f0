"""Finding out what each attention's code lets it lose, and then proving every group."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from prunekit.analysis.rehearsal.search import TrialSearch
from prunekit.analysis.rehearsal.trial import Route, try_cut
from prunekit.graph import Graph, Tracer
from prunekit.graph.findings import Layout
from prunekit.graph.layouts import Attention
from prunekit.graph.reasons import HELD_EMBEDDING
from prunekit.graph.resolve import Resolution, resolve_fully
from prunekit.utils.isolation import isolated
from prunekit.utils.nested import tensors_in

_FEW_HEADS = 2  # with so few, one head would take half of the embedding along


def proven_graph(copy: nn.Module, tracer: Tracer, routes: Sequence[Route]) -> Graph:
    """The groups that `tracer` has found, rehearsed on `copy`, whose values are changed.

    Groups that cannot be cut are frozen, and those that cannot be cut far get a higher floor.
    """
    perturb_weights(copy)
    tracer.layouts = {}
    resolution = resolve_fully(tracer, copy)
    routes = [with_live_inputs(copy, resolution.graph, route) for route in routes]
    search = TrialSearch(copy, resolution, routes)
    if resolution.attentions and not search.passes_at_once():
        waiting = _bound_to_embedding(copy, search)
        for attempt in range(3):
            if not waiting:
                break
            for path, layouts in waiting.items():
                tracer.layouts[path] = layouts[min(attempt, len(layouts) - 1)]
            search = TrialSearch(copy, resolve_fully(tracer, copy), routes)
            waiting = {path: waiting[path] for path in _still_failing(search) if path in waiting}
    search.prove()
    _hold_embeddings_of_multihead_attention(copy, search.resolution)
    return search.graph


def _hold_embeddings_of_multihead_attention(model: nn.Module, resolution: Resolution) -> None:
    """torch's class cannot run on another embedding, so it is reported as held until a budget releases it."""
    for attention in resolution.attentions:
        if type(model.get_submodule(attention.module)) is nn.MultiheadAttention:
            for group_index in resolution.groups_of(attention.projections[0].inputs):
                resolution.graph.groups[group_index].freeze_reason = HELD_EMBEDDING


def _bound_to_embedding(model: nn.Module, search: TrialSearch) -> dict[str, list[Layout]]:
    """The modules whose heads cannot go alone, with the layouts to try. One module of each class is tested."""
    resolution, is_free = search.resolution, dict[type, bool]()
    attentions = [(type(model.get_submodule(each.module)), each) for each in resolution.attentions]
    for kind, attention in attentions:
        if kind not in is_free and attention.heads > 1 and (group_indices := resolution.groups_of(attention.channels)):
            is_free[kind] = search.can_cut(group_indices[0])
    for kind, attention in attentions:
        if kind not in is_free and (group_indices := resolution.groups_of(attention.projections[0].inputs)):
            is_free[kind] = search.can_cut(group_indices[0])
    return {each.module: _fallbacks(each) for kind, each in attentions if not is_free.get(kind, True)}


def _fallbacks(attention: Attention) -> list[Layout]:
    """The layouts to try, best first. With the last, the embedding may still shrink beside heads that stay."""
    whole_heads = [Layout.HEADS_WITH_EMBEDDING] if attention.heads > 1 else []
    narrower = [Layout.HEAD_SIZE_WITH_EMBEDDING] if attention.product.can_narrow else []
    return [*(narrower + whole_heads if attention.heads <= _FEW_HEADS else whole_heads + narrower), Layout.HEADS]


def _still_failing(search: TrialSearch) -> set[str]:
    """The modules that are tied to their embedding and gain nothing by it."""
    resolution, works = search.resolution, dict[int, bool]()
    failing = {path for path, layout in resolution.layouts.items() if layout is not Layout.HEADS}
    for attention in resolution.attentions:
        if attention.module in failing and (group_indices := resolution.groups_of(attention.channels)):
            if (group_index := group_indices[0]) not in works:
                works[group_index] = search.can_cut(group_index)
            if works[group_index]:
                failing.remove(attention.module)
    return failing


def perturb_weights(model: nn.Module) -> None:
    """Leave no weight at zero and no two channels alike, since either would hide a fault."""
    with isolated():
        for parameter in model.parameters():
            if not parameter.is_floating_point() or not parameter.numel():
                continue
            if parameter.numel() == max(parameter.shape, default=1):
                parameter.add_(torch.empty_like(parameter).uniform_(0.05, 0.25).copysign(parameter))
            elif not parameter.all():  # writing would end the sharing of its memory
                zeros = (parameter == 0).nonzero(as_tuple=True)
                parameter[zeros] = parameter.new_empty(len(zeros[0])).uniform_(0.01, 0.02)


def with_live_inputs(model: nn.Module, graph: Graph, route: Route) -> Route:
    """Noise in place of zeros or NaN, on which any two models agree. The route stays as it is if noise breaks it."""

    def is_dead(tensor: Tensor) -> bool:
        return tensor.is_floating_point() and tensor.numel() > 1 and not (tensor.any() and tensor.isfinite().all())

    if not any(map(is_dead, tensors_in([(step.args, step.kwargs) for step in route.program.steps]))):
        return route
    with isolated():
        live = route._replace(program=route.program.mapped(lambda x: torch.rand_like(x) if is_dead(x) else x))
    return route if try_cut(model, graph, graph.all_alive(), [live]) else live
