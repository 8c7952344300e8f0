"""A budget in measured time."""

from prunekit.pruning.latency.resource import Latency, as_resource

__all__ = ["Latency", "as_resource"]
