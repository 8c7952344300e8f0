"""Shrinking tensors, module attributes and optimizer state."""

from prunekit.surgery.shrink import apply_cut, regrow, resize, shrink, with_dense_shapes

__all__ = ["apply_cut", "regrow", "resize", "shrink", "with_dense_shapes"]
