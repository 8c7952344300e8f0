"""Plain feature imitation."""

from torch import Tensor
from torch.nn import functional as F

from prunekit.distill.losses.base import DistillationLoss


class FeatureMSE(DistillationLoss):
    """The mean squared difference over all elements."""

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        return F.mse_loss(*self._pair(student, teacher))
