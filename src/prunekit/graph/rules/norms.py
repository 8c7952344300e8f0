"""The normalisation layers."""

import numpy as np

from prunekit.graph.op import Op, rule


@rule("batch_norm", "instance_norm")
def per_channel(op: Op) -> None:
    # On a weight this is weight standardisation, which may span channels as LayerNorm does.
    is_weight = op.is_weight(op.input)
    axes = op.axes(op.input) if is_weight else op.carry(1, because=f"is averaged over by `{op.name}`")
    axes[1] = op.tie(axes[1], *(op.axes(vector)[0] for vector in op.inputs[1:]))
    if is_weight:
        op.normalise(*axes)
    op.label(axes)


@rule("batch_norm_stats", "batch_norm_gather_stats_with_counts", "batch_norm_elemt")
def synchronised(op: Op) -> None:
    """The three ops of SyncBatchNorm. The statistics that travel between them take their size from the input."""
    axes = op.carry(1, because="is averaged over by SyncBatchNorm")
    axes[1] = op.tie(axes[1], *(op.axes(vector)[0] for vector in op.inputs[1:] if op.is_weight(vector)))
    if op.name == "batch_norm_elemt":
        op.label(axes)


@rule("group_norm")
def by_groups(op: Op) -> None:
    axes = op.carry(1, because="is averaged over by `group_norm`")
    channels = op.tie(axes[1], *(op.axes(vector)[0] for vector in op.inputs[1:]))
    axes[1], groups = channels, op.arg(1, "num_groups")
    if channels is not None and groups > 1:  # with one group it is a LayerNorm
        axes[1] = np.repeat(op.tie_rows(channels.reshape(groups, -1)), len(channels) // groups)
    else:
        op.normalise(channels)
    op.label(axes)


@rule("layer_norm", "rms_norm", "normalize")
def across_channels(op: Op) -> None:
    """These keep working on fewer channels, though with other statistics."""
    axes = op.axes(op.input)
    for affine in op.inputs[1:]:
        for back in range(-affine.ndim, 0):
            axes[back] = op.tie(axes[back], op.axes(affine)[back])
    op.normalise(*(axes if op.name == "normalize" else axes[-np.size(op.arg(1, "normalized_shape")) :]))
    op.label(axes)


@rule("weight_norm")
def direction_and_length(op: Op) -> None:
    direction, length = op.inputs
    axes, dim = op.axes(direction), op.arg(2, "dim", default=0)
    if length.numel() > 1:
        axes[dim] = op.tie(axes[dim], op.axes(length)[dim])
    op.normalise(*axes)
    op.label(axes)
