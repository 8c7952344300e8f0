"""Ops that work on positions, channel by channel: pooling, resizing, padding, RoI pooling and deformation."""

import numpy as np

from prunekit.graph.layers import DEFORMABLE
from prunekit.graph.op import Op, rule
from prunekit.graph.rules.mixing import layer

_POOLS = [
    f"{kind}_pool{rank}d{suffix}"
    for kind in ("max", "avg", "lp", "adaptive_max", "adaptive_avg")
    for rank in (1, 2, 3)
    for suffix in ("", "_with_indices")
]


@rule(*_POOLS)
def pool(op: Op) -> None:
    rank = int(op.name.removesuffix("_with_indices")[-2])
    op.label(op.carry(*range(op.input.ndim - rank), because=f"is pooled over by `{op.name}`"))


@rule("max_unpool1d", "max_unpool2d", "max_unpool3d")
def unpool(op: Op) -> None:
    values, indices = (op.carry(1, because="is unpooled over", of=tensor) for tensor in op.inputs)
    op.label([op.tie(*pair) for pair in zip(values, indices, strict=True)])


@rule("interpolate", "grid_sample")
@rule("torchvision::roi_align", "torchvision::roi_pool")
def resample(op: Op) -> None:
    for positions in op.inputs[1:]:
        op.carry(because="is used as coordinates", of=positions)
    op.label(op.carry(1, because=f"is resampled by `{op.name}`"))


@rule("merge_tokens")
def merge_tokens(op: Op) -> None:
    op.label(op.carry(0, 2, because="is the tokens that are merged"))


@rule(DEFORMABLE)
def deformable_convolution(op: Op) -> None:
    """A convolution whose input channels come in equal sets, each with offsets of its own."""
    x, _, offsets, mask = op.args[:4]
    for positions in (offsets, mask):
        op.carry(because="is the offsets or the mask of a deformable convolution", of=positions)
    if (channels := op.axes(x)[1]) is not None:
        op.tie_rows(channels.reshape(op.args[12], -1).T)
    layer(op)


@rule("pad")
def pad(op: Op) -> None:
    amounts, ndim = list(op.arg(1, "pad")), op.input.ndim
    padded = {ndim - 1 - index // 2 for index, amount in enumerate(amounts) if amount}
    op.label(op.carry(*set(range(ndim)) - padded, because="is padded"))


@rule("pixel_shuffle", "pixel_unshuffle")
def trade_channels_for_pixels(op: Op) -> None:
    axes = op.carry(-3, because=f"is taken for pixels by `{op.name}`")
    channels, width = axes[-3], op.output.shape[-3]
    if channels is not None and op.name == "pixel_shuffle":
        axes[-3] = op.tie_rows(channels.reshape(width, -1))
    elif channels is not None:
        axes[-3] = np.repeat(channels, width // len(channels))
    op.label(axes)
