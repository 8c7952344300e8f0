"""Checks of the options that several parts share."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from numbers import Integral, Real
from typing import Any

import numpy as np
from torch import nn

from prunekit.errors import ConfigError, nearest
from prunekit.utils.names import without_compile_wrapper


def check_fraction(name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < value <= 1:
        hint = f" For {value}%, write {value / 100:g}." if isinstance(value, Real) and 1 < value <= 100 else ""
        raise ConfigError(f"{name}={value!r} must be a fraction above 0 and at most 1.{hint}")


def check_whole(name: str, value: int | None, *, least: int, optional: bool = False) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise ConfigError(f"{name}={value!r} must be a whole number of at least {least}.")


def plain_number(value: Any) -> Any:
    """A NumPy scalar as Python's own number, since a checkpoint that holds the former does not load."""
    return value.item() if isinstance(value, np.generic) else value


def store_plain_numbers(options: Any) -> None:
    """Apply `plain_number` to the fields of a dataclass, frozen or not."""
    vars(options).update({name: plain_number(value) for name, value in vars(options).items()})


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ConfigError(f"{name}={value!r} is not known. Choose one of {', '.join(map(repr, choices))}.")


def as_patterns(option: str, globs: str | Iterable[str]) -> tuple[str, ...]:
    patterns = tuple(globs) if isinstance(globs, Iterable) and not isinstance(globs, str) else (globs,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ConfigError(f"{option} takes globs on paths, such as ['net.head.*'], not modules or numbers.")
    return patterns


def matching_modules(model: nn.Module, option: str, globs: str | Iterable[str]) -> set[nn.Module]:
    """The modules that match under any of their names, and everything inside them."""
    modules = dict(model.named_modules(remove_duplicate=False))
    matched: set[nn.Module] = set()
    for pattern in as_patterns(option, globs):
        found = [
            m
            for path, m in modules.items()
            if fnmatchcase(without_compile_wrapper(path), pattern) or fnmatchcase(path, pattern)
        ]
        if not found:
            raise ConfigError(
                f"The {option} pattern {pattern!r} matches no module. "
                f"The nearest paths are {nearest(pattern, dict.fromkeys(map(without_compile_wrapper, modules)))}."
            )
        matched.update(inner for module in found for inner in module.modules())
    return matched


def excluded_paths(model: nn.Module, exclude: str | Iterable[str]) -> set[str]:
    matched = matching_modules(model, "exclude", exclude)
    return {path for path, module in model.named_modules(remove_duplicate=False) if module in matched}
