"""Choosing each output's loss, and a weight in the units of the task's own loss.

The task's value and gradient make poor units: both are near zero on a batch that the model has learned by heart. Its
curvature over the term's does not depend on the fit. It is exactly 1 for a mean cross-entropy, and follows any factor
on the loss, a sum over pixels, or a division by the number of objects.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from prunekit.distill.automatic.heads import Head, softmax_axis
from prunekit.distill.automatic.module_outputs import ModuleOutput
from prunekit.distill.losses.base import DistillationLoss
from prunekit.distill.losses.kl import KLDivergence
from prunekit.distill.losses.sigmoid_kl import SigmoidKLDivergence
from prunekit.distill.padding import real_positions, without_padding
from prunekit.utils.failures import raise_machine_failure

FEATURES_WEIGHT = 4  # of all the features together, in units of the outputs' `loss_range`
_TEMPERATURE = 4  # for one prediction a sample. On maps and anchors it would let the background drown the objects.
_TRAINED_FIT = 0.2
_LEAST_FACTOR = 0.02
_FEWEST_ROWS = 4
_SATURATED = 1e-5
VALUES = "boxes or other values"  # the kind of the outputs that are no logits


@dataclass
class OutputLoss:
    """The loss that suits one output, by its class's name, and the weight to give it."""

    kind: str
    loss: str
    options: dict[str, Any]
    weight: float
    loss_range: float  # about what the task's loss would rise by if this output knew nothing
    fit: float | None = None  # how well logits predict this batch's labels: 0 by chance, 1 at best
    channel_axis: int | None = None  # only if the output has positions, which may be padding
    share_read: float = 1  # of its entries, by the task's loss


def teacher_factor(fit: float | None) -> float:
    """What multiplies the weights for a copy of the student. An untrained one would only hold the student back."""
    return 1.0 if fit is None else min(1.0, max(_LEAST_FACTOR, max(fit / _TRAINED_FIT, 0) ** 2))


def best_fit(fits: Iterable[float | None]) -> float | None:
    return max((fit for fit in fits if fit is not None), default=None)


def output_loss(
    task_loss: Tensor, head: Head, outputs: list[ModuleOutput], matches: list[ModuleOutput], samples: int | None
) -> OutputLoss:
    """The loss for the `outputs` of one tap. `matches` are the teacher's, if it has any.

    With the number of `samples`, an output that has more rows than that counts at its real positions only.
    """
    found = _Output(task_loss, outputs)
    axis = softmax_axis(found.gradients) if head.has_softmax else None
    channel_axis, shape = axis or outputs[0].channel_axis, outputs[0].shape
    has_positions = shape.numel() > len(found.values[0]) * shape[channel_axis]
    if samples is not None and (has_positions or (len(shape) == 2 and shape[0] > samples)):
        found.channel_axis = channel_axis
    loss = _loss_for(found, head, axis, [match.value.float() for match in matches if match.value is not None])
    share = sum(int(each.count_nonzero()) for each in found.gradients) / sum(map(torch.numel, found.gradients))
    return replace(loss, channel_axis=found.channel_axis, share_read=share)


class _Output:
    """The tensors of one tap, and the first two derivatives of the task's loss there."""

    def __init__(self, task_loss: Tensor, outputs: list[ModuleOutput]) -> None:
        self.values = [output.value.float() for output in outputs if output.value is not None]
        self.channel_axis: int | None = None  # set if padding is to be left out
        self._edges = [output.edge for output in outputs]
        # Keeps the gradients of float16 outputs from underflowing.
        self._scale = 2.0 ** (8 - math.frexp(task_loss.item())[1])
        self._slopes = _gradients(task_loss.float() * self._scale, self._edges, self.values, create_graph=True)
        self.gradients = [slope.detach().float() / self._scale for slope in self._slopes]

    def real(self, tensors: list[Tensor]) -> list[Tensor]:
        """Tensors of these shapes, at the real positions. Others stay whole, as does one that the loss did not read."""
        axis = self.channel_axis
        if axis is None or [x.shape for x in tensors] != [x.shape for x in self.values]:
            return tensors
        masks = [real_positions(gradient, axis) if gradient.any() else None for gradient in self.gradients]
        return [without_padding(tensor, is_real, axis) for tensor, is_real in zip(tensors, masks, strict=True)]

    def weight_of(self, loss: DistillationLoss) -> float:
        """The task's curvature over that of `loss`; 0 if it has no second derivative."""
        students = [value.clone().requires_grad_() for value in self.values]
        term = torch.stack(
            [loss(*pair) for pair in zip(self.real(students), self.real(self.values), strict=True)]
        ).sum()
        ours = _curvature(_gradients(term, students, self.values, create_graph=True), students, self.values)
        return _curvature(self._slopes, self._edges, self.values) / self._scale / ours if ours else 0


def _loss_for(output: _Output, head: Head, axis: int | None, theirs: list[Tensor]) -> OutputLoss:
    """`axis` is that of the task's softmax, and `theirs` are the teacher's values."""
    values, gradients, theirs = map(output.real, (output.values, output.gradients, theirs))
    # A student that has just been cut says little of how well its teacher was trained.
    judged = [values, theirs] if [x.shape for x in theirs] == [x.shape for x in values] else [values]
    are_positions = output.channel_axis is not None
    if head.has_softmax and (found := _saturated(values, gradients)):
        return _softmax(found[0], judged, gradients, found[1], are_positions)
    if axis is not None:
        weight = output.weight_of(KLDivergence(1, "positionmean", axis)) or _softmax_factor(values, gradients, axis)
        if 0 < weight < math.inf:
            return _softmax(weight, judged, gradients, axis, are_positions)
    elif head.has_sigmoid and 0 < (weight := output.weight_of(SigmoidKLDivergence())) < math.inf:
        return _sigmoid(weight, judged, gradients)
    # To first order, the loss rises by its slope times the size of the values. A new student's are still small.
    known = values + theirs
    size = max(float(value.square().mean().sqrt()) for value in known)
    spread = max(float(value.std(correction=0)) for value in known) or size  # an offset is learnt at no cost
    slope = sum(float(gradient.abs().sum()) for gradient in gradients)
    size, spread = (each * slope if math.isfinite(each * slope) else 0 for each in (size, spread))
    return OutputLoss(VALUES, "RelativeMSE", {}, size / len(values), spread)


def _softmax_factor(logits: list[Tensor], gradients: list[Tensor], axis: int) -> float:
    """The weight for a loss that has no second derivative, such as CTC.

    A row's gradient is its factor times p - y, so a class that the target rules out shows that factor.
    """
    ratios = [g / values.softmax(axis).clamp(min=_SATURATED**4) for values, g in zip(logits, gradients, strict=True)]
    return sum(float(ratio.amax(axis).sum()) for ratio in ratios) / len(logits)


def _softmax(
    weight: float, judged: list[list[Tensor]], gradients: list[Tensor], axis: int, are_positions: bool
) -> OutputLoss:
    """`judged` has the student's logits, and the teacher's if they are known."""
    logits, classes = judged[0], judged[0][0].shape[axis]
    chances = [[values.softmax(axis) for values in each] for each in judged]
    targets = [p - g * (p.numel() / classes / weight) for p, g in zip(chances[0], gradients, strict=True)]
    fits = [_fit(each, targets) for each in chances]
    if sum(map(torch.numel, logits)) < _FEWEST_ROWS * classes:  # one mistake says little, but confidence shows training
        fits = [_fit(each, [(p == p.amax(axis, keepdim=True)).float() for p in each]) for each in chances]
    options: dict[str, Any] = {"tau": _TEMPERATURE}
    if are_positions or logits[0].numel() > len(logits[0]) * classes or axis != 1:
        options = {"reduction": "positionmean"} | ({} if axis == 1 else {"axis": axis})
    loss_range = weight * len(logits) * math.log(classes)
    return OutputLoss("softmax logits", "KLDivergence", options, weight, loss_range, best_fit(fits))


def _sigmoid(weight: float, judged: list[list[Tensor]], gradients: list[Tensor]) -> OutputLoss:
    chances = [[values.sigmoid() for values in each] for each in judged]
    targets = [p - g * (p.numel() / weight) for p, g in zip(chances[0], gradients, strict=True)]
    mean, fit = _joined(chances[0]).mean(), best_fit(_fit(each, targets) for each in chances)
    loss_range = weight * len(targets) * float(torch.special.entr(mean) + torch.special.entr(1 - mean))
    return OutputLoss("sigmoid logits", "SigmoidKLDivergence", {}, weight, loss_range, fit)


def _fit(chances: list[Tensor], targets: list[Tensor]) -> float | None:
    """The slope of the predictions over the targets, which are read off a cross-entropy's gradient, p - y.

    So it also serves soft targets, as from mixup or label smoothing.
    """
    p, y = _joined(chances), _joined(targets).clamp(0, 1)
    y = y - y.mean()
    return float((p * y).sum() / y.square().sum()) if y.abs().max() > 1e-3 else None


def _saturated(logits: list[Tensor], gradients: list[Tensor]) -> tuple[float, int] | None:
    """The weight and the axis of a softmax that is so sure, and right, that float32 has lost its curvature.

    The other classes' gradients are still their chances times the loss's factor.
    """
    for axis in dict.fromkeys((1, logits[0].ndim - 1)):
        chances, gradient = _joined([values.softmax(axis) for values in logits]), _joined(gradients)
        rows, is_rest = len(chances) / logits[0].shape[axis], chances < _SATURATED
        if is_rest.any() and (is_rest | (chances > 1 - _SATURATED)).all():
            # A wrong row pushes the logit of an unlikely class up.
            if (gradient[is_rest] < 0).any():
                return None
            # On the host, since such chances need float64, which MPS lacks.
            pushed, expected = (values[is_rest].cpu().double().sum() for values in (gradient, chances))
            weight = float(pushed / expected) * rows / len(logits)
            return weight if 0 < weight < math.inf else 1.0, axis
    return None


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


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
        raise_machine_failure(error)
        return 0
