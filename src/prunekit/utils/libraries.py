"""Finding what `prunekit.integrations` knows about the library that a model comes from."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def library_function(model_class: type, name: str) -> Callable[..., Any] | None:
    """The function `name` in the integration of the package that defines this class, or else one of its bases.

    An integration is a module named after that package, so it is imported only once such a model is met.
    """
    for base in model_class.__mro__:
        if function := getattr(_integration(base.__module__.partition(".")[0]), name, None):
            return function
    return None


@cache
def _integration(package: str) -> Any:
    module = f"prunekit.integrations.{package}"
    return import_module(module) if package.isidentifier() and find_spec(module) else None


def has_lightning_package() -> bool:
    """Whether `lightning.pytorch` can be imported. A project may have a lightning.py, or a folder, of its own."""
    spec = find_spec("lightning")
    folders = (spec and spec.submodule_search_locations) or ()
    return any(Path(folder, "pytorch", "callbacks", "callback.py").is_file() for folder in folders)
