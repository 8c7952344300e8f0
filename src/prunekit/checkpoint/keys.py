"""Matching the keys of a file to those of a model, where each may have its own prefix ("net.", "module.")."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from prunekit.errors import CheckpointError
from prunekit.utils.names import without_compile_wrapper


def may_be_absent(key: str) -> bool:
    """Whether `key` is BatchNorm's step counter, which older files and frozen norms lack."""
    return key.endswith("num_batches_tracked")


def prefixes(key: str) -> Iterator[str]:
    """The prefixes of a key: '', 'a.' and 'a.b.' for 'a.b.c'."""
    yield ""
    yield from (key[: index + 1] for index, character in enumerate(key) if character == ".")


def common_prefixes(keys: Collection[str]) -> list[str]:
    first = next(iter(keys), "")
    return [prefix for prefix in prefixes(first) if all(key.startswith(prefix) for key in keys)]


def dotted(prefix: str) -> str:
    return prefix if not prefix or prefix.endswith(".") else f"{prefix}."


@dataclass(frozen=True)
class PrefixMatch:
    """A key of the part is a key of the whole once `removed` is taken off its front and `added` is put there.

    Attributes:
        missing: The part's keys that the whole lacks.
        extra: The whole's keys under `added` that the part lacks.
    """

    removed: str = ""
    added: str = ""
    missing: list[str] = field(default_factory=list)
    extra: list[str] = field(default_factory=list)

    def rename(self, key: str) -> str:
        """The whole's key for one of the part's."""
        return self.added + without_compile_wrapper(key).removeprefix(self.removed)

    def reversed(self) -> "PrefixMatch":
        return PrefixMatch(self.added, self.removed)


def match_prefix(
    part: Collection[str],
    whole: Collection[str],
    source: str,
    *,
    removed: str | None = None,
    added: str | None = None,
    exact: bool = False,
    optional: Collection[str] = (),
    tolerance: float = 0,
) -> PrefixMatch:
    """The prefixes under which `part` lies in `whole` with the fewest faults. Of equals, the one that removes least.

    Args:
        source: What to call the file in the error for several equally good fits.
        removed, added: Fix that prefix, instead of inferring it.
        exact: Count extra keys as faults too, not only missing ones.
        optional: Keys of the part that may be missing.
        tolerance: With more faults than this nothing fits, so the match only explains why and is never ambiguous.
    """
    required = [key for key in part if key not in optional and not may_be_absent(key)]
    splits = [(start, key.removeprefix(start)) for key in whole for start in prefixes(key)]
    sizes = Counter(start for start, _ in splits)
    faults: dict[tuple[str, str], int] = {}
    for front in common_prefixes(part) if removed is None else [dotted(removed)]:
        known, needed = ({key.removeprefix(front) for key in keys} for keys in (part, required))
        shared = Counter(start for start, rest in splits if rest in known)
        found = Counter(start for start, rest in splits if rest in needed)
        for start in sorted({"", *shared}) if added is None else [dotted(added)]:
            faults[front, start] = len(needed) - found[start] + exact * (sizes[start] - shared[start])

    def rank(pair: tuple[str, str]) -> tuple[int, int, bool]:
        return faults[pair], len(pair[0]), pair != ("", "")

    best = min(faults, key=rank)
    fits = [start or front for front, start in faults if rank((front, start)) == rank(best)]
    if faults[best] <= tolerance and len(fits) > 1:
        raise CheckpointError(
            f"{source} fits the model under more than one prefix: {', '.join(map(repr, fits[:5]))}. "
            "Pass prefix=... to choose the file's part, or pass the submodule that it belongs to."
        )
    front, start = best
    renamed, present = {start + key.removeprefix(front) for key in part}, set(whole)
    missing = [key for key in required if start + key.removeprefix(front) not in present]
    return PrefixMatch(front, start, missing, [key for key in whole if key.startswith(start) and key not in renamed])


def weights_for(keys: Collection[str], weights: Mapping[str, Any], source: str) -> dict[str, Any]:
    """The part of `weights` whose prefix gives most of `keys`, without it. All of them if none gives half."""
    weights = {without_compile_wrapper(key): value for key, value in weights.items()}
    match = match_prefix(keys, weights, source, removed="", tolerance=len(keys) / 2)
    prefix = match.added if len(match.missing) <= len(keys) / 2 else ""
    return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
