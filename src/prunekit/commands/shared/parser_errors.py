"""Saying which setting jsonargparse refused.

Its own report covers every type that the value might have had, and runs to dozens of lines. So after a failure the
settings are checked one by one, against the classes that they are for.
"""

import argparse
import inspect
import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass
from importlib import import_module
from typing import Any, get_args, get_type_hints

from jsonargparse import ArgumentParser

from prunekit.commands.shared.arguments import CLASS_KEYS, Arguments, Setting
from prunekit.commands.shared.classes import options_parser
from prunekit.errors import ConfigError, PrunekitError, nearest

_REFUSALS = (argparse.ArgumentError, ValueError, TypeError)
_BASES = dict(zip(CLASS_KEYS, ("LightningModule", "LightningDataModule", "Callback"), strict=True))
_NOUNS = {float: "a float", int: "a whole number", bool: "true or false", str: "text"}


@contextmanager
def as_config_errors(arguments: Arguments, defaults: Sequence[Setting] = ()) -> Iterator[None]:
    """Turn a failure to parse the arguments, or to build what they name, into one message."""
    try:
        yield
    except _REFUSALS as error:
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, PrunekitError):
                raise cause from None
            cause = cause.__cause__ or cause.__context__
        lightning = import_module(arguments.package)
        mistakes = _mistakes([*defaults, *arguments.settings], lightning)
        is_parsing = isinstance(error, argparse.ArgumentError)
        raise ConfigError((is_parsing and next(mistakes, None)) or f"{str(error).rstrip('.')}.") from error


def _mistakes(settings: Sequence[Setting], lightning: Any) -> Iterator[str]:
    owners: dict[str, type | None] = {"trainer": lightning.Trainer}
    for key, value, appends in settings:
        parent, _, name = key.rpartition(".")
        if key == "trainer" and value is None:
            yield "The trainer section is empty. Indent its options under it, or remove it."
        elif name == "class_path":
            owners = {path: owner for path, owner in owners.items() if not path.startswith(f"{parent}.")}
            try:
                owners[parent] = _named_class(str(value), getattr(lightning, _BASES.get(parent, ""), None))
            except ConfigError as error:
                yield f"{parent}: {error}"
        elif (owner := owners.get(parent)) and name != "dict_kwargs":
            options = {option.partition(".")[0] for option in options_parser(owner)[1]}
            if name not in options:
                advice = f"Nearest in {owner.__name__}: {nearest(name, options)}."
                yield f"{parent!r} does not accept option {name!r}. {advice}"
            hint, items = _annotation(owner, name), value if isinstance(value, list) else [value]
            if any(isinstance(item, dict) for item in items):
                owners[key] = _dataclass_in(hint)  # Its entries are the next settings, and a class_path replaces this.
            elif not (hint is None or value is None or appends or key in CLASS_KEYS or _is_accepted(value, hint)):
                expected = _NOUNS.get(hint) or inspect.formatannotation(hint).replace("collections.abc.", "")
                yield f"{key}: Expected {expected}, not {value!r:.80}."


def _named_class(path: str, base: type | None) -> type | None:
    """None where it cannot be told: for a function, or for a bare name whose base class is not known."""
    if "." not in path:
        known = {cls.__name__: cls for cls in _with_subclasses(base)} if base else {}
        if base and path not in known:
            raise ConfigError(f"No class is named {path}; give its full path, as in package.{path}.")
        return known.get(path)
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"{path} cannot be imported: {error}.") from error
    if base and inspect.isclass(found) and not issubclass(found, base):
        raise ConfigError(f"{path} is not a {base.__name__} of {base.__module__.partition('.')[0]}.")
    return found if inspect.isclass(found) else None


def _with_subclasses(base: type) -> list[type]:
    children: list[type] = base.__subclasses__()
    return [base, *(cls for child in children for cls in _with_subclasses(child))]


def _annotation(owner: type, name: str) -> Any:
    """An option's type, from the first constructor among the class and its bases that states one."""
    for cls in owner.__mro__:
        with suppress(NameError, TypeError):  # an annotation that cannot be resolved
            if hint := get_type_hints(vars(cls).get("__init__", cls)).get(name):
                return hint
    return None


def _dataclass_in(hint: Any) -> type | None:
    """`Term`, for `list[Term] | None`."""
    if isinstance(hint, type) and is_dataclass(hint):
        return hint
    return next(filter(None, map(_dataclass_in, get_args(hint))), None)


def _is_accepted(value: Any, hint: Any) -> bool:
    parser = ArgumentParser(exit_on_error=False)
    try:
        parser.add_argument("--value", type=hint)
        parser.parse_object({"value": value})
    except _REFUSALS as error:
        return not isinstance(error, argparse.ArgumentError)  # A type that jsonargparse does not know takes anything.
    return True
