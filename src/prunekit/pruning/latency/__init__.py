"""A budget in measured time."""

from prunekit.pruning.latency.resource import Latency

__all__ = ["Latency"]
