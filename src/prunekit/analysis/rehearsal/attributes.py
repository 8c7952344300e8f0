"""Finding, by their values, the numbers that parents keep about their children's widths.

Many numbers equal a width by chance: a batch size, an image size. So only three kinds follow a group from the start:
the count and the total width of heads, a split size, and the length of a constant buffer. Any other does only if a cut
fails without it and passes with it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations

from torch import nn

from prunekit.graph.groups import Units
from prunekit.graph.resolve import Resolution
from prunekit.surgery import attribute_uses as uses
from prunekit.surgery.parent_attributes import key_of, numbers_of
from prunekit.utils.names import is_within

_MOST_CHANGES, _MOST_KINDS = 3, 4  # in one attempt, and among all attempts for one group

Source = tuple[str, str, int]  # an axis: the path of its tensor or module, what kind of axis, and which one
Kind = tuple[type, str]  # a class and an attribute. What holds for one instance is tried on the others.
Change = tuple[Kind, Source | None]


@dataclass
class _Number:
    kind: Kind
    options: dict[Source, Units]  # the axes within its module that are as long, by paths relative to that module
    is_read: bool
    follows: Source | None
    is_proven: bool = False


class AttributeSearch:
    """Keeps `graph.attributes` at the best guess so far."""

    def __init__(self, model: nn.Module, resolution: Resolution) -> None:
        self.graph = resolution.graph
        self.changes = 0
        self._buffers = resolution.buffers
        self._failed: set[tuple[Change, ...]] = set()
        self._numbers: dict[str, _Number] = {}
        by_length: dict[int, list[tuple[Source, Units]]] = defaultdict(list)
        for source, units in _axes(resolution):
            if self.graph.groups_in(units):
                by_length[len(units)].append((source, units))
        modules = dict(model.named_modules())
        for path, module in modules.items():
            for name, value in numbers_of(module).items():
                options = dict(_within(path, by_length.get(value, [])))
                if options and key_of(path, name) not in self._buffers:
                    readers = [other for above, other in modules.items() if is_within(path, above)]
                    is_read = any(uses.attribute_of(name) in uses.names_read(reader) for reader in readers)
                    splits_heads = any(self._heads(units) for _, units in resolution.parts.get(path, []))
                    first = self._first_guess(module, name, options, splits_heads)
                    self._numbers[key_of(path, name)] = _Number((type(module), name), options, is_read, first)
        self._write()

    def _heads(self, units: Units) -> int:
        """How many heads the group of these units has; 0 unless there is one such group."""
        group_indices = self.graph.groups_in(units)
        return self.graph.groups[group_indices[0]].heads if len(group_indices) == 1 else 0

    def _first_guess(self, module: nn.Module, name: str, options: dict[Source, Units], splits: bool) -> Source | None:
        attribute = uses.attribute_of(name)
        if uses.names_head_count(attribute) and (splits or "head" in attribute):
            fits = [source for source, units in options.items() if len(units) <= self._heads(units)]
        elif splits and uses.names_attention_width(attribute):
            fits = [s for s, units in options.items() if s[1] == "tensor" and 0 < self._heads(units) < len(units)]
        elif attribute in uses.size_arguments(module) and uses.names_width(attribute) is not False:
            fits = [source for source in options if source[:2] == ("", "split")]
        else:
            fits = []
        is_unique = len({tuple(self.graph.groups_in(options[source])) for source in fits}) == 1
        return fits[0] if is_unique else None

    def _write(self) -> None:
        followed = {key: number.options[number.follows] for key, number in self._numbers.items() if number.follows}
        self.graph.attributes = {**self._buffers, **followed}

    def mend(self, group_index: int, passes: Callable[[], bool]) -> bool:
        """Look for the fewest changes to what follows the group at `group_index` with which its cut `passes`."""
        candidates = self._changes_for(group_index)
        for count in range(1, _MOST_CHANGES + 1):
            for changes in combinations(candidates, count):
                if changes not in self._failed and self._attempt(dict(changes), group_index, passes):
                    self.changes += 1
                    return True
                self._failed.add(changes)
        return False

    def _changes_for(self, group_index: int) -> list[Change]:
        changes: dict[Kind, Source | None] = {}
        for _, number in sorted(self._numbers.items(), key=lambda item: _unlikeliness(item[0])):
            held = [source for source, units in number.options.items() if group_index in self.graph.groups_in(units)]
            if held and number.is_read and not number.is_proven:
                changes.setdefault(number.kind, None if number.follows in held else held[0])
        return list(changes.items())[:_MOST_KINDS]

    def _attempt(self, changes: dict[Kind, Source | None], group_index: int, passes: Callable[[], bool]) -> bool:
        numbers = [number for number in self._numbers.values() if number.kind in changes and not number.is_proven]
        before = [number.follows for number in numbers]
        for number in numbers:
            if (source := changes[number.kind]) is None or source in number.options:
                number.follows = source
        self._write()
        if passes():
            for number in numbers:
                number.is_proven = any(group_index in self.graph.groups_in(units) for units in number.options.values())
            return True
        for number, source in zip(numbers, before, strict=True):
            number.follows = source
        self._write()
        return False


def _unlikeliness(key: str) -> tuple[int, int]:
    """Names of widths come first, and of equals the innermost."""
    return {True: 0, None: 1, False: 2}[uses.names_width(key.rpartition(".")[2])], -key.count(".")


def _axes(resolution: Resolution) -> Iterator[tuple[Source, Units]]:
    graph = resolution.graph
    for path, parts in resolution.parts.items():
        yield from (((path, made_by, index), units) for index, (made_by, units) in enumerate(parts))
    for key, axes in graph.tensors.items():
        yield from (((key, "tensor", axis), units) for axis, units in axes.items())
    for (path, is_input), calls in graph.boundaries.items():
        for axes in list(calls[0].values())[:1]:
            yield from (((path, "input" if is_input else "output", axis), units) for axis, units in axes.items())


def _within(path: str, axes: list[tuple[Source, Units]]) -> Iterator[tuple[Source, Units]]:
    for (owner, kind, index), units in axes:
        if is_within(owner, path):
            yield (owner.removeprefix(path).removeprefix("."), kind, index), units
