"""A model's channel groups, as JSON and as a table: what `prunekit inspect` prints."""

import math
import textwrap
from typing import Any

from prunekit.analysis import Analysis
from prunekit.cost.widths import RESOURCES
from prunekit.errors import escape_controls
from prunekit.graph import Group
from prunekit.graph.reasons import RISK
from prunekit.pruning.budget import Budget
from prunekit.pruning.risky_groups import release_held_groups
from prunekit.report.numbers import shapes, short
from prunekit.report.table import aligned
from prunekit.utils.names import without_compile_wrapper


def summarise(analysis: Analysis, budget: Budget) -> dict[str, Any]:
    """This releases the groups that are held until a budget needs them, since the smallest budget does."""
    counts, cost = analysis.counts(), analysis.costs[budget.resource]
    total = cost(counts)

    def share(place: int) -> float:
        without = counts.copy()
        without[place] = 0
        return float(1 - cost(without) / total) if total else 0.0

    groups = [_described(group, share(place)) for place, group in enumerate(analysis.groups)]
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


def as_text(summary: dict[str, Any], budget: Budget) -> str:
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
    smallest = min(1, math.ceil(summary["smallest_keep"] * 1000) / 1000)
    limits = f"round_to={budget.round_to}"
    limits += f" and min_group_keep={budget.min_group_keep:g}" if budget.min_group_keep else ""
    lines.append(f"The smallest budget is keep={smallest:g} of the {budget.noun}, with {limits}.")
    return "\n".join(lines)


def _width(group: dict[str, Any]) -> str:
    if "heads" not in group:
        return str(group["width"])
    heads = f"{group['heads']} head{'s' * (group['heads'] != 1)} x {group['head_size']}"
    return f"{heads}, with the embedding" if group["with_embedding"] else heads


def _verdict(group: dict[str, Any]) -> str:
    return "no" if group["frozen_because"] else "if needed" if "held_because" in group else "yes"
