"""Choosing the terms, their losses and their weights from one real training step."""

from prunekit.distill.automatic.choice import TermChoice
from prunekit.distill.automatic.search import TermSearch

__all__ = ["TermChoice", "TermSearch"]
