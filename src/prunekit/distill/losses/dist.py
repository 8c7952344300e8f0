"""Distillation from a stronger teacher (Huang et al., 2022)."""

from torch import Tensor

from prunekit.distill.losses.base import DistillationLoss, check_classes, not_negative, positive


class DISTLoss(DistillationLoss):
    """One minus the mean Pearson correlation of the class probabilities: by sample, plus by class.

    Args:
        tau: The temperature. The loss is multiplied by its square.
        inter: The weight of the correlation across classes, within a sample.
        intra: The weight of the correlation across samples, within a class. Positions of a map count as samples.
    """

    def __init__(self, tau: float = 1.0, inter: float = 1.0, intra: float = 1.0) -> None:
        super().__init__()
        self.tau = positive("tau", tau)
        self.inter, self.intra = not_negative("inter", inter), not_negative("intra", intra)

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        pair = self._pair(student, teacher, min_ndim=2)
        check_classes(self, student, 1)
        student, teacher = ((logits / self.tau).softmax(1).movedim(1, -1).flatten(0, -2) for logits in pair)
        inter, intra = (1 - _correlation(student, teacher, axis).mean() for axis in (1, 0))
        return self.tau**2 * (self.inter * inter + self.intra * intra)


def _correlation(a: Tensor, b: Tensor, axis: int) -> Tensor:
    a, b = a - a.mean(axis, keepdim=True), b - b.mean(axis, keepdim=True)
    return (a * b).sum(axis) / (a.norm(dim=axis) * b.norm(dim=axis) + 1e-8)
