"""The entry under which checkpoints and exports hold their plan."""

from collections.abc import Mapping, MutableMapping
from typing import Any

from torch import nn

from prunekit.checkpoint.plan import Plan
from prunekit.checkpoint.versions import VERSION, check_version

ENTRY = "prunekit"  # the key in a Lightning checkpoint, and in the metadata of an export


def plan_entry(plan: Plan) -> dict[str, Any]:
    """What a checkpoint holds under `ENTRY`."""
    return {"version": VERSION, "plan": plan.to_dict()}


def store_plan(
    checkpoint: MutableMapping[str, Any], model: nn.Module, input_shapes: list[list[int]] | None = None
) -> None:
    """Write the model's plan into a checkpoint, unless the model is dense and no pruner has measured it.

    Several callbacks and the module itself may call this, in any order: the one that knows `input_shapes` wins.
    """
    if input_shapes or ENTRY not in checkpoint:
        plan = Plan.of(model, input_shapes)
        if plan.input_shapes or plan.kept:
            checkpoint[ENTRY] = plan_entry(plan)


def stored_plan(checkpoint: Mapping[str, Any], source: str) -> Plan | None:
    entry = checkpoint.get(ENTRY)
    if entry is None:
        return None
    check_version(entry.get("version") if isinstance(entry, Mapping) else None, VERSION, source)
    return Plan.from_dict(entry.get("plan"), f"The plan in {source}")
