"""What a model costs: counted, as a function of its widths, and timed."""

from prunekit.cost.counting import Cost, count

__all__ = ["Cost", "count"]
