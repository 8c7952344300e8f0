"""Focal and global distillation for detectors (Yang et al., CVPR 2022)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from prunekit.distill.losses.base import DistillationLoss, not_negative, positive
from prunekit.errors import ConfigError
from prunekit.utils.options import check_whole


class FGDLoss(DistillationLoss):
    """Imitation weighted by the boxes and the teacher's attention, plus attention and global-context terms.

    Args:
        channels: The width of both maps.
        temperature: Of the spatial and the channel attention.
        alpha: The weight of the foreground.
        beta: The weight of the background.
        gamma: The weight of the difference in attention.
        lambda_: The weight of the difference after the two trainable global-context blocks.
    """

    def __init__(
        self,
        channels: int,
        temperature: float = 0.5,
        alpha: float = 1e-3,
        beta: float = 5e-4,
        gamma: float = 1e-3,
        lambda_: float = 5e-6,
    ) -> None:
        super().__init__()
        check_whole("channels", channels, least=1)
        self.temperature = positive("temperature", temperature)
        self.alpha, self.beta = not_negative("alpha", alpha), not_negative("beta", beta)
        self.gamma, self.lambda_ = not_negative("gamma", gamma), not_negative("lambda_", lambda_)
        self.student_context, self.teacher_context = GlobalContext(channels), GlobalContext(channels)

    def channel_axes(self) -> dict[str, int]:
        axes = {"pool.weight": 1, "squeeze.weight": 1, "expand.weight": 0, "expand.bias": 0}
        return {f"{side}_context.{key}": axis for side in ("student", "teacher") for key, axis in axes.items()}

    def forward(self, student: Tensor, teacher: Tensor, boxes: Sequence[Tensor], image_size: Sequence[int]) -> Tensor:
        """`boxes` has one (k, 4) xyxy tensor an image, in pixels of an input of `image_size` (height, width)."""
        student, teacher = self._pair(student, teacher, channels=self.student_context.pool.in_features)
        count, _, height, width = student.shape
        _check_boxes(boxes, count, image_size)
        with torch.autocast(student.device.type, enabled=False):
            foreground = torch.stack([_box_mask(b.to(student.device), image_size, height, width) for b in boxes])
            foreground = foreground.flatten(1).to(student.dtype)
            outside = (foreground == 0).to(student.dtype)
            background = outside / outside.sum(1, keepdim=True).clamp(min=1)

            student, teacher = student.flatten(2), teacher.flatten(2)
            student_spatial, student_channel = self._attention(student)
            spatial, channel = self._attention(teacher)
            difference = student - teacher
            by_position = (channel[:, None] @ difference.square())[:, 0]
            focal = (by_position * spatial * (self.alpha * foreground + self.beta * background)).sum()
            attention = (student_spatial - spatial).abs().sum() + (student_channel - channel).abs().sum()
            shift = self.student_context(student) - self.teacher_context(teacher)
            relation = (difference + shift[:, :, None]).square().sum()
            return (focal + self.gamma * attention + self.lambda_ * relation) / count

    def _attention(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        size = maps.abs()
        spatial, channel = (size.mean(axis) / self.temperature for axis in (1, 2))
        return maps.shape[2] * spatial.softmax(1), maps.shape[1] * channel.softmax(1)


class GlobalContext(nn.Module):
    """What a global-context block adds to each channel of (N, C, positions) maps. It starts at zero.

    It computes in the maps' precision, whatever its own. A 1x1 convolution of one position is a linear layer.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(channels // 2, 1)
        self.pool = nn.Linear(channels, 1, bias=False)  # the softmax would cancel a bias
        self.squeeze = nn.Linear(channels, hidden)
        self.norm = nn.LayerNorm(hidden)
        self.expand = nn.Linear(hidden, channels)
        nn.init.kaiming_normal_(self.pool.weight, nonlinearity="relu")
        nn.init.zeros_(self.expand.weight)
        nn.init.zeros_(self.expand.bias)

    def forward(self, maps: Tensor) -> Tensor:
        def weights(layer: nn.Linear | nn.LayerNorm) -> tuple[Tensor, Tensor]:
            return layer.weight.to(maps.dtype), layer.bias.to(maps.dtype)

        shares = (self.pool.weight.to(maps.dtype).expand(len(maps), 1, -1) @ maps).softmax(2)
        hidden = F.linear((shares @ maps.mT)[:, 0], *weights(self.squeeze))
        hidden = F.layer_norm(hidden, self.norm.normalized_shape, *weights(self.norm))
        return F.linear(hidden.relu(), *weights(self.expand))


def _check_boxes(boxes: Sequence[Tensor], count: int, image_size: Sequence[int]) -> None:
    if len(boxes) != count or not all(isinstance(b, Tensor) and (b.shape[1:] == (4,) or not b.numel()) for b in boxes):
        found = [tuple(b.shape) if isinstance(b, Tensor) else type(b).__name__ for b in boxes]
        raise ConfigError(f"FGDLoss needs one (k, 4) tensor of boxes for each of its {count} images, not {found}.")
    if len(image_size) != 2 or any(isinstance(side, Sequence) or side <= 0 for side in image_size):
        raise ConfigError(f"image_size is the (height, width) of the whole padded batch, not {image_size}.")


def _box_mask(boxes: Tensor, image_size: Sequence[int], height: int, width: int) -> Tensor:
    """Each cell's weight: one over the area, in cells, of the smallest box that touches it."""
    boxes = boxes.detach().as_subclass(Tensor).to(torch.promote_types(boxes.dtype, torch.float32))
    if not boxes.numel():
        return boxes.new_zeros(height, width)
    rows = _span(boxes[:, 1::2] / image_size[0] * height, height)
    columns = _span(boxes[:, 0::2] / image_size[1] * width, width)
    return (rows[:, :, None] * columns[:, None]).amax(0)


def _span(ends: Tensor, length: int) -> Tensor:
    first, last = ends[:, :1].floor(), ends[:, 1:].ceil()
    cells = torch.arange(length, device=ends.device)
    return ((cells >= first) & (cells <= last)) / (last - first + 1).clamp(min=1)
