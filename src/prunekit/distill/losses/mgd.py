"""Masked generative distillation (Yang et al., 2022)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from prunekit.distill.losses.base import DistillationLoss, not_negative
from prunekit.errors import ConfigError
from prunekit.utils.options import check_whole


class MGDLoss(DistillationLoss):
    """Hides random positions of the student's map, and has two 3x3 convolutions regenerate the teacher's from it.

    Args:
        channels: The width of both maps.
        mask_ratio: The chance that a position is hidden.
        alpha: Multiplies the sum of squared errors over the batch size.
    """

    def __init__(self, channels: int, mask_ratio: float = 0.65, alpha: float = 2e-5) -> None:
        super().__init__()
        check_whole("channels", channels, least=1)
        if not 0 <= mask_ratio < 1:
            raise ConfigError(f"mask_ratio must be at least 0 and below 1, not {mask_ratio}.")
        self.mask_ratio, self.alpha = mask_ratio, not_negative("alpha", alpha)
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)

    def channel_axes(self) -> dict[str, int]:
        return {"first.weight": 1, "second.weight": 0, "second.bias": 0}

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        student, teacher = self._pair(student, teacher, channels=self.first.in_channels)
        count, _, height, width = student.shape
        visible = torch.rand(count, 1, height, width, device=student.device) <= 1 - self.mask_ratio
        generated = self.second(self.first((student * visible).to(self.first.weight.dtype)).relu())
        return self.alpha * F.mse_loss(generated.to(teacher.dtype), teacher, reduction="sum") / count
