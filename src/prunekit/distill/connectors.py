"""The ready-made connectors. Users import them from `prunekit.connectors`."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from prunekit.errors import ConfigError
from prunekit.utils.options import check_choice, check_whole

_KINDS = ("batch", "group", "layer", "instance")
_MODES = ("bilinear", "bicubic", "nearest", "area")


class ConvConnector(nn.Conv2d):
    """A convolution that changes the channels of (N, C, H, W) maps and keeps their size."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 1) -> None:
        check_whole("in_channels", in_channels, least=1)
        check_whole("out_channels", out_channels, least=1)
        check_whole("kernel_size", kernel_size, least=1)
        padding = kernel_size // 2 if kernel_size % 2 else "same"
        super().__init__(in_channels, out_channels, kernel_size, padding=padding)


class NormConnector(nn.Module):
    """Normalises (N, C, ...) features, then scales and shifts each channel by trained amounts.

    Args:
        channels: The features' width.
        kind: What one mean and variance cover. "batch": a channel, over samples and positions. "instance": a channel
            of one sample. "group": a group of channels of one sample. "layer": the channels at one position.
        groups: For "group". The default is the largest power of two, up to 32, that divides `channels`.
    """

    running_mean: Tensor | None
    running_var: Tensor | None

    def __init__(self, channels: int, kind: str = "batch", groups: int | None = None) -> None:
        super().__init__()
        check_whole("channels", channels, least=1)
        check_choice("kind", kind, _KINDS)
        if groups is not None and (kind != "group" or groups < 1 or channels % groups):
            raise ConfigError(f"groups={groups} needs kind='group', and must divide the {channels} channels.")
        self.kind, self.groups = kind, groups or math.gcd(32, channels)
        self.weight, self.bias = nn.Parameter(torch.ones(channels)), nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels) if kind == "batch" else None)
        self.register_buffer("running_var", torch.ones(channels) if kind == "batch" else None)

    def forward(self, features: Tensor) -> Tensor:
        channels = len(self.weight)
        if features.shape[1:2] != (channels,):
            raise ConfigError(f"NormConnector was built for {channels} channels and got {tuple(features.shape)}.")
        if self.kind == "batch":
            # A last batch of one sample has no statistics of its own.
            fresh = self.training and features.numel() > channels
            return F.batch_norm(features, self.running_mean, self.running_var, self.weight, self.bias, fresh)
        if self.kind == "layer":
            return F.layer_norm(features.movedim(1, -1), (channels,), self.weight, self.bias).movedim(-1, 1)
        # Pruning may leave a width that the groups no longer divide.
        groups = channels if self.kind == "instance" else math.gcd(self.groups, channels)
        return F.group_norm(features, groups, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, kind={self.kind!r}"


class ResizeConnector(nn.Module):
    """Interpolates (N, C, H, W) maps to `size`: one side, or (height, width)."""

    def __init__(self, size: int | tuple[int, int], mode: str = "bilinear") -> None:
        super().__init__()
        self.size = (size, size) if isinstance(size, int) else tuple(size)
        if len(self.size) != 2 or min(self.size) < 1:
            raise ConfigError(f"size must be a positive side or (height, width), not {size}.")
        check_choice("mode", mode, _MODES)
        self.mode = mode

    def forward(self, maps: Tensor) -> Tensor:
        return F.interpolate(maps, self.size, mode=self.mode)

    def extra_repr(self) -> str:
        return f"{self.size}, mode={self.mode!r}"
