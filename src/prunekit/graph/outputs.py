"""Which of a model's outputs must keep their width."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor

from prunekit.errors import ConfigError
from prunekit.utils.names import listing
from prunekit.utils.nested import Address, addressed, hidden_tensors


class OutputFilter:
    """Applies `ignore_outputs`. An output's path is the keys, positions and attributes that lead to it: "1.feats.0"."""

    def __init__(self, globs: Collection[str] = ()) -> None:
        self.globs = tuple(globs)
        self._paths: dict[str, None] = {}

    def fixed(self, result: Any, cache: Collection[Address] = ()) -> list[tuple[str, Tensor]]:
        """The tensors in `result` that no glob matches and that are no part of its `cache`, with their paths."""
        self._paths.update((_path(address), None) for address in cache)
        outputs = [(_path(address), tensor) for address, tensor in addressed(result) if address not in cache]
        outputs += [(type(result).__name__, tensor) for tensor in hidden_tensors(result)]
        self._paths.update((path, None) for path, _ in outputs)
        return [(path, tensor) for path, tensor in outputs if not any(_matches(path, glob) for glob in self.globs)]

    def check(self) -> None:
        """Raise if a glob has matched none of the outputs seen so far."""
        for glob in self.globs:
            if not any(_matches(path, glob) for path in self._paths):
                raise ConfigError(
                    f"The ignore_outputs pattern {glob!r} matches no output. "
                    f"The outputs' paths are {listing([repr(path) for path in self._paths], 12)}."
                )


def _path(address: Address) -> str:
    return ".".join(map(str, address))


def _matches(path: str, glob: str) -> bool:
    """A container that matches takes everything in it along."""
    return fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}.*")
