"""Matching the keys of a file to the keys of a model."""

from collections.abc import Collection, Iterator

from prunekit.errors import CheckpointError


def may_be_absent(key: str) -> bool:
    """BatchNorm's step counter, which older files and frozen norms lack."""
    return key.endswith("num_batches_tracked")


def prefixes(key: str) -> Iterator[str]:
    """'', 'a.' and 'a.b.' for 'a.b.c'."""
    yield ""
    yield from (key[: index + 1] for index, character in enumerate(key) if character == ".")


def common_prefixes(keys: Collection[str]) -> list[str]:
    first = next(iter(keys), "")
    return [prefix for prefix in prefixes(first) if all(key.startswith(prefix) for key in keys)]


def dotted(prefix: str) -> str:
    return prefix if not prefix or prefix.endswith(".") else f"{prefix}."


def only_fit(fits: list[tuple[str, str]], what: str) -> tuple[str, str]:
    """The one (file prefix, model prefix) pair that fits."""
    if len(fits) > 1:
        options = ", ".join(repr(theirs or ours) for theirs, ours in fits[:5])
        raise CheckpointError(
            f"{what} fits the model under more than one prefix: {options}. "
            "Pass prefix=... to choose the file's part, or pass the submodule that it belongs to."
        )
    return fits[0]
