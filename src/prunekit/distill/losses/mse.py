"""Plain feature imitation."""

from torch import Tensor
from torch.nn import functional as F

from prunekit.distill.losses.base import DistillationLoss


class FeatureMSE(DistillationLoss):
    """The mean squared difference over all elements."""

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        return F.mse_loss(*self._pair(student, teacher))


class RelativeMSE(DistillationLoss):
    """The mean squared difference as a share of the two tensors' mean square, so that their scale does not matter.

    It is 0 for equal tensors, 1 for unrelated ones around zero, and at most 2. The divisor gives no gradient.

    Args:
        axis: Take the share along this axis, for each position apart. With -1, a transformer's few huge tokens do not
            drown the others. By default it is taken over the whole tensor.
    """

    def __init__(self, axis: int | None = None) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        student, teacher = self._pair(student, teacher, axis=self.axis)
        power = (student.detach().square() + teacher.detach().square()).mean(self.axis)
        # Positions near zero, such as padding, must not count as much as the others.
        floor = 0.01 * power.mean() + 1e-20
        return ((student - teacher).square().mean(self.axis) / power.maximum(floor)).mean()
