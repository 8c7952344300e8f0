"""Choosing each output's loss, and a weight in the units of the task's own loss.

The task's value and gradient make poor units: both are near zero on a batch that the model has learned by heart. Its
curvature over the term's does not depend on the fit. It is exactly 1 for a mean cross-entropy, and follows any factor
on the loss, a sum over pixels, or a division by the number of objects.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from prunekit.distill.automatic.module_outputs import Output
from prunekit.distill.automatic.outputs import Head, softmax_axis
from prunekit.distill.losses.kl import KLDivergence
from prunekit.distill.losses.sigmoid_kl import SigmoidKLDivergence

FEATURES_WEIGHT = 4  # of all the features together, in units of what the outputs have at stake
_TEMPERATURE = 4  # for one prediction a sample. On maps and anchors it would let the background drown the objects.
_TRAINED_SKILL = 0.2
_LEAST_TRUST = 0.02


@dataclass
class OutputLoss:
    kind: str
    loss: str
    options: dict[str, Any]
    weight: float
    stake: float  # about what the task's loss would rise by if this output knew nothing
    skill: float | None = None  # how well logits predict this batch's labels: 0 by chance, 1 at best


def trust_in(skill: float | None) -> float:
    """What multiplies the weights for a copy of the student. An untrained one would only hold the student back."""
    return 1.0 if skill is None else min(1.0, max(_LEAST_TRUST, max(skill / _TRAINED_SKILL, 0) ** 2))


def output_loss(task_loss: Tensor, head: Head, outputs: list[Output], twins: list[Output]) -> OutputLoss:
    """The loss for the `outputs` of one tap. `twins` are the teacher's, if it has any."""
    values = [output.value.float() for output in outputs if output.value is not None]
    edges = [output.edge for output in outputs]
    # Keeps the gradients of float16 outputs from underflowing.
    scale = 2.0 ** (8 - math.frexp(task_loss.item())[1])
    slopes = _gradients(task_loss.float() * scale, edges, values, create_graph=True)
    gradients = [slope.detach().float() / scale for slope in slopes]
    axis = softmax_axis(gradients) if head.has_softmax else None
    if axis is not None or head.has_sigmoid:
        loss = SigmoidKLDivergence() if axis is None else KLDivergence(1, "positionmean", axis)
        students = [value.clone().requires_grad_() for value in values]
        term = torch.stack([loss(*pair) for pair in zip(students, values, strict=True)]).sum()
        ours = _curvature(_gradients(term, students, values, create_graph=True), students, values)
        weight = _curvature(slopes, edges, values) / scale / ours if ours else 0
        if 0 < weight < math.inf:
            return _sigmoid(weight, values, gradients) if axis is None else _softmax(weight, values, gradients, axis)
    # To first order, the loss rises by its slope times the size of the values. A new student's are still small.
    size = max(float(out.value.float().square().mean().sqrt()) for out in outputs + twins if out.value is not None)
    stake = size * sum(float(gradient.abs().sum()) for gradient in gradients)
    stake = stake if math.isfinite(stake) else 0
    return OutputLoss("boxes or other values", "RelativeMSE", {}, stake / len(values), stake)


def _softmax(weight: float, logits: list[Tensor], gradients: list[Tensor], axis: int) -> OutputLoss:
    classes = logits[0].shape[axis]
    hits = []
    for values, gradient in zip(logits, gradients, strict=True):
        lowest, labels = gradient.min(axis, keepdim=True)  # the loss pushes the label's logit up
        hits.append(values.softmax(axis).gather(axis, labels)[lowest < 0])
    skill = (float(torch.cat(hits).mean()) - 1 / classes) / (1 - 1 / classes)
    options: dict[str, Any] = {"tau": _TEMPERATURE}
    if logits[0].numel() > len(logits[0]) * classes or axis != 1:
        options = {"reduction": "positionmean"} | ({} if axis == 1 else {"axis": axis})
    stake = weight * len(logits) * math.log(classes)
    return OutputLoss("softmax logits", "KLDivergence", options, weight, stake, skill)


def _sigmoid(weight: float, logits: list[Tensor], gradients: list[Tensor]) -> OutputLoss:
    chances, gradient = (torch.cat([tensor.flatten() for tensor in each]) for each in (logits, gradients))
    chances = chances.sigmoid()
    skill = float(chances[gradient < 0].mean() - chances[gradient > 0].mean())
    entropy = float(torch.special.entr(chances.mean()) + torch.special.entr(1 - chances.mean()))
    stake = weight * len(logits) * entropy
    return OutputLoss("sigmoid logits", "SigmoidKLDivergence", {}, weight, stake, None if math.isnan(skill) else skill)


def _gradients(total: Tensor, inputs: Sequence[Any], like: list[Tensor], *, create_graph: bool) -> list[Tensor]:
    found = torch.autograd.grad(total, inputs, retain_graph=True, create_graph=create_graph, allow_unused=True)
    return [torch.zeros_like(value) if each is None else each for each, value in zip(found, like, strict=True)]


def _curvature(slopes: list[Tensor], inputs: Sequence[Any], like: list[Tensor]) -> float:
    """How far the gradient moves for a fixed random step. 0 if the loss has no second derivative."""
    generator = torch.Generator().manual_seed(0)
    steps = [torch.randn(value.shape, generator=generator).to(value) for value in like]
    along = torch.stack([(slope * step).sum() for slope, step in zip(slopes, steps, strict=True)]).sum()
    try:
        return sum(float(each.float().abs().sum()) for each in _gradients(along, inputs, like, create_graph=False))
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return 0
