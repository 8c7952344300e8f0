"""`prunekit inspect`: a model's channel groups, why some are frozen, and the smallest budget that can be reached."""

import argparse
import inspect
import json
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

import yaml
from jsonargparse import ArgumentParser
from torch import nn

from prunekit.analysis import Analysis, trace
from prunekit.checkpoint import load_pruned
from prunekit.commands import Parser
from prunekit.commands.shared.classes import search_working_folder
from prunekit.commands.shared.example_input import add_shape_option, noise_for, watch_first_step
from prunekit.commands.shared.group_summary import as_text, summarise
from prunekit.commands.shared.loading import add_model_options, load
from prunekit.errors import ConfigError
from prunekit.pruning.budget import Budget
from prunekit.pruning.resources import Resource, as_resource
from prunekit.utils.files import is_file
from prunekit.utils.forwards import has_forward
from prunekit.utils.terminal import show

_RECIPES = (".yaml", ".yml")
_CHECKPOINTS = (".ckpt", ".pt", ".pth", ".safetensors", ".onnx", ".pt2")
_DEFAULTS = {"exclude": [], "ignore_outputs": [], "round_to": 8, "min_group_keep": 0.0, "resource": "flops"}


def main(argv: Sequence[str]) -> None:
    parser = Parser("inspect", "Show a model's channel groups, why some are frozen, and how small it can become.")
    parser.usage = "%(prog)s [RECIPE | CHECKPOINT | IMPORT_PATH] [options]"
    add_model_options(parser)
    add_shape_option(parser)
    parser.add_argument("--args", help="keyword arguments for an import path, as YAML: '{num_classes: 10}'")
    pruner = parser.add_argument_group("as for a pruner; by default as the recipe's pruner has them")
    pruner.add_argument("--exclude", action="append", metavar="GLOB", help="modules that keep their widths")
    pruner.add_argument("--ignore_outputs", action="append", metavar="GLOB", help="outputs that may change width")
    pruner.add_argument("--round_to", type=int, help="widths are multiples of this (8)")
    pruner.add_argument("--min_group_keep", type=float, help="the least share of its width that a group keeps (0)")
    pruner.add_argument("--resource", help="a name (flops), or a class as YAML: '{class_path: ..., init_args: ...}'")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    # By hand, since argparse would take the value of an override for it.
    subject = argv[0] if argv and not argv[0].startswith("-") else None
    options, overrides = parser.parse_known_args(argv[subject is not None :])
    if subject and subject.lower().endswith(_RECIPES):
        options.config, subject = [subject, *options.config], None
    elif subject and not options.ckpt_path and (subject.lower().endswith(_CHECKPOINTS) or is_file(subject)):
        options.ckpt_path, subject = subject, None
    model, analysis = _from_import_path(subject, options, overrides) if subject else _from_recipe(options, overrides)
    if resource := options.resource:
        measurements = resource.measure(model, analysis, progress=not options.json, budget=options.budget)
        analysis.costs[resource.name] = resource.cost_function(analysis, measurements)
    summary = summarise(analysis, options.budget)
    show(json.dumps(summary, indent=2) if options.json else as_text(summary, options.budget))


def _from_import_path(path: str, options: argparse.Namespace, overrides: Sequence[str]) -> tuple[nn.Module, Analysis]:
    if extra := [*overrides, *options.config]:
        raise ConfigError(f"{' '.join(extra)} needs a recipe, not an import path. Pass arguments with --args.")
    _fill_defaults(options, {})
    model = _build(path, options.args)
    if options.ckpt_path:
        load_pruned(model, options.ckpt_path)
    if not options.input_shape:
        raise ConfigError(f"{path} needs the shape of an input: add --input_shape, as in --input_shape 1x3x224x224.")
    example = noise_for(model, options.input_shape)
    return model, trace(model, example, exclude=options.exclude, ignore_outputs=options.ignore_outputs)


def _from_recipe(options: argparse.Namespace, overrides: Sequence[str]) -> tuple[nn.Module, Analysis]:
    if options.args:
        raise ConfigError("--args is for an import path. Override a recipe as in --model.NAME VALUE.")
    loaded = load(options.config, options.ckpt_path, overrides)
    _fill_defaults(options, loaded.pruner_options)
    if not has_forward(loaded.module):
        tracer = watch_first_step(loaded, options.exclude, options.input_shape, options.ignore_outputs)
        return loaded.module, tracer.analyse()
    example = noise_for(loaded.module, options.input_shape) if options.input_shape else loaded.example_input()
    return loaded.module, trace(loaded.module, example, exclude=options.exclude, ignore_outputs=options.ignore_outputs)


def _fill_defaults(options: argparse.Namespace, pruner: Mapping[str, Any]) -> None:
    """Also sets `budget`, which refuses bad values ahead of the trace, and `resource`: an object, or None."""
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


def _build(path: str, arguments: str | None) -> nn.Module:
    try:
        keywords = yaml.safe_load(arguments or "{}")
    except yaml.YAMLError:
        keywords = None
    if not isinstance(keywords, dict):
        raise ConfigError(f"--args {arguments!r} is not a mapping. Write it as '{{num_classes: 10}}'.")
    search_working_folder()
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"{path} is not a recipe, a checkpoint or something to import ({error}). "
            "An import path looks like torchvision.models.resnet18 or my_module:MyNet."
        ) from error
    if callable(found) and not isinstance(found, nn.Module):
        signature = inspect.signature(found)
        if "weights_backbone" in signature.parameters:
            keywords.setdefault("weights_backbone", None)  # torchvision would download them
        try:
            signature.bind(**keywords)
        except TypeError as error:
            raise ConfigError(f"{path} cannot be called: {error}. Give its arguments with --args.") from error
        found = found(**keywords)
    elif keywords:
        raise ConfigError(f"{path} is not a class or a function, so it takes no --args.")
    if not isinstance(found, nn.Module):
        raise ConfigError(f"{path} gives a {type(found).__name__}. Name a torch.nn.Module, or what builds one.")
    return found
