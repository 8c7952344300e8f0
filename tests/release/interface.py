"""Describing the installed prunekit's interface as plain data."""

import contextlib
import inspect
import io
import pkgutil
import re

from prunekit.cli import main


def parameters(function):
    """Each parameter's kind and default, in order. For a class, those that `**kwargs` passes to its bases too."""
    found = {}
    for taker in function.__mro__ if inspect.isclass(function) else [function]:
        if not taker.__module__.startswith("prunekit"):
            break
        given = inspect.signature(taker).parameters.values()
        for parameter in given:
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL) and parameter.name != "self":
                is_positional = taker is function and parameter.kind != parameter.KEYWORD_ONLY
                default = None if parameter.default is parameter.empty else _shown(parameter.default)
                found.setdefault(parameter.name, {"positional": is_positional, "default": default})
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in given):
            break
    return found


def _shown(value):
    return value.__name__ if inspect.isroutine(value) else repr(value)


def describe(path):
    """The parameters of what an import path names. Errors and constants have none."""
    found = pkgutil.resolve_name(path)
    is_error = inspect.isclass(found) and issubclass(found, BaseException)
    return parameters(found) if callable(found) and not is_error else {}


def flags(command):
    """A command's options, without Lightning's Trainer's."""
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([command, "--help"])
    headings = re.findall(r"(?m)^  (-.*?)(?:  |$)", text.getvalue())
    listed = {flag for heading in headings for flag in re.findall(r"(?<!\S)--?[a-z][\w.]*", heading)}
    return sorted(flag for flag in listed if not flag.startswith("--trainer."))
