"""Which tensors of a term's connectors and loss follow the channels of the student's feature."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torch import nn

from prunekit.distill.connectors import NormConnector, ResizeConnector
from prunekit.distill.losses.base import DistillationLoss
from prunekit.distill.terms import Term
from prunekit.surgery.tensors import named_tensors
from prunekit.utils.torch_compat import ConvNd, NormBase, own_parameters

_CHANNELWISE = (
    *(ResizeConnector, nn.Upsample, nn.Identity, nn.Dropout, nn.Dropout2d),
    *(nn.AvgPool2d, nn.MaxPool2d, nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d),
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Hardswish, nn.Sigmoid, nn.Tanh),
)


@dataclass
class ChannelRoute:
    """The way that the student's channels take through one term."""

    axes: list[tuple[nn.Module, str, int]] = field(default_factory=list)  # (module, key, axis) to cut with them
    is_understood: bool = True  # if not, nothing is cut, and the feature is widened with zeros
    reaches_teacher: bool = True  # no layer on the way mixes channels, so channel c meets the teacher's channel c


def modules_of(term: Term) -> list[nn.Module]:
    return [*term.student_connectors, *term.teacher_connectors, *([term.loss] * isinstance(term.loss, nn.Module))]  # type: ignore[list-item]


def term_modules(terms: Sequence[Term]) -> nn.ModuleList:
    """The connectors and the loss of each term."""
    return nn.ModuleList(nn.ModuleList(modules_of(term)) for term in terms)


def stateful(modules: Sequence[nn.Module]) -> set[nn.Module]:
    return {slot.module for module in modules for slot in named_tensors(module).values()}


def route_of(term: Term) -> ChannelRoute:
    route = ChannelRoute()
    if not stateful(modules_of(term)):
        return route
    _walk(route, list(_layers(term.student_connectors)), input_side=True)
    if route.reaches_teacher:
        if isinstance(term.loss, nn.Module) and named_tensors(term.loss):
            axes = term.loss.channel_axes() if isinstance(term.loss, DistillationLoss) else {}
            route.axes += [(term.loss, key, axis) for key, axis in axes.items()]
            route.is_understood &= bool(axes)
        _walk(route, list(_layers(term.teacher_connectors))[::-1], input_side=False)
    route.is_understood &= stateful(term.student_connectors).isdisjoint(stateful(term.teacher_connectors))
    return route


def _layers(connectors: Sequence[nn.Module]) -> Iterator[nn.Module]:
    for connector in connectors:
        if type(connector) is nn.Sequential:
            yield from _layers(list(connector))
        else:
            yield connector


def _walk(route: ChannelRoute, layers: list[nn.Module], *, input_side: bool) -> None:
    for layer in layers:
        if isinstance(layer, NormConnector | NormBase):
            route.axes += [(layer, key, 0) for key, slot in named_tensors(layer).items() if slot.tensor.ndim == 1]
        elif _mixes(layer):
            keys = ["weight"] if input_side else list(named_tensors(layer))
            route.axes += [(layer, key, int(input_side)) for key in keys]
            route.reaches_teacher = False
            return
        elif not isinstance(layer, _CHANNELWISE):
            route.is_understood = False
            if named_tensors(layer):
                route.reaches_teacher = False
                return


def _mixes(layer: nn.Module) -> bool:
    is_plain_conv = isinstance(layer, ConvNd) and layer.groups == 1 and not layer.transposed
    return (is_plain_conv or isinstance(layer, nn.Linear)) and type(own_parameters(layer).get("weight")) is nn.Parameter
