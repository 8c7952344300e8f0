"""Proving on a scratch copy that the groups can be cut."""

from prunekit.rehearsal.search import rehearse
from prunekit.rehearsal.trial import Route

__all__ = ["Route", "rehearse"]
