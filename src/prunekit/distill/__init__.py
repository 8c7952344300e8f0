"""Distillation without Lightning: what is compared, how the teacher is run, and how both follow pruning."""

from prunekit.distill.distiller import Distiller
from prunekit.distill.terms import Delivery, Tap, Term

__all__ = ["Delivery", "Distiller", "Tap", "Term"]
