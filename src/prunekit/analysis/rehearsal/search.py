"""Which cuts to try, and which group to blame when one fails."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np
import torch
from torch import Tensor, nn

from prunekit.analysis.rehearsal.trial import Failure, Route, try_cut
from prunekit.graph import Graph, Tracer, resolve
from prunekit.graph.reasons import REHEARSAL, FreezeReason
from prunekit.graph.rules.mixing import EMBEDDING
from prunekit.utils.isolation import isolated
from prunekit.utils.nested import tensors_in

_RAISED_FLOORS = (2, 8, 32)
_UNREPEATABLE = FreezeReason(REHEARSAL, "cannot be rehearsed: two runs of the model disagree")

Counts = dict[int, int]  # how many units a group keeps, by its place in the graph


def rehearse(copy: nn.Module, graph: Graph, paths: Sequence[Route]) -> None:
    """Freeze the groups of `graph` that cannot be cut, and raise the floor of those that cannot be cut far.

    The values of `copy` are changed.
    """
    _perturb_weights(copy)
    search = _Search(copy, graph, [_with_live_inputs(copy, graph, path) for path in paths])
    sizes = [group.size for group in graph.groups]
    # Unequal widths show a hidden coupling, one unit less a rounding, and the floor a small dependence on the width.
    search.settle(_unequal_counts(sizes), at_floor=False)
    search.settle([size - 1 for size in sizes], at_floor=False)
    if search.fails([1] * len(sizes)):
        # Single channels trouble `squeeze()` and batch statistics, often in every block: too many to find one by one.
        for group in graph.groups:
            group.fewest = min(group.size, 2 if group.unit_width == 1 else 1)
        search.settle([group.fewest for group in graph.groups], at_floor=True)
    for whole in _separating_sets([g.first for g in graph.groups if g.is_cropped and not g.frozen_because]):
        search.settle([g.size if g.first in whole else g.fewest for g in graph.groups], at_floor=True)


def _unequal_counts(sizes: list[int]) -> list[int]:
    """Random, and as far as possible different for groups of one size."""
    generator = np.random.default_rng(0)
    turns = {size: cycle(generator.permutation(range(max(1, size // 4), max(2, size))).tolist()) for size in set(sizes)}
    return [next(turns[size]) for size in sizes]


def _separating_sets(items: list[int]) -> list[set[int]]:
    """All of them, and a few subsets such that each item is once in a subset that lacks any given other."""
    bits = range(max(0, len(items) - 1).bit_length())
    halves = [{item for at, item in enumerate(items) if at >> bit & 1 == side} for bit in bits for side in (0, 1)]
    return [set(items), *halves] if items else []


def _perturb_weights(model: nn.Module) -> None:
    """Leave no weight at zero and no two channels alike, since either would hide a fault."""
    with isolated():
        for parameter in model.parameters():
            if not parameter.is_floating_point() or not parameter.numel():
                continue
            if parameter.numel() == max(parameter.shape, default=1):
                parameter.add_(torch.empty_like(parameter).uniform_(0.05, 0.25).copysign(parameter))
            else:
                zeros = (parameter == 0).nonzero(as_tuple=True)
                parameter[zeros] = parameter.new_empty(len(zeros[0])).uniform_(0.01, 0.02)


def _with_live_inputs(model: nn.Module, graph: Graph, path: Route) -> Route:
    """Noise in place of zeros or NaN, on which any two models agree. The path stays as it is if noise breaks it."""

    def is_dead(tensor: Tensor) -> bool:
        return tensor.is_floating_point() and tensor.numel() > 1 and not (tensor.any() and tensor.isfinite().all())

    if not any(map(is_dead, tensors_in([(step.args, step.kwargs) for step in path.program.steps]))):
        return path
    with isolated():
        live = path._replace(program=path.program.mapped(lambda x: torch.rand_like(x) if is_dead(x) else x))
    return path if try_cut(model, graph, graph.all_alive(), [live]) else live


class _Search:
    def __init__(self, model: nn.Module, graph: Graph, paths: Sequence[Route]) -> None:
        self.model, self.graph, self.paths = model, graph, list(paths)
        self._repeatable: list[Route] = []

    def _for_prunable(self, wanted: list[int]) -> Counts:
        groups = enumerate(self.graph.groups)
        return {
            place: wanted[place] for place, group in groups if not group.frozen_because and wanted[place] < group.size
        }

    def fails(self, wanted: list[int]) -> bool:
        counts = self._for_prunable(wanted)
        return bool(counts and self._try(counts, self.paths))

    def settle(self, wanted: list[int], *, at_floor: bool) -> None:
        counts = self._for_prunable(wanted)
        while counts and self.paths and (failure := self._try(counts, self.paths)):
            if self._drop_if_unrepeatable(failure.path):
                counts = {place: count for place, count in counts.items() if place in self._for_prunable(wanted)}
                continue
            place, failure = self._culprit(counts, failure)
            group = self.graph.groups[place]
            floor = self._higher_floor(place, counts[place]) if at_floor else None
            if floor is None:
                text = f"{EMBEDDING}, and " * group.narrows_attention + failure.reason.text
                group.freeze_reason = replace(failure.reason, text=text)
                del counts[place]
            else:
                group.fewest = counts[place] = floor

    def _drop_if_unrepeatable(self, path: Route) -> bool:
        """A path that fails with nothing cut can prove nothing, so the groups that need its proof are frozen."""
        if any(path is known for known in self._repeatable) or not self._try({}, [path]):
            self._repeatable.append(path)
            return False
        self.paths = [other for other in self.paths if other is not path]
        alone = path.layers.difference(*(other.layers for other in self.paths))
        layers = [layer for name, layer in self.graph.layers.items() if name in alone]
        unproven = {
            place for at in layers for units in (at.inputs, at.outputs) for place in self.graph.groups_in(units)
        }
        for group in [self.graph.groups[place] for place in unproven] if self.paths else self.graph.groups:
            group.freeze_reason = group.freeze_reason or _UNREPEATABLE
        return True

    def _try(self, counts: Counts, paths: Sequence[Route]) -> Failure | None:
        alive = self.graph.all_alive()
        for place, count in counts.items():
            group = self.graph.groups[place]
            alive[group.first + np.random.default_rng(place).permutation(group.size)[count:]] = False
        return try_cut(self.model, self.graph, alive, paths)

    def _culprit(self, counts: Counts, failure: Failure) -> tuple[int, Failure]:
        near = [layer for layer in self.graph.layers.values() if layer.weight in failure.weights]
        sides = [*(layer.inputs for layer in reversed(near)), *(layer.outputs for layer in near)]
        suspects = dict.fromkeys(place for units in sides for place in self.graph.groups_in(units) if place in counts)
        for place in list(suspects)[:4]:
            if alone := self._try({place: counts[place]}, [failure.path]):
                return place, alone
        # The shortest run of groups that fails ends in a culprit, even one that only fails beside others.
        order = list(counts)
        passes, fails = 0, len(order)
        while fails - passes > 1:
            middle = (passes + fails) // 2
            if found := self._try({place: counts[place] for place in order[:middle]}, [failure.path]):
                fails, failure = middle, found
            else:
                passes = middle
        return order[fails - 1], failure

    def _higher_floor(self, place: int, failed: int) -> int | None:
        """A width that works, and so does the next."""
        for floor in _RAISED_FLOORS:
            fits = failed < floor < self.graph.groups[place].size
            if fits and not any(self._try({place: count}, self.paths) for count in (floor, floor + 1)):
                return floor
        return None


def proven_graph(copy: nn.Module, tracer: Tracer, routes: Sequence[Route]) -> Graph:
    """The groups that `tracer` has found, rehearsed on `copy`, whose values are changed."""
    graph = resolve(tracer, copy)
    rehearse(copy, graph, routes)
    return graph
