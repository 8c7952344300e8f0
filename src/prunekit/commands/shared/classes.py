"""The classes that a recipe names, their options, and the Lightning package that they belong to."""

import inspect
import pkgutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser

from prunekit import data, tasks

PACKAGES = {"pytorch_lightning": "pytorch_lightning", "lightning": "lightning.pytorch"}


def search_working_folder() -> None:
    """As `python -m` would, so that `class_path: my_module.MyModel` finds a file here."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def ready_classes() -> dict[str, type]:
    """prunekit's own tasks and data modules, by name."""
    public = {name: getattr(package, name) for package in (tasks, data) for name in package.__all__}
    return {name: value for name, value in public.items() if inspect.isclass(value)}


def find_class(path: object) -> type | None:
    """The class at an import path that the user gave; never call this with a path from a checkpoint."""
    # jsonargparse refuses a class that cannot be imported, and `as_config_errors` then says why.
    with suppress(ImportError, AttributeError, ValueError):
        if isinstance(path, str) and "." in path and isinstance(found := pkgutil.resolve_name(path), type):
            return found
    return None


def is_subclass(class_path: object, base: type) -> bool:
    return issubclass(find_class(class_path) or object, base)


def is_users_callback(cls: type) -> bool:
    """Whether a callback's class builds on none of Lightning's or prunekit's but `Callback` itself."""
    bases = (base for base in cls.__mro__ if base.__name__ != "Callback")
    return not any(base.__module__.partition(".")[0] in (*PACKAGES, "prunekit") for base in bases)


def prepares_batches(cls: type) -> bool:
    """Whether it is a callback of the user's that sees a validation or test batch ahead of the step."""
    names = {name for base in cls.__mro__ if base.__name__ != "Callback" for name in vars(base)}
    return is_users_callback(cls) and bool(names & {"on_validation_batch_start", "on_test_batch_start"})


def options_parser(cls: type) -> tuple[Any, list[str]]:
    """A parser for the options of `cls` that does not call the class, and the options' names."""
    parser = ArgumentParser(exit_on_error=False)
    return parser, parser.add_class_arguments(cls, instantiate=False, fail_untyped=False)


def package_of(class_paths: Sequence[object]) -> str:
    """The package of the first class that belongs to only one."""
    for path in class_paths:
        homes = {base.__module__.partition(".")[0] for base in (find_class(path) or object).__mro__} & set(PACKAGES)
        if len(homes) == 1:
            return PACKAGES[homes.pop()]
    return "pytorch_lightning"
