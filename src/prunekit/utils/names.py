"""Module paths and state_dict keys, as users see them."""

from collections.abc import Collection


def without_compile_wrapper(key: str) -> str:
    """A key or module path without the level that `torch.compile` adds."""
    from prunekit.utils.torch_compat import COMPILED_CHILD  # here, so that `prunekit data` starts without torch

    return ".".join(part for part in key.split(".") if part != COMPILED_CHILD)


def listing(keys: Collection[str], most: int = 6) -> str:
    shown = ", ".join(list(keys)[:most])
    return shown if len(keys) <= most else f"{shown} and {len(keys) - most} more"


def is_within(path: str, outer: str) -> bool:
    """Whether a module's path is `outer`, or lies below it."""
    return not outer or f"{path}.".startswith(f"{outer}.")
