"""The classes that a recipe names, and the Lightning package that they belong to."""

import pkgutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

PACKAGES = {"pytorch_lightning": "pytorch_lightning", "lightning": "lightning.pytorch"}


def search_working_folder() -> None:
    """As `python -m` would, so that `class_path: my_module.MyModel` finds a file here."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def class_paths_in(config: Any) -> Iterator[Any]:
    if isinstance(config, Mapping):
        yield config.get("class_path")
        config = list(config.values())
    if isinstance(config, list):
        for item in config:
            yield from class_paths_in(item)


def _class(path: object) -> type | None:
    # LightningCLI reports a class that cannot be imported, with its place in the recipe.
    with suppress(ImportError, AttributeError, ValueError):
        if isinstance(path, str) and "." in path and isinstance(found := pkgutil.resolve_name(path), type):
            return found
    return None


def is_subclass(class_path: object, base: type) -> bool:
    return issubclass(_class(class_path) or object, base)


def package_of(class_paths: Sequence[object]) -> str:
    """The package of the first class that belongs to only one."""
    for path in class_paths:
        homes = {base.__module__.partition(".")[0] for base in (_class(path) or object).__mro__} & set(PACKAGES)
        if len(homes) == 1:
            return PACKAGES[homes.pop()]
    return "pytorch_lightning"
