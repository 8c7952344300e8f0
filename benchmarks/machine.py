"""Naming the hardware beside a figure."""

from prunekit.cost.timing import cpu_name

__all__ = ["cpu_name"]
