"""Least squares on a layer's inputs: choosing the ones to keep, and refitting its weights to them."""

from prunekit.pruning.reconstruction.refitting import Reconstruction
from prunekit.pruning.reconstruction.result import Repair

__all__ = ["Reconstruction", "Repair"]
