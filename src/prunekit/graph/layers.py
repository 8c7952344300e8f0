"""Recognising a layer, that is a convolution or a product with a weight matrix, among the ops of a forward pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from prunekit.surgery.tensors import named_tensors
from prunekit.utils.torch_compat import ConvNd

DEFORMABLE = "torchvision::deform_conv2d"
KINDS = {
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), "conv"),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), "conv_transpose"),
    "linear": "linear",
    **dict.fromkeys(("matmul", "mm", "addmm"), "matmul"),
}


class LayerCall(NamedTuple):
    kind: str
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    groups: int
    # For a layer that reads no fixed window: what each output position reads, with (input, tap) as the channels.
    unfold: Callable[[], Tensor] | None = None

    @classmethod
    def of(cls, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> "LayerCall | None":
        if name == DEFORMABLE:
            return cls("conv", args[0], args[1], args[4], args[11], functools.partial(_deformed_patches, *args))
        if name == "addmm":
            return cls._of_addmm(**dict(zip(("input", "mat1", "mat2"), args, strict=False)), **kwargs)
        kind = KINDS.get(name)
        if kind is None:
            return None
        second = {"matmul": "other", "mm": "mat2"}.get(name, "weight")
        names = ("input", second, "bias", "stride", "padding", "dilation", "groups")
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        weight = given.get(second)
        if not isinstance(weight, Tensor) or (kind in ("linear", "matmul") and weight.ndim != 2):
            return None
        return cls(kind, given["input"], weight, given.get("bias"), int(given.get("groups", 1)))

    @classmethod
    def _of_addmm(cls, input: Tensor, mat1: Tensor, mat2: Tensor, **options: Any) -> "LayerCall | None":
        is_plain = options.get("alpha", 1) == options.get("beta", 1) == 1
        return cls("matmul", mat1, mat2, input, 1) if is_plain and input.shape == mat2.shape[1:] else None

    @property
    def channel_axis(self) -> int:
        """The axis of channels in the input and the output alike, counted from the end."""
        return 1 - self.weight.ndim

    @property
    def weight_axes(self) -> tuple[int, int]:
        return weight_axes(self.kind)

    def macs(self, output: Tensor) -> int:
        return (self.input if self.weight_axes[0] == 0 else output).numel() * self.weight.shape[1:].numel()


def _deformed_patches(x: Tensor, weight: Tensor, offsets: Tensor, mask: Tensor, bias: Tensor, *options: Any) -> Tensor:
    """By the same deformable convolution, with a filter for each channel and tap that reads that one alone."""
    *window, _, offset_groups, uses_mask = options
    channels, kernel = x.shape[1], weight.shape[2:]
    picks = torch.eye(kernel.numel(), dtype=x.dtype, device=x.device).view(-1, 1, *kernel).repeat(channels, 1, 1, 1)
    no_bias = x.new_zeros(len(picks))
    return torch.ops.torchvision.deform_conv2d(
        x, picks, offsets, mask, no_bias, *window, channels, offset_groups, uses_mask
    )


def input_position(name: str) -> int:
    """Where a layer's op has its input among its arguments. Its weight comes next."""
    return int(name == "addmm")


def is_stock_layer(module: nn.Module) -> bool:
    """A subclass with a `forward` of its own may change its input first."""
    return isinstance(module, ConvNd | nn.Linear) and type(module).forward.__module__.startswith("torch.nn.")


def layer_name(path: str, module: nn.Module, weight_key: str, kind: str) -> str:
    """A module's own layer goes by its path; another by its caller, its weight and its op."""
    return path if is_stock_layer(module) or weight_key == f"{path}.weight" else f"{path}:{weight_key}:{kind}"


class WeightSources:
    """Knows which tensors are computed from the model's own tensors alone, and mainly from which."""

    def __init__(self, model: nn.Module) -> None:
        self.own: dict[str, Tensor] = {}
        self._sources = WeakIdKeyDictionary()
        for key, slot in named_tensors(model).items():
            if slot.tensor not in self._sources:
                self.own[key] = slot.tensor
                self._sources[slot.tensor] = key

    def key(self, tensor: Tensor) -> str | None:
        return self._sources.get(tensor)

    def follow(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        keys = [self.key(tensor) for tensor in inputs]
        known = [key for key in keys if key is not None]
        is_static = known and all(key or tensor.ndim == 0 for key, tensor in zip(keys, inputs, strict=True))
        for output in outputs:
            if is_static:
                self._sources.setdefault(output, max(known, key=lambda key: self.own[key].numel()))
            elif self.own.get(self.key(output) or "") is not output:
                self._sources.pop(output, None)


def weight_axes(kind: str) -> tuple[int, int]:
    """A weight's input axis and its output axis."""
    return (0, 1) if kind in ("conv_transpose", "matmul") else (1, 0)
