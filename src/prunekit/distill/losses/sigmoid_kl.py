"""Distillation of independent probabilities: masks, multi-label heads, and detectors' class scores."""

from torch import Tensor
from torch.nn import functional as F

from prunekit.distill.losses.base import DistillationLoss, divergence, positive


class SigmoidKLDivergence(DistillationLoss):
    """`tau^2 * KL(teacher || student)` between the sigmoids of each pair of logits, averaged over all of them."""

    def __init__(self, tau: float = 1.0) -> None:
        super().__init__()
        self.tau = positive("tau", tau)

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        student, teacher = (logits / self.tau for logits in self._pair(student, teacher))
        yes, no = (divergence(F.logsigmoid(sign * student), F.logsigmoid(sign * teacher)) for sign in (1, -1))
        return self.tau**2 * (yes + no).mean()
