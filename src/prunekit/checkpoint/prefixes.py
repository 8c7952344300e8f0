"""Finding one set of keys inside another, where each has its own prefix ("net.", "module.")."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from prunekit.checkpoint.keys import common_prefixes, dotted, may_be_absent, only_fit, prefixes


@dataclass(frozen=True)
class PrefixMatch:
    """A key of the part is a key of the whole once `removed` is taken off its front and `added` is put there.

    Attributes:
        missing: The part's keys that the whole lacks.
        extra: The whole's keys under `added` that the part lacks.
    """

    removed: str
    added: str
    missing: list[str]
    extra: list[str]

    def rename(self, key: str) -> str:
        return self.added + key.removeprefix(self.removed)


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
    places = [(start, key.removeprefix(start)) for key in whole for start in prefixes(key)]
    sizes = Counter(start for start, _ in places)
    faults: dict[tuple[str, str], int] = {}
    for front in common_prefixes(part) if removed is None else [dotted(removed)]:
        known, needed = ({key.removeprefix(front) for key in keys} for keys in (part, required))
        shared = Counter(start for start, rest in places if rest in known)
        found = Counter(start for start, rest in places if rest in needed)
        for start in sorted({"", *shared}) if added is None else [dotted(added)]:
            faults[front, start] = len(needed) - found[start] + exact * (sizes[start] - shared[start])

    def rank(pair: tuple[str, str]) -> tuple[int, int, bool]:
        return faults[pair], len(pair[0]), pair != ("", "")

    best = min(faults, key=rank)
    if faults[best] <= tolerance:
        only_fit([pair[::-1] for pair in faults if rank(pair) == rank(best)], source)
    front, start = best
    renamed, present = {start + key.removeprefix(front) for key in part}, set(whole)
    missing = [key for key in required if start + key.removeprefix(front) not in present]
    return PrefixMatch(front, start, missing, [key for key in whole if key.startswith(start) and key not in renamed])
