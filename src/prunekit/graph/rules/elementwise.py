"""Ops that treat every position alike: arithmetic, activations, gates, casts, and new tensors."""

import functools
from collections.abc import Sequence

import torch

from prunekit.graph.ledger import Axes
from prunekit.graph.op import Op, rule
from prunekit.utils.ops import DROPOUTS
from prunekit.utils.torch_compat import OpOverloadPacket


@functools.cache
def is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, OpOverloadPacket):
        return False
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads())


def broadcast_axes(op: Op, operands: Sequence[tuple[Axes, Sequence[int]]], shape: Sequence[int]) -> Axes:
    """Tie the operands' axes, aligned from the right, wherever they are not stretched from size 1."""
    result: Axes = []
    for back in range(-len(shape), 0):
        present = [(axes[back], sizes[back]) for axes, sizes in operands if len(sizes) >= -back]
        if any(size not in (1, shape[back]) for _, size in present):
            raise ValueError("the shapes do not broadcast")
        op.freeze(*(labels for labels, size in present if size != shape[back]), because="is one channel, broadcast")
        result.append(op.tie(*(labels for labels, size in present if size == shape[back])))
    return result


@rule("radd", "rsub", "rmul", "rdiv", "rtruediv", "rpow", "iadd", "isub", "imul", "idiv", "itruediv", "ipow")
@rule("truediv", "floordiv", "floor_divide", "mod", "multiply", "divide", "subtract", "and", "or", "xor", "iand", "ior")
@rule("copy", "masked_fill", "where", "clip", "lerp", "greater", "less")
def broadcast(op: Op) -> None:
    op.label(broadcast_axes(op, [(op.axes(tensor), tensor.shape) for tensor in op.inputs], op.output.shape))


@rule("relu", "relu6", "leaky_relu", "rrelu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus", "softsign")
@rule("hardtanh", "hardswish", "hardsigmoid", "hardshrink", "softshrink", "tanhshrink", "threshold", "log_sigmoid")
@rule(*DROPOUTS)
@rule("to", "type", "type_as", "float", "double", "half", "bfloat16", "int", "long", "bool", "cpu", "cuda")
@rule("clone", "contiguous", "detach", "data", "alias", "requires_grad", "as_tensor", "deepcopy", "invert", "negative")
@rule("zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like")
@rule("zero", "fill", "bernoulli", "uniform", "normal", "kaiming_uniform", "constant", "isfinite")
def same_as_input(op: Op) -> None:
    op.label(op.axes(op.input))


@rule("zeros", "ones", "empty", "full", "rand", "randn", "new_zeros", "new_ones", "new_empty", "new_full")
def factory(op: Op) -> None:
    op.label([op.free(size) for size in op.output.shape])


@rule("new_tensor", "grad")
def unrelated(op: Op) -> None:
    """The result holds nothing of the input's channels."""


@rule("prelu")
def per_channel_slope(op: Op) -> None:
    axes, slopes = op.axes(op.input), op.arg(1, "weight")
    if slopes.numel() > 1:
        axes[1] = op.tie(axes[1], op.axes(slopes)[0])
    op.label(axes)
