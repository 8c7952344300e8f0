"""The former home of `with_dense_shapes`."""

from prunekit.surgery.shrink import with_dense_shapes as with_dense_shapes
