"""Weights and inputs on which a wrong cut cannot pass for want of a signal."""

import torch
from torch import Tensor, nn

from prunekit.analysis.rehearsal.trial import Route, try_cut
from prunekit.graph import Graph
from prunekit.utils.isolation import isolated
from prunekit.utils.nested import tensors_in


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
