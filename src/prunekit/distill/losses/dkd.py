"""Decoupled knowledge distillation (Zhao et al., 2022)."""

import torch
from torch import Tensor

from prunekit.distill.losses.base import DistillationLoss, check_classes, divergence, not_negative, positive
from prunekit.errors import ConfigError


class DKDLoss(DistillationLoss):
    """KL split in two: the label against all other classes, and among those other classes.

    Args:
        tau: The temperature. The loss is multiplied by its square.
        alpha: The weight of the target part.
        beta: The weight of the non-target part.
    """

    def __init__(self, tau: float = 1.0, alpha: float = 1.0, beta: float = 8.0) -> None:
        super().__init__()
        self.tau = positive("tau", tau)
        self.alpha, self.beta = not_negative("alpha", alpha), not_negative("beta", beta)

    def forward(self, student: Tensor, teacher: Tensor, labels: Tensor) -> Tensor:
        student, teacher = self._pair(student, teacher, min_ndim=2)
        check_classes(self, student, 1)
        if student.ndim != 2 or labels.shape != student.shape[:1] or labels.is_floating_point():
            raise ConfigError(
                "DKDLoss needs (N, classes) logits and N integer labels, not "
                f"{tuple(student.shape)} and {labels.dtype} labels of shape {tuple(labels.shape)}."
            )
        target = labels.long()[:, None]
        order_of = torch.arange(student.shape[1] - 1, device=student.device)
        others = order_of + (order_of >= target)
        (student_binary, student_rest), (teacher_binary, teacher_rest) = (
            _split((logits / self.tau).log_softmax(1), target, others) for logits in (student, teacher)
        )
        target_part = divergence(student_binary, teacher_binary).sum()
        other_part = divergence(student_rest, teacher_rest).sum()
        return self.tau**2 * (self.alpha * target_part + self.beta * other_part) / len(student)


def _split(logs: Tensor, target: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    rest = logs.gather(1, others)
    total = rest.logsumexp(1, keepdim=True)
    return torch.cat([logs.gather(1, target), total], 1), rest - total
