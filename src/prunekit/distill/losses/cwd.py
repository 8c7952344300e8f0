"""Channel-wise distillation (Shu et al., 2021)."""

from torch import Size, Tensor

from prunekit.distill.losses.base import DistillationLoss, divergence, positive


class CWDLoss(DistillationLoss):
    """`tau^2 * KL` between each channel's softmax over positions, averaged over samples and channels."""

    def __init__(self, tau: float = 1.0) -> None:
        super().__init__()
        self.tau = positive("tau", tau)

    def why_constant(self, shape: Size) -> str | None:
        if len(shape) > 2 and shape[2:].numel() == 1:
            return "a softmax over one position is always 1. Tap a layer before the pooling, or use RelativeMSE"
        return None

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        logs = [(maps.flatten(2) / self.tau).log_softmax(2) for maps in self._pair(student, teacher, min_ndim=3)]
        return self.tau**2 * divergence(*logs).sum(2).mean()
