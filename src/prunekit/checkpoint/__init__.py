"""The plan, file formats and their versions, and loading pruned weights into a freshly built model."""

from prunekit.checkpoint.loading import (
    ENTRY,
    load_pruned,
    plan_entry,
    read_checkpoint,
    read_weights,
    refused_object,
    stored_plan,
)

__all__ = ["ENTRY", "load_pruned", "plan_entry", "read_checkpoint", "read_weights", "refused_object", "stored_plan"]
