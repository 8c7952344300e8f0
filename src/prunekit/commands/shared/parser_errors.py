"""Saying which setting jsonargparse refused.

Its own report covers every type that the value might have had, and runs to dozens of lines. So after a failure the
settings are checked one by one, against the classes that they are for.
"""

import argparse
import inspect
import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, get_type_hints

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
        if name == "class_path":
            owners = {place: owner for place, owner in owners.items() if not place.startswith(f"{parent}.")}
            try:
                owners[parent] = _named_class(str(value), getattr(lightning, _BASES.get(parent, ""), None))
            except ConfigError as error:
                yield f"{parent}: {error}"
        elif (owner := owners.get(parent)) and name != "dict_kwargs":
            options = {option.partition(".")[0] for option in options_parser(owner)[1]}
            if name not in options:
                advice = f"Nearest in {owner.__name__}: {nearest(name, options)}."
                yield f"{parent!r} does not accept option {name!r}. {advice}"
            elif not appends and (expected := _expected_instead(owner, name, value)):
                yield f"{key}: Expected {expected}, not {value!r:.80}."


def _named_class(path: str, base: type | None) -> type | None:
    """None where it cannot be told: for a function, or for a bare name whose base class is not known."""
    if "." not in path:
        known = {cls.__name__: cls for cls in _family(base)} if base else {}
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


def _family(base: type) -> list[type]:
    return [base, *(cls for child in base.__subclasses__() for cls in _family(child))]


def _expected_instead(owner: type, name: str, value: Any) -> str | None:
    """The option's type, if `value` is not of it. A value with entries is judged by the settings of those."""
    items = value if isinstance(value, list) else [value]
    if name == "callbacks" or any(item is None or isinstance(item, dict) for item in items):
        return None
    for cls in owner.__mro__:
        with suppress(NameError, TypeError, ValueError):  # an annotation that cannot be resolved or parsed
            if (hint := get_type_hints(vars(cls).get("__init__", cls)).get(name)) is None:
                continue
            parser = ArgumentParser(exit_on_error=False)
            parser.add_argument("--value", type=hint)
            try:
                parser.parse_object({"value": value})
            except argparse.ArgumentError:
                return _NOUNS.get(hint) or inspect.formatannotation(hint).replace("collections.abc.", "")
            break
    return None
