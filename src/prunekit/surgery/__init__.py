"""Shrinking tensors, module attributes and optimizer state."""

from prunekit.surgery.shrink import resize, shrink

__all__ = ["resize", "shrink"]
