"""Functions that hold on to a model: hooks, lambdas and wrapped methods.

`copy.deepcopy` shares functions, so in a copy they would go on calling and changing the original.
"""

from collections.abc import Callable, Container, Iterable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any


def _contents(cell: CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


class Rebinding:
    """Enters into a deep copy's `memo` a new function for each one that refers to an object whose id is in `owned`."""

    def __init__(self, owned: Container[int], memo: dict[int, Any]) -> None:
        self.owned, self.memo = owned, memo
        self._found: list[FunctionType] = []
        self._holds: dict[int, bool] = {}

    def prepare(self, values: Iterable[Any]) -> None:
        """Call before copying these attributes."""
        for value in values:
            items = value.values() if isinstance(value, dict) else value if type(value) in (list, tuple) else [value]
            for item in items:
                if callable(item):
                    self._refers_to_model(item)

    def finish(self, copy: Callable[[Any], Any]) -> None:
        """Call afterwards, to point the new functions at the copies."""

        def rebound(value: Any) -> Any:
            return copy(value) if self._refers_to_model(value) else value

        for old in self._found:
            new = self.memo[id(old)]
            new.__defaults__ = old.__defaults__ and tuple(map(rebound, old.__defaults__))
            for before, cell in zip(old.__closure__ or (), new.__closure__ or (), strict=True):
                if cell is not before:
                    cell.cell_contents = rebound(before.cell_contents)

    def _refers_to_model(self, value: Any) -> bool:
        if isinstance(value, MethodType):
            return id(value.__self__) in self.owned
        if isinstance(value, partial):
            return any([self._refers_to_model(part) for part in (value.func, *value.args)])  # noqa: C419 (visit all)
        if not isinstance(value, FunctionType):
            return id(value) in self.owned
        if id(value) not in self._holds:
            self._holds[id(value)] = False  # a function may refer to itself
            old = value.__closure__ or ()
            cells = tuple(CellType() if any(map(self._refers_to_model, _contents(cell))) else cell for cell in old)
            has_new_cell = any(cell is not before for cell, before in zip(cells, old, strict=True))
            if sum(map(self._refers_to_model, value.__defaults__ or ())) or has_new_cell:
                new = FunctionType(value.__code__, value.__globals__, value.__name__, None, cells)
                new.__kwdefaults__ = value.__kwdefaults__
                vars(new).update(vars(value))
                self.memo[id(value)], self._holds[id(value)] = new, True
                self._found.append(value)
        return self._holds[id(value)]
