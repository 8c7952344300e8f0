"""Shrinking tensors, module attributes and optimizer state."""

from prunekit.surgery.shrink import regrow, resize, shrink

__all__ = ["regrow", "resize", "shrink"]
