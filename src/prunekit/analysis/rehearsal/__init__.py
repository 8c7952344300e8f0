"""Proving on a scratch copy that the groups can be cut."""

from prunekit.analysis.rehearsal.search import proven_graph, rehearse
from prunekit.analysis.rehearsal.trial import Route

__all__ = ["Route", "proven_graph", "rehearse"]
