"""Distillation by Pearson correlation (Cao et al., 2022)."""

from torch import Tensor
from torch.nn import functional as F

from prunekit.distill.losses.base import DistillationLoss


class PKDLoss(DistillationLoss):
    """Half the mean squared difference, once each channel is standardised over the batch and its positions."""

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        student, teacher = self._pair(student, teacher, min_ndim=2)
        return F.mse_loss(_standardised(student), _standardised(teacher)) / 2


def _standardised(maps: Tensor) -> Tensor:
    axes = [0, *range(2, maps.ndim)]
    centred = maps - maps.mean(axes, keepdim=True)
    if maps.numel() == maps.shape[1]:
        return centred  # one value a channel has no spread
    return centred / (maps.std(axes, keepdim=True) + 1e-6)
