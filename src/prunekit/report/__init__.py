"""Dense against pruned: measured, then shown as a table, as JSON or as one HTML page."""

from prunekit.report.measuring import compare
from prunekit.report.page import save
from prunekit.report.record import Report
from prunekit.report.table import table

__all__ = ["Report", "compare", "save", "table"]
