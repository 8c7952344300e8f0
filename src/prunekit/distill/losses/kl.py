"""Distillation of softened class probabilities (Hinton et al., 2015)."""

from torch import Tensor

from prunekit.distill.losses.base import DistillationLoss, check_classes, divergence, positive
from prunekit.errors import ConfigError
from prunekit.utils.options import check_choice

_REDUCTIONS = ("none", "sum", "mean", "batchmean", "positionmean")


class KLDivergence(DistillationLoss):
    """`tau^2 * KL(teacher || student)`, between the softmaxes of two tensors of logits.

    Args:
        tau: The temperature.
        reduction: "none", "sum", "mean"; "batchmean", the sum over the batch size; or "positionmean", the mean over
            samples and positions, which for maps and tokens does not grow with their size.
        axis: The axis of the classes.
    """

    axis = 1  # for a loss among the hyperparameters of a format 1 checkpoint

    def __init__(self, tau: float = 1.0, reduction: str = "batchmean", axis: int = 1) -> None:
        super().__init__()
        check_choice("reduction", reduction, _REDUCTIONS)
        self.tau, self.reduction, self.axis = positive("tau", tau), reduction, axis

    def forward(
        self, student: Tensor, teacher: Tensor, weight: Tensor | None = None, avg_factor: float | Tensor | None = None
    ) -> Tensor:
        """`weight` multiplies the elements, by broadcasting; `avg_factor` replaces their count in the "mean"."""
        if avg_factor is not None and self.reduction not in ("mean", "none"):
            raise ConfigError(f"avg_factor needs reduction='mean', not {self.reduction!r}.")
        student, teacher = self._pair(student, teacher, min_ndim=2, axis=self.axis)
        check_classes(self, student, self.axis)
        loss = self.tau**2 * divergence(*((logits / self.tau).log_softmax(self.axis) for logits in (student, teacher)))
        if weight is not None:
            sizes = zip(reversed(weight.shape), reversed(loss.shape), strict=False)
            if weight.ndim > loss.ndim or any(size not in (1, full) for size, full in sizes):
                raise ConfigError(
                    f"A weight of shape {tuple(weight.shape)} does not broadcast to {tuple(loss.shape)}. "
                    "One weight a sample is a column: weight[:, None]."
                )
            loss = loss * weight
        if self.reduction == "none":
            return loss
        if avg_factor is not None:
            # No positives in a batch give a factor of 0, and weights of 0 with it.
            return loss.sum() / (avg_factor + (avg_factor == 0))
        positions = loss.numel() // loss.shape[self.axis]
        count = {"sum": 1, "mean": loss.numel(), "batchmean": len(loss), "positionmean": positions}[self.reduction]
        return loss.sum() / max(count, 1)
