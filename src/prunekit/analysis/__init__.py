"""A model's proven groups and their costs: what every pruner starts from."""

from prunekit.analysis.analysis import Analysis
from prunekit.analysis.tracing import analyse, trace

__all__ = ["Analysis", "analyse", "trace"]
