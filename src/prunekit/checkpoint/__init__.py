"""The plan, file formats and their versions, and loading pruned weights into a freshly built model."""

from prunekit.checkpoint.loading import load_pruned, load_state
from prunekit.checkpoint.plan import ENTRY, plan_entry, store_plan, stored_plan
from prunekit.checkpoint.reading import read_checkpoint, read_weights, refused_object

__all__ = [
    "ENTRY",
    "load_pruned",
    "load_state",
    "plan_entry",
    "read_checkpoint",
    "read_weights",
    "refused_object",
    "store_plan",
    "stored_plan",
]
