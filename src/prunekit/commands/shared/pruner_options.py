"""The options that inspect and sweep share with a pruner."""

import argparse
from collections.abc import Mapping
from typing import Any

from jsonargparse import ArgumentParser

from prunekit.commands.shared.classes import search_working_folder
from prunekit.errors import ConfigError
from prunekit.pruning.budget import Budget
from prunekit.pruning.latency import as_resource
from prunekit.pruning.resources import Resource

_DEFAULTS = {"exclude": [], "ignore_outputs": [], "round_to": 8, "min_group_keep": 0.0, "resource": "flops"}


def add_pruner_options(parser: argparse.ArgumentParser) -> None:
    pruner = parser.add_argument_group("as for a pruner; by default as the recipe's pruner has them")
    pruner.add_argument("--exclude", action="append", metavar="GLOB", help="modules that keep their widths")
    pruner.add_argument("--ignore_outputs", action="append", metavar="GLOB", help="outputs that may change width")
    pruner.add_argument("--round_to", type=int, help="widths are multiples of this (8)")
    pruner.add_argument("--min_group_keep", type=float, help="the least share of its width that a group keeps (0)")
    pruner.add_argument("--resource", help="a name (flops), or a class as YAML: '{class_path: ..., init_args: ...}'")


def fill_pruner_options(options: argparse.Namespace, pruner: Mapping[str, Any]) -> None:
    """Take the options that were not given from the recipe's `pruner`.

    Also sets `budget`, which refuses bad values ahead of the trace, and `resource`: an object, or None.
    """
    for name, default in _DEFAULTS.items():
        if getattr(options, name) is None:
            setattr(options, name, pruner.get(name, default))
    given = _build_resource(options.resource)
    options.resource = as_resource(given)
    name = options.resource.name if options.resource else str(given)
    options.budget = Budget(resource=name, round_to=options.round_to, min_group_keep=options.min_group_keep)


def _build_resource(given: Any) -> str | Resource:
    if isinstance(given, str) and given.isidentifier():
        return given
    search_working_folder()
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--resource", type=Resource)
    try:
        return parser.instantiate_classes(parser.parse_object({"resource": given})).resource
    except (argparse.ArgumentError, ValueError) as error:
        raise ConfigError(f"--resource is neither a name nor a Resource that can be built. {error}") from error
