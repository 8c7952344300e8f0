"""Finding the teacher's counterpart of a tensor of the student."""

from collections.abc import Sequence
from itertools import takewhile

import torch
from torch import Tensor, nn

from prunekit.distill.alignment import kept_at
from prunekit.distill.automatic.heads import LossGraph, selects_rows
from prunekit.distill.automatic.module_outputs import ModuleOutput, ModuleOutputs
from prunekit.distill.terms import Delivery
from prunekit.surgery.cut import Cut
from prunekit.utils.names import without_compile_wrapper

Prefixes = tuple[list[str], list[str]]  # the path of one network within the student, and within the teacher


class Matching:
    """Pairs the outputs of two passes on the same batch.

    Attributes:
        is_copy: Whether the teacher has the student's weights, so that their hidden channels mean the same.
    """

    def __init__(
        self,
        ours: ModuleOutputs,
        theirs: ModuleOutputs,
        graph: LossGraph,
        cuts: Sequence[Cut],
        prefixes: Prefixes | None,
    ) -> None:
        self._student, self._theirs, self._cuts = ours.network, theirs.outputs, cuts if prefixes else []
        self._prefixes = prefixes
        self.is_copy = self._prefixes is not None
        self._by_location = {(output.call.path, output.location): output for output in theirs.outputs}

        # The teacher would pick other rows: its own proposals, queries or masked patches.
        from_data = graph.after(output.node for output in ours.outputs if output.shape[0] == ours.samples)
        self._picked = graph.after(filter(selects_rows, from_data))
        # One row a sample has pooled them again, as a classifier does after patch dropout.
        self._picked -= {output.node for output in ours.outputs if output.shape[:-1] == (ours.samples,)}
        self._deliveries: list[tuple[set[object], Delivery]] = []
        for pooled in ours.outputs:
            if pooled.call.boxes is None:
                continue
            later = graph.after([pooled.node])
            self._picked |= later
            match = self._by_path(pooled)
            if match and match.call.boxes_source and ours.input_shape == theirs.input_shape:
                self._deliveries.append((later, Delivery(match.call.boxes_source, pooled.call.boxes, "student")))

    def delivery(self, output: ModuleOutput) -> Delivery | None:
        """What makes the teacher score the student's regions, if `output` has one row a region."""
        return next((delivery for later, delivery in self._deliveries if output.node in later), None)

    def by_name(self, output: ModuleOutput) -> ModuleOutput | None:
        """The output of the teacher's module of the same name, if it has the shape that `output` had before any cut."""
        match = self._by_path(output)
        if match is None:
            return None
        if self.delivery(output):
            return match if match.shape[1:] == output.shape[1:] else None
        shape = list(match.shape)
        for cut in self._cuts:
            if calls := kept_at(cut, self._student, output.call.module, False)[output.call.number :]:
                for axis, kept in calls[0].get(output.address, {}).items():
                    shape[axis] = len(kept)
        return match if shape == list(output.shape) and output.node not in self._picked else None

    def by_shape(self, output: ModuleOutput, *, logits: bool) -> ModuleOutput | None:
        """What a separate teacher returns in this shape, if that is one tensor."""
        if self.is_copy or output.node in self._picked:
            return None
        values = {other: other.value for other in self._theirs if other.value is not None}
        returned = [other for other in values if other.shape == output.shape and other.call is self._theirs[-1].call]
        if not returned or not all(torch.equal(values[other], values[returned[0]]) for other in returned):
            return None
        last_layer = next((other for other in reversed(values) if other.is_from_layer), None)
        if logits and _is_within_0_and_1(values[returned[0]]):
            if last_layer is None:
                return None
            if not _is_within_0_and_1(values[last_layer]):  # the teacher ends in a softmax or a sigmoid
                return last_layer if last_layer.shape == output.shape else None
        return returned[0]

    def _by_path(self, output: ModuleOutput) -> ModuleOutput | None:
        parts = _parts(output.call.path)
        if self._prefixes is not None:
            ours, theirs = self._prefixes
            path = ".".join([*theirs, *parts[len(ours) :]])
            return self._by_location.get((path, output.location)) if parts[: len(ours)] == ours else None
        # A separate teacher: the longest ending that the paths share, unless it is only a position in a Sequential.
        endings = {
            other: _shared_ending(parts, _parts(other.call.path))
            for other in self._theirs
            if other.location == output.location and other.shape[1:] == output.shape[1:]
        }
        named = {other: len(ending) for other, ending in endings.items() if not all(map(str.isdigit, ending))}
        best = [other for other, length in named.items() if length == max(named.values())]
        return best[0] if len(best) == 1 else None


def _is_within_0_and_1(values: Tensor) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1)


def _parts(path: str) -> list[str]:
    return path.split(".") if path else []


def _shared_ending(first: list[str], second: list[str]) -> list[str]:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return [part for part, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]


def _is_equal(ours: Tensor, theirs: Tensor) -> bool:
    is_lazy = nn.parameter.is_lazy(ours) or nn.parameter.is_lazy(theirs)
    return not is_lazy and torch.equal(ours, theirs.to(ours))


def prefixes_of_copy(student: nn.Module, teacher: nn.Module) -> Prefixes | None:
    """Where the same network lies in each, if the two have equal weights."""
    ours, theirs = (dict(network.named_parameters()) for network in (student, teacher))
    if len(ours) != len(theirs) or not ours or not all(map(_is_equal, ours.values(), theirs.values())):
        return None
    first, second = (_parts(without_compile_wrapper(next(iter(names)))) for names in (ours, theirs))
    shared = len(_shared_ending(first, second))
    return first[: len(first) - shared], second[: len(second) - shared]
