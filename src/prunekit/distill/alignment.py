"""Following a pruner's cuts: in the teacher's features, and in connectors and trainable losses."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from prunekit.distill.connectors import NormConnector, ResizeConnector
from prunekit.distill.losses.base import DistillationLoss
from prunekit.distill.taps import Feature, Location, Taps
from prunekit.distill.terms import Tap, Term, as_tap
from prunekit.distill.values import Arguments
from prunekit.errors import ConfigError
from prunekit.surgery import shrink
from prunekit.surgery.cut import Cut, KeptAxes
from prunekit.surgery.tensors import named_tensors
from prunekit.utils.names import without_compile_wrapper
from prunekit.utils.nested import Address
from prunekit.utils.torch_compat import COMPILED_CHILD, ConvNd, NormBase, own_parameters

# For each axis that has shrunk: its size when distillation began, and which of those indices are left.
KeptChannels = dict[int, tuple[int, list[int]]]
_CHANNELWISE = (
    *(ResizeConnector, nn.Upsample, nn.Identity, nn.Dropout, nn.Dropout2d),
    *(nn.AvgPool2d, nn.MaxPool2d, nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d),
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Hardswish, nn.Sigmoid, nn.Tanh),
)


class ChannelAlignment:
    """Slices the teacher's features to the student's channels, and shrinks connectors and losses with them.

    A module that serves several tensors keeps the channels that any of them still has, and one whose layout is not
    known keeps all. A tensor with fewer channels than its modules is widened with zeros, as in the zeroed twin.
    """

    def __init__(self, terms: Sequence[Term], taps: Taps) -> None:
        self._terms, self._taps = terms, taps
        self._routes = [route_of(term) for term in terms]
        self._term_groups = _sharing_modules(terms)
        self._kept: list[dict[Location, KeptChannels]] = [{} for _ in terms]
        self._held: list[KeptAxes] = [{} for _ in terms]  # what a term's modules take, on the axes where they shrank
        self._removed: list[dict[tuple[Location, int], list[int]]] = [{} for _ in terms]  # in the order of the cuts
        self._feature_shapes: list[dict[Location, Sequence[int]]] = [{} for _ in terms]
        self._weight_shapes = _weight_shapes(taps.network)
        self._indices: dict[tuple[Any, ...], tuple[Tensor, Tensor | None, int]] = {}

    def know_shapes(self, shapes: Sequence[Mapping[Location, Sequence[int]]]) -> None:
        """Take the shapes of each term's tensors before any cut, where a cut may come before a step shows them."""
        self._feature_shapes = [dict(by_location) for by_location in shapes]

    def align(self, index: int, feature: Feature, teacher: Tensor) -> tuple[Tensor, Tensor]:
        """One pair of the term at `index`, as its connectors and its loss take it."""
        location, student = feature
        self._feature_shapes[index][location] = student.shape
        known = self._kept[index]
        if known and location not in known:  # a call more than the pruner saw
            location = next((other for other in reversed(known) if other[1] == location[1]), location)
        for axis, (size, channels) in list(known.get(location, {}).items()):
            if student.shape[axis : axis + 1] > (len(channels),):
                self._undo_cuts(index, location, axis, student.shape[axis])
            kept, positions, width = self._index_tensors(index, location, axis, student.device)
            if self._routes[index].reaches_teacher and teacher.shape[axis : axis + 1] == (size,):
                teacher = _widened(teacher.index_select(axis, kept), axis, positions, width)
            student = _widened(student, axis, positions, width)
        return student, teacher

    def _undo_cuts(self, index: int, location: Location, axis: int, width: int) -> None:
        """Follow a pruner that has put an earlier, wider model back. Cuts are nested, so the width says which."""
        size, kept = self._kept[index][location][axis]
        removed, count = self._removed[index].get((location, axis), []), width - len(kept)
        if len(removed) < count or axis in self._held[index]:
            raise ConfigError(
                f"the student's tensor has {width} channels again, after a cut to {len(kept)}, and the term cannot "
                "grow back. Start a new fit from these weights, with the dense model as teacher_checkpoint."
            )
        self._kept[index][location][axis] = (size, sorted(kept + removed[-count:]))
        self._removed[index][location, axis] = removed[:-count]
        self._indices.clear()

    def _index_tensors(
        self, index: int, location: Location, axis: int, device: torch.device
    ) -> tuple[Tensor, Tensor | None, int]:
        key = (index, location, axis, device)
        if key not in self._indices:
            size, kept = self._kept[index][location][axis]
            has_modules = any(index in group for group in self._term_groups)
            held = self._held[index].get(axis, list(range(size))) if has_modules else kept
            positions = None if held == kept else torch.tensor(_positions(kept, held), device=device)
            self._indices[key] = (torch.tensor(kept, device=device), positions, len(held))
        return self._indices[key]

    def follow(self, cut: Cut, optimizers: Iterable[Optimizer]) -> None:
        optimizers = list(optimizers)
        for index, term in enumerate(self._terms):
            for location, axes in kept_by_location(cut, self._taps, as_tap(term.student)).items():
                by_axis = self._kept[index].setdefault(location, {})
                for axis, kept in axes.items():
                    if axis not in by_axis:
                        size = max(self._size_before(cut, index, location, axis, kept), max(kept) + 1)
                        by_axis[axis] = (size, list(range(size)))
                    size, before = by_axis[axis]
                    by_axis[axis] = (size, [before[position] for position in kept])
                    removed = self._removed[index].get((location, axis), [])
                    self._removed[index][location, axis] = removed + sorted(set(before) - set(by_axis[axis][1]))
        for group in self._term_groups:
            self._shrink_modules(group, optimizers)
        self._weight_shapes = _weight_shapes(self._taps.network)
        self._indices.clear()

    def _size_before(self, cut: Cut, index: int, location: Location, axis: int, kept: list[int]) -> int:
        if location in self._feature_shapes[index]:
            return self._feature_shapes[index][location][axis]
        # No step has shown this tensor yet, but the layer that makes or takes it lost the same indices.
        sizes = (
            self._weight_shapes[without_compile_wrapper(key)][weight_axis]
            for key, axes in cut.kept.items()
            for weight_axis, indices in axes.items()
            if list(indices) == list(kept) and without_compile_wrapper(key) in self._weight_shapes
        )
        return next(sizes, 0)

    def _shrink_modules(self, group: list[int], optimizers: list[Optimizer]) -> None:
        tensors = [by_axis for index in group for by_axis in self._kept[index].values()]
        axes = {axis for by_axis in tensors for axis in by_axis}
        if len(axes) != 1 or not all(tensors) or not all(self._routes[index].is_understood for index in group):
            return
        (axis,) = axes
        before = self._held[group[0]].get(axis, list(range(tensors[0][axis][0])))
        held = sorted({channel for by_axis in tensors for channel in by_axis[axis][1]})
        targets = [target for index in group for target in self._routes[index].axes]
        fits = all(
            (axis == 1 or isinstance(module, nn.Linear))
            and named_tensors(module)[key].tensor.shape[along] == len(before)
            for module, key, along in targets
        )
        if fits and held != before:
            positions = _positions(held, before)
            owners = nn.ModuleList(dict.fromkeys(module for module, _, _ in targets))
            kept: dict[str, KeptAxes] = {}
            for module, key, along in targets:
                kept.setdefault(f"{list(owners).index(module)}.{key}", {})[along] = positions
            shrink(owners, kept, optimizers)
            for index in group:
                self._held[index] = {axis: held}

    def state_dict(self) -> dict[str, Any]:
        return {
            "survivors": [{location: dict(axes) for location, axes in term.items()} for term in self._kept],
            "held": [dict(held) for held in self._held],
            "removed": [dict(removed) for removed in self._removed],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._kept = [{location: dict(axes) for location, axes in term.items()} for term in state["survivors"]]
        self._held = [dict(held) for held in state["held"]]
        self._removed = [dict(removed) for removed in state.get("removed", [{}] * len(self._terms))]
        self._weight_shapes = _weight_shapes(self._taps.network)
        self._indices.clear()


def kept_by_location(cut: Cut, taps: Taps, tap: Tap) -> dict[Location, KeptAxes]:
    """What `cut` left of each tensor that `tap` gives."""
    calls = list(enumerate(kept_at(cut, taps.network, taps.modules[tap], tap.input)))
    if tap.call is not None:
        calls = calls[tap.call :][:1] if tap.call >= -len(calls) else []
    found = {}
    for call, by_address in calls:
        try:
            start = taps.select(tap, _skeleton(by_address))[0]
        except ConfigError:  # the next step says so, and lists the real items
            continue
        found.update({(call, at): axes for at, axes in by_address.items() if at[: len(start)] == start})
    return found


def kept_at(cut: Cut, network: nn.Module, module: nn.Module, is_input: bool) -> list[dict[Address, KeptAxes]]:
    """`cut.kept_at` for a module, under whichever of its paths the pruner saw it: an alias, or a compiled wrapper's."""
    paths = [path for path, each in network.named_modules(remove_duplicate=False) if each is module]
    paths += [f"{path}.{COMPILED_CHILD}".lstrip(".") for path in paths] + [
        without_compile_wrapper(path) for path in paths
    ]
    return next(filter(None, (cut.kept_at(path, is_input) for path in paths)), [])


def _skeleton(addresses: Iterable[Address]) -> Arguments:
    """Nested dicts with the keys of the value that had tensors at these addresses."""
    skeleton = Arguments()
    for address in addresses:
        level: dict[Any, Any] = skeleton
        for key in address:
            level = level.setdefault(key, {})
    return skeleton


def _sharing_modules(terms: Sequence[Term]) -> list[list[int]]:
    """The terms that have weights, grouped so that those with a module in common are together."""
    groups: list[tuple[list[int], set[nn.Module]]] = []
    for index, term in enumerate(terms):
        members, modules = [index], stateful(modules_of(term))
        for group in [group for group in groups if group[1] & modules]:
            groups.remove(group)
            members, modules = group[0] + members, group[1] | modules
        if modules:
            groups.append((members, modules))
    return [members for members, _ in groups]


def _weight_shapes(network: nn.Module) -> dict[str, torch.Size]:
    return {
        without_compile_wrapper(key): s.tensor.shape
        for key, s in named_tensors(network).items()
        if not nn.parameter.is_lazy(s.tensor)
    }


def _positions(some: list[int], among: list[int]) -> list[int]:
    position = {channel: index for index, channel in enumerate(among)}
    return [position[channel] for channel in some]


def _widened(tensor: Tensor, axis: int, positions: Tensor | None, width: int) -> Tensor:
    if positions is None:
        return tensor
    return tensor.new_zeros((*tensor.shape[:axis], width, *tensor.shape[axis + 1 :])).index_copy(
        axis, positions, tensor
    )


@dataclass
class ChannelRoute:
    """The way that the student's channels take through one term."""

    axes: list[tuple[nn.Module, str, int]] = field(default_factory=list)  # (module, key, axis) to cut with them
    is_understood: bool = True  # if not, nothing is cut, and the feature is widened with zeros
    reaches_teacher: bool = True  # no layer on the way mixes channels, so channel c meets the teacher's channel c


def modules_of(term: Term) -> list[nn.Module]:
    connectors = [*term.student_connectors, *term.teacher_connectors]
    return [*connectors, term.loss] if isinstance(term.loss, nn.Module) else connectors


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
