"""`prunekit inspect`: a model's channel groups, why some are frozen, and the smallest budget that can be reached."""

import argparse
import inspect
import json
import math
import pkgutil
import textwrap
from collections.abc import Sequence
from typing import Any

import yaml
from torch import nn

from prunekit.analysis import Analysis, trace
from prunekit.analysis.rehearsal.sites import find_sites
from prunekit.analysis.sites import KINDS, WIDTH, Sites
from prunekit.checkpoint import load_pruned
from prunekit.commands import Parser
from prunekit.commands.shared.classes import search_working_folder
from prunekit.commands.shared.loading import (
    add_model_options,
    add_shape_option,
    load,
    noise_for,
    parse_with_subject,
    watch_first_step,
)
from prunekit.commands.shared.pruner_options import add_pruner_options, fill_pruner_options
from prunekit.cost.widths import RESOURCES
from prunekit.data.catalog import counted
from prunekit.errors import ConfigError, escape_controls
from prunekit.graph import Group
from prunekit.graph.reasons import RISK
from prunekit.pruning.budget import Budget
from prunekit.pruning.risky_groups import release_held_groups
from prunekit.report.numbers import shapes, short
from prunekit.report.table import aligned
from prunekit.utils.forwards import has_forward
from prunekit.utils.log import show
from prunekit.utils.names import listing, without_compile_wrapper
from prunekit.utils.options import excluded_paths


def main(argv: Sequence[str]) -> None:
    parser = Parser("inspect", "Show a model's channel groups, why some are frozen, and how small it can become.")
    parser.usage = "%(prog)s [RECIPE | CHECKPOINT | IMPORT_PATH] [options]"
    add_model_options(parser)
    add_shape_option(parser)
    parser.add_argument("--args", help="keyword arguments for an import path, as YAML: '{num_classes: 10}'")
    add_pruner_options(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options, overrides, subject = parse_with_subject(parser, argv)
    model, analysis = _from_import_path(subject, options, overrides) if subject else _from_recipe(options, overrides)
    if resource := options.resource:
        measurements = resource.measure(model, analysis, progress=not options.json, budget=options.budget)
        analysis.costs[resource.name] = resource.cost_function(analysis, measurements)
    excluded = excluded_paths(model, options.exclude)
    sites = find_sites(model, analysis.graph, analysis.routes or (), KINDS, excluded)
    summary = _summarise(analysis, options.budget) | {"cuts": _other_cuts(sites)}
    show(json.dumps(summary, indent=2) if options.json else _as_text(summary, options.budget))


def _from_import_path(path: str, options: argparse.Namespace, overrides: Sequence[str]) -> tuple[nn.Module, Analysis]:
    if extra := [*overrides, *options.config]:
        raise ConfigError(f"{' '.join(extra)} needs a recipe, not an import path. Pass arguments with --args.")
    fill_pruner_options(options, {})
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
    fill_pruner_options(options, loaded.pruner_options)
    if not has_forward(loaded.module):
        tracer = watch_first_step(loaded, options.exclude, options.input_shape, options.ignore_outputs)
        return loaded.module, tracer.analyse()
    example = noise_for(loaded.module, options.input_shape) if options.input_shape else loaded.example_input()
    return loaded.module, trace(loaded.module, example, exclude=options.exclude, ignore_outputs=options.ignore_outputs)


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


def _summarise(analysis: Analysis, budget: Budget) -> dict[str, Any]:
    """The groups as JSON. It releases those that are held until needed, since the smallest budget needs them."""
    counts, cost = analysis.counts(), analysis.costs[budget.resource]
    total = cost(counts)

    def share(group_index: int) -> float:
        without = counts.copy()
        without[group_index] = 0
        return float(1 - cost(without) / total) if total else 0.0

    groups = [_described(group, share(group_index)) for group_index, group in enumerate(analysis.groups)]
    release_held_groups(analysis.groups)
    return {
        "input_shapes": analysis.input_shapes,
        **{name: round(analysis.costs[name](counts)) for name in RESOURCES},
        "resource": budget.resource,
        "round_to": budget.round_to,
        "smallest_keep": budget.smallest(analysis),
        "groups": groups,
        "never_ran": list(analysis.graph.unseen),
    }


def _other_cuts(sites: Sites) -> dict[str, Any]:
    """For each kind beyond width, where it applies, or why it does not."""
    return {
        kind: {
            "at": [without_compile_wrapper(site.name) for site in sites.sites if site.kind == kind],
            "passed_over_because": sites.passed_over.get(kind),
        }
        for kind in KINDS
        if kind != WIDTH
    }


def _described(group: Group, share: float) -> dict[str, Any]:
    row = {
        "name": group.name,
        "width": group.width,
        "share": share,
        "members": list(map(without_compile_wrapper, group.members)),
    }
    row["frozen_because"] = group.frozen_because
    if group.is_frozen_by(RISK):
        row |= {"frozen_because": None, "held_because": group.frozen_because}
    if group.heads:
        row |= {"heads": group.heads, "head_size": group.head_size, "with_embedding": group.is_embedding}
    return row


def _as_text(summary: dict[str, Any], budget: Budget) -> str:
    groups = summary["groups"]
    rows = [(group["name"], _width(group), f"{group['share']:.1%}", _verdict(group)) for group in groups]
    heading, rule, *titles = aligned([("Group", "Channels", f"Share of {budget.noun}", "Prunable"), *rows]).splitlines()
    lines = [heading, rule]
    for title, group in zip(titles, groups, strict=True):
        members = escape_controls("members: " + ", ".join(group["members"]))
        lines += [title, textwrap.fill(members, 120, initial_indent=" " * 4, subsequent_indent=" " * 13)]
        for state in ("frozen", "held"):
            if reason := group.get(f"{state}_because"):
                lines.append(escape_controls(f"    {state}: it {reason}"))
    frozen = sum(bool(group["frozen_because"]) for group in groups)
    lines += [
        "",
        f"One sample of shape {shapes(summary['input_shapes'])}: {short(summary['flops'])} FLOPs (2 x MACs), "
        f"{short(summary['params'])} parameters, {short(summary['activations'])} activations.",
        f"{len(groups) - frozen} of {len(groups)} groups can be pruned. A layer counts toward the share of both its "
        "input's and its output's group.",
    ]
    if unseen := escape_controls(", ".join(summary["never_ran"])):
        lines.append(f"These layers never ran, and stay as they are: {unseen}.")
    for kind, found in summary["cuts"].items():
        where = (
            f"can be cut at {listing(found['at'], 6)}"
            if found["at"]
            else f"cannot be cut: {found['passed_over_because']}"
        )
        lines.append(escape_controls(f"{kind.capitalize()} {where}."))
    smallest = min(1, math.ceil(summary["smallest_keep"] * 1000) / 1000)
    limits = f"round_to={budget.round_to}"
    limits += f" and min_group_keep={budget.min_group_keep:g}" if budget.min_group_keep else ""
    lines.append(f"By width alone, the smallest budget is keep={smallest:g} of the {budget.noun}, with {limits}.")
    return "\n".join(lines)


def _width(group: dict[str, Any]) -> str:
    if "heads" not in group:
        return str(group["width"])
    heads = f"{counted(group['heads'], 'head')} x {group['head_size']}"
    return f"{heads}, with the embedding" if group["with_embedding"] else heads


def _verdict(group: dict[str, Any]) -> str:
    return "no" if group["frozen_because"] else "if needed" if "held_because" in group else "yes"
