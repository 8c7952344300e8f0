"""Small, configurable networks that a CPU can train: two detectors and a classifier."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torchvision
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.retinanet import RetinaNet, RetinaNetHead
from torchvision.models.detection.ssd import SSD
from torchvision.models.resnet import BasicBlock
from torchvision.ops import Conv2dNormActivation
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from prunekit.errors import ConfigError

# Known before any is built: the builders of detectors and segmenters download weights by default.
_RESNETS = torchvision.models.list_models(torchvision.models, include=["resnet*", "resnext*", "wide_resnet*"])


def small_retinanet(
    num_classes: int,
    *,
    backbone: str = "resnet18",
    widths: Sequence[int] | None = None,
    fpn_channels: int = 96,
    norm_groups: int = 12,
    anchor_size: int = 16,
    aspect_ratios: Sequence[float] = (1.0,),
    min_size: int = 240,
    max_size: int = 320,
    **options: Any,
) -> RetinaNet:
    """torchvision's RetinaNet with a narrow FPN and GroupNorm heads, which learn far faster than bare ones.

    `num_classes` counts the background, as in torchvision. `widths` replaces the named ResNet with four stages of
    one block each. Other options go to `RetinaNet`.
    """
    if widths is not None:
        body = _narrow_resnet(widths)
    elif backbone in _RESNETS:
        body = torchvision.models.get_model(backbone)
    else:
        raise ConfigError(f"small_retinanet takes a ResNet as its backbone, not {backbone!r}.")
    stages = ["layer2", "layer3", "layer4"]
    features = BackboneWithFPN(
        body,
        return_layers={name: str(level) for level, name in enumerate(stages)},
        in_channels_list=[_last_width(body.get_submodule(name)) for name in stages],
        out_channels=fpn_channels,
        extra_blocks=LastLevelP6P7(fpn_channels, fpn_channels),
    )
    sizes = tuple(tuple(int(anchor_size * 2 ** (level + third / 3)) for third in range(3)) for level in range(5))
    anchors = AnchorGenerator(sizes, (tuple(aspect_ratios),) * len(sizes))
    head = RetinaNetHead(
        fpn_channels, anchors.num_anchors_per_location()[0], num_classes, partial(nn.GroupNorm, norm_groups)
    )
    return RetinaNet(
        features, num_classes, min_size=min_size, max_size=max_size, anchor_generator=anchors, head=head, **options
    )


def small_ssd(
    num_classes: int,
    *,
    widths: Sequence[int] = (16, 32, 64, 96, 96),
    size: Sequence[int] = (256, 192),
    scales: Sequence[float] = (0.07, 0.17, 0.3, 0.5),
    **options: Any,
) -> SSD:
    """torchvision's SSD on a narrow VGG with BatchNorm, with one stage a width and heads on the last three.

    `size` is (width, height). `scales` are the default boxes' sizes as shares of the image: one a head, and an
    upper bound. Other options go to `SSD`.
    """
    if len(widths) < 3 or len(scales) != 4:
        raise ConfigError("small_ssd needs at least three widths, and four scales.")
    anchors = DefaultBoxGenerator([[2]] * 3, scales=list(scales))
    return SSD(_NarrowVGG(widths), anchors, (size[0], size[1]), num_classes, **options)


def small_resnet(
    num_classes: int, *, widths: Sequence[int] = (16, 32, 64), depth: int = 1, in_channels: int = 1
) -> nn.Module:
    """A residual classifier for small images, with `depth` blocks a width. The defaults give ResNet-8."""
    layers: dict[str, nn.Module] = {"stem": Conv2dNormActivation(in_channels, widths[0])}
    layers.update(_residual_stages(widths, depth))
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(widths[-1], num_classes))
    return nn.Sequential(OrderedDict(layers))


class _NarrowVGG(nn.Module):
    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        # A strided first layer: at full resolution it would take most of the time.
        stages: list[nn.Module] = [Conv2dNormActivation(3, widths[0], stride=2)]
        for before, width in pairwise(widths):
            stages.append(
                nn.Sequential(nn.MaxPool2d(2), Conv2dNormActivation(before, width), Conv2dNormActivation(width, width))
            )
        self.stages = nn.ModuleList(stages)
        self.out_channels = list(widths[-3:])

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        maps = []
        for stage in self.stages:
            x = stage(x)
            maps.append(x)
        return OrderedDict((str(level), features) for level, features in enumerate(maps[-3:]))


def _residual_stages(widths: Sequence[int], depth: int) -> dict[str, nn.Module]:
    stages: dict[str, nn.Module] = {}
    for index, width in enumerate(widths):
        first = BasicBlock(width, width)
        if index:
            before = widths[index - 1]
            shortcut = Conv2dNormActivation(before, width, kernel_size=1, stride=2, activation_layer=None)
            first = BasicBlock(before, width, stride=2, downsample=shortcut)
        stages[f"layer{index + 1}"] = nn.Sequential(first, *(BasicBlock(width, width) for _ in range(depth - 1)))
    return stages


def _narrow_resnet(widths: Sequence[int]) -> nn.Module:
    if len(widths) != 4:
        raise ConfigError(f"small_retinanet needs four widths, one a stage, not {list(widths)}.")
    stem = nn.Sequential(Conv2dNormActivation(3, widths[0], stride=2), nn.MaxPool2d(2))
    return nn.Sequential(OrderedDict(stem=stem, **_residual_stages(widths, depth=1)))


def _last_width(stage: nn.Module) -> int:
    return [layer for layer in stage.modules() if isinstance(layer, nn.Conv2d)][-1].out_channels
