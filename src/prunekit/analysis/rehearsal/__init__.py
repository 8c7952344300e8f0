"""Proving on a scratch copy that the groups can be cut."""

from prunekit.analysis.rehearsal.layouts import proven_graph
from prunekit.analysis.rehearsal.trial import Route

__all__ = ["Route", "proven_graph"]
