"""Proving on a scratch copy that the groups can be cut."""

from prunekit.analysis.rehearsal.search import rehearse
from prunekit.analysis.rehearsal.trial import Route

__all__ = ["Route", "rehearse"]
