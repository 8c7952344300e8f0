"""The multiply-adds of each of torch's kernels that has any, from its arguments and its result."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

Formula = Callable[[Sequence[Any], Any], int]


def _convolution(args: Sequence[Any], output: Tensor) -> int:
    is_transposed = args[6] is True
    return (args[0] if is_transposed else output).numel() * args[1].shape[1:].numel()


def _product(first: int) -> Formula:
    def macs(args: Sequence[Any], output: Tensor) -> int:
        left, right = args[first : first + 2]
        return left.numel() * (right.shape[-1] if right.ndim > 1 else 1)

    return macs


def _attention(args: Sequence[Any], output: Any) -> int:
    query, key, value = args[:3]
    return query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _recurrent(sequence: Tensor, weights: Sequence[Tensor]) -> int:
    return sequence.shape[:-1].numel() * sum(weight.numel() for weight in weights if weight.ndim == 2)


LINEAR = ("linear", "mkldnn_linear")  # on most devices `linear` arrives as `mm` or `addmm`, but not on MPS

MACS: dict[str, Formula] = {
    **dict.fromkeys(LINEAR, lambda args, output: output.numel() * args[0].shape[-1]),
    "convolution": _convolution,
    "torchvision::deform_conv2d": lambda args, output: output.numel() * args[1].shape[1:].numel(),
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "grouped_mm"), _product(0)),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv"), _product(1)),
    "trilinear": lambda args, output: output.numel() * args[1].shape[1:].numel(),
    "scaled_dot_product_flash_attention_for_cpu": _attention,
    "scaled_dot_product_flash_attention": _attention,
    "scaled_dot_product_efficient_attention": _attention,
    "scaled_dot_product_cudnn_attention": _attention,
    "scaled_dot_product_attention_math_for_mps": _attention,
    "scaled_dot_product_fused_attention_overrideable": _attention,
    # The stock recurrent layers are counted unrolled. These serve TorchScript, and calls of the bare functions.
    "mkldnn_rnn_layer": lambda args, output: _recurrent(args[0], args[1:3]),
    **dict.fromkeys(("cudnn_rnn", "miopen_rnn"), lambda args, output: _recurrent(args[0], args[1])),
    "lstm_mps": lambda args, output: _recurrent(args[0], args[2]),
}
