"""What the losses share: their precision, their checks, and keeping gradients from the teacher."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from prunekit.errors import ConfigError

_target_learns = ContextVar("target_learns", default=False)


@contextmanager
def learning_target() -> Iterator[None]:
    """Let gradients into the losses' second argument: it comes from connectors, and the teacher is behind them."""
    token = _target_learns.set(True)
    try:
        yield
    finally:
        _target_learns.reset(token)


class DistillationLoss(nn.Module):
    """Base of the losses, which are called as `loss(student, teacher, ...)` on tensors of one shape."""

    def channel_axes(self) -> dict[str, int]:
        """For each parameter that has one entry for each feature channel, that axis. Pruning cuts along it."""
        return {}

    def why_constant(self, shape: torch.Size) -> str | None:
        """Why the loss gives no gradient on tensors of this shape, if it does not, and what to use instead."""
        return None

    def _pair(
        self,
        student: Tensor,
        teacher: Tensor,
        *,
        min_ndim: int = 0,
        channels: int | None = None,
        axis: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The two tensors in at least float32, since sums of squares overflow float16. The teacher's is detached."""
        name, shape = type(self).__name__, tuple(student.shape)
        if student.shape != teacher.shape:
            raise ConfigError(f"{name} needs equal shapes, not {shape} and {tuple(teacher.shape)}. Add a connector.")
        if channels is not None and (student.ndim != 4 or shape[1] != channels):
            raise ConfigError(f"{name} was built for (N, {channels}, H, W) maps and got {shape}. Check `channels`.")
        if student.ndim < min_ndim:
            raise ConfigError(f"{name} needs at least {min_ndim} axes and got {shape}. Tap another layer.")
        if axis is not None and not -student.ndim <= axis < student.ndim:
            raise ConfigError(f"{name} was given axis={axis}, which tensors of shape {shape} do not have.")
        dtype = torch.promote_types(torch.promote_types(student.dtype, teacher.dtype), torch.float32)
        return student.to(dtype), (teacher if _target_learns.get() else teacher.detach()).to(dtype)


def check_classes(loss: nn.Module, logits: Tensor, axis: int) -> None:
    if logits.shape[axis] == 1:
        raise ConfigError(
            f"{type(loss).__name__} takes a softmax over axis {axis} of {tuple(logits.shape)}, which is 1 whatever the "
            "logits are. For masks and other heads that end in a sigmoid, use SigmoidKLDivergence."
        )


def positive(name: str, value: float) -> float:
    if not 0 < value < math.inf:
        raise ConfigError(f"{name} must be positive, not {value}.")
    return value


def not_negative(name: str, value: float) -> float:
    if not 0 <= value < math.inf:
        raise ConfigError(f"{name} must be zero or more, not {value}.")
    return value


def divergence(student_log: Tensor, teacher_log: Tensor) -> Tensor:
    """Elementwise KL from log-probabilities. A class that the teacher rules out adds nothing."""
    probability = teacher_log.exp()
    return probability * (teacher_log - student_log).masked_fill(probability == 0, 0)
