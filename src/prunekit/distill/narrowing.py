"""Keeping the terms in step with a student that is being pruned."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from prunekit.distill.channels import modules_of, route_of, stateful
from prunekit.distill.taps import Feature, Place, Taps
from prunekit.distill.terms import Tap, Term, as_tap
from prunekit.distill.values import Arguments
from prunekit.errors import ConfigError
from prunekit.surgery import shrink
from prunekit.surgery.cut import Cut, KeptAxes
from prunekit.surgery.tensors import slots
from prunekit.utils.names import plain
from prunekit.utils.nested import Address

# For each axis that has shrunk: its size when distillation began, and which of those indices are left.
Survivors = dict[int, tuple[int, list[int]]]


class Narrowing:
    """Slices the teacher's features to the student's channels, and shrinks connectors and losses with them.

    A module that serves several tensors keeps the channels that any of them still has, and one whose layout is not
    known keeps all. A tensor with fewer channels than its modules is widened with zeros, as in the zeroed twin.
    """

    def __init__(self, terms: Sequence[Term], taps: Taps) -> None:
        self._terms, self._taps = terms, taps
        self._routes = [route_of(term) for term in terms]
        self._teams = _sharing_modules(terms)
        self._survivors: list[dict[Place, Survivors]] = [{} for _ in terms]
        self._held: list[KeptAxes] = [{} for _ in terms]  # what a term's modules take, on the axes where they shrank
        self._feature_shapes: list[dict[Place, torch.Size]] = [{} for _ in terms]
        self._weight_shapes = _weight_shapes(taps.network)
        self._indices: dict[tuple[Any, ...], tuple[Tensor, Tensor | None, int]] = {}

    def align(self, index: int, feature: Feature, teacher: Tensor) -> tuple[Tensor, Tensor]:
        """One pair of the term at `index`, as its connectors and its loss take it."""
        place, student = feature
        self._feature_shapes[index][place] = student.shape
        known = self._survivors[index]
        if known and place not in known:  # a call more than the pruner saw
            place = next((other for other in reversed(known) if other[1] == place[1]), place)
        for axis, (size, _) in known.get(place, {}).items():
            kept, positions, width = self._index_tensors(index, place, axis, student.device)
            if self._routes[index].reaches_teacher and teacher.shape[axis : axis + 1] == (size,):
                teacher = _widened(teacher.index_select(axis, kept), axis, positions, width)
            student = _widened(student, axis, positions, width)
        return student, teacher

    def _index_tensors(
        self, index: int, place: Place, axis: int, device: torch.device
    ) -> tuple[Tensor, Tensor | None, int]:
        key = (index, place, axis, device)
        if key not in self._indices:
            size, kept = self._survivors[index][place][axis]
            has_modules = any(index in team for team in self._teams)
            held = self._held[index].get(axis, list(range(size))) if has_modules else kept
            positions = None if held == kept else torch.tensor(_positions(kept, held), device=device)
            self._indices[key] = (torch.tensor(kept, device=device), positions, len(held))
        return self._indices[key]

    def follow(self, cut: Cut, optimizers: Iterable[Optimizer]) -> None:
        optimizers = list(optimizers)
        for index, term in enumerate(self._terms):
            for place, axes in kept_by_place(cut, self._taps, as_tap(term.student)).items():
                survivors = self._survivors[index].setdefault(place, {})
                for axis, kept in axes.items():
                    if axis in survivors:
                        size, before = survivors[axis]
                        survivors[axis] = (size, [before[position] for position in kept])
                    else:
                        survivors[axis] = (self._size_before(cut, index, place, axis, kept), list(kept))
        for team in self._teams:
            self._shrink_modules(team, optimizers)
        self._weight_shapes = _weight_shapes(self._taps.network)
        self._indices.clear()

    def _size_before(self, cut: Cut, index: int, place: Place, axis: int, kept: list[int]) -> int:
        if place in self._feature_shapes[index]:
            return self._feature_shapes[index][place][axis]
        # No step has shown this tensor yet, but the layer that makes or takes it lost the same indices.
        sizes = (
            self._weight_shapes[plain(key)][weight_axis]
            for key, axes in cut.kept.items()
            for weight_axis, indices in axes.items()
            if list(indices) == list(kept) and plain(key) in self._weight_shapes
        )
        return next(sizes, max(kept) + 1)

    def _shrink_modules(self, team: list[int], optimizers: list[Optimizer]) -> None:
        tensors = [survivors for index in team for survivors in self._survivors[index].values()]
        axes = {axis for survivors in tensors for axis in survivors}
        if len(axes) != 1 or not all(tensors) or not all(self._routes[index].is_understood for index in team):
            return
        (axis,) = axes
        before = self._held[team[0]].get(axis, list(range(tensors[0][axis][0])))
        held = sorted({channel for survivors in tensors for channel in survivors[axis][1]})
        targets = [target for index in team for target in self._routes[index].axes]
        fits = all(
            (axis == 1 or isinstance(module, nn.Linear)) and slots(module)[key].tensor.shape[along] == len(before)
            for module, key, along in targets
        )
        if fits and held != before:
            positions = _positions(held, before)
            owners = nn.ModuleList(dict.fromkeys(module for module, _, _ in targets))
            kept: dict[str, KeptAxes] = {}
            for module, key, along in targets:
                kept.setdefault(f"{list(owners).index(module)}.{key}", {})[along] = positions
            shrink(owners, kept, optimizers)
            for index in team:
                self._held[index] = {axis: held}

    def state_dict(self) -> dict[str, Any]:
        return {
            "survivors": [{place: dict(axes) for place, axes in term.items()} for term in self._survivors],
            "held": [dict(held) for held in self._held],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._survivors = [{place: dict(axes) for place, axes in term.items()} for term in state["survivors"]]
        self._held = [dict(held) for held in state["held"]]
        self._weight_shapes = _weight_shapes(self._taps.network)
        self._feature_shapes = [{} for _ in self._terms]
        self._indices.clear()


def kept_by_place(cut: Cut, taps: Taps, tap: Tap) -> dict[Place, KeptAxes]:
    """What `cut` left of each tensor that `tap` gives."""
    calls = list(enumerate(cut.kept_at(tap.path, tap.input)))
    if tap.call is not None:
        calls = calls[tap.call :][:1] if tap.call >= -len(calls) else []
    found = {}
    for call, by_address in calls:
        try:
            start = taps.select(tap, _outline(by_address))[0]
        except ConfigError:  # the next step says so, and lists the real items
            continue
        found.update({(call, at): axes for at, axes in by_address.items() if at[: len(start)] == start})
    return found


def _outline(addresses: Iterable[Address]) -> Arguments:
    """Nested dicts with the keys of the value that had tensors at these addresses."""
    outline = Arguments()
    for address in addresses:
        level: dict[Any, Any] = outline
        for key in address:
            level = level.setdefault(key, {})
    return outline


def _sharing_modules(terms: Sequence[Term]) -> list[list[int]]:
    """The terms that have weights, grouped so that those with a module in common are together."""
    teams: list[tuple[list[int], set[nn.Module]]] = []
    for index, term in enumerate(terms):
        members, modules = [index], stateful(modules_of(term))
        for team in [team for team in teams if team[1] & modules]:
            teams.remove(team)
            members, modules = team[0] + members, team[1] | modules
        if modules:
            teams.append((members, modules))
    return [members for members, _ in teams]


def _weight_shapes(network: nn.Module) -> dict[str, torch.Size]:
    return {plain(key): s.tensor.shape for key, s in slots(network).items() if not nn.parameter.is_lazy(s.tensor)}


def _positions(some: list[int], among: list[int]) -> list[int]:
    position = {channel: index for index, channel in enumerate(among)}
    return [position[channel] for channel in some]


def _widened(tensor: Tensor, axis: int, positions: Tensor | None, width: int) -> Tensor:
    if positions is None:
        return tensor
    return tensor.new_zeros((*tensor.shape[:axis], width, *tensor.shape[axis + 1 :])).index_copy(
        axis, positions, tensor
    )
