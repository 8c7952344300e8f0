"""A refit whose pull toward the old weights follows the evidence, and which can aim past the layer's activation."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from prunekit.pruning.reconstruction.statistics import Regression
from prunekit.utils.ranks import Ranks

_FIRMEST = 3.0  # the ridge, in units of a column's mean variance times the number of columns
_STEPS, _LONGEST_STEP = 3, 2.0
_TINY = 1e-30


class FitRows(NamedTuple):
    """`targets + shortcuts` is what the activation should read."""

    patches: Tensor
    targets: Tensor
    shortcuts: Tensor


class Activation(Protocol):
    scale: Tensor  # the factor between each output and what its activation reads

    def __call__(self, outputs: Tensor) -> Tensor: ...


class RidgeFit:
    """Least squares on the columns whose units are alive.

    The ridge is the noise over the gain of the fit (empirical Bayes): it vanishes where the fit is exact.
    """

    def __init__(self, regression: Regression, alive: np.ndarray) -> None:
        self.regression, moments = regression, regression.moments
        self._kept = kept = regression.indices(np.flatnonzero(alive[regression.units]))
        gram = regression.gram(kept, kept).to(moments.dtype)
        self._old = regression.weight[kept].to(gram)
        self._cross = regression.cross(kept).to(gram)
        unexplained = self._cross - gram @ self._old
        self._variances = moments.yy - moments.y.square() / moments.rows * regression.has_bias  # as sums
        before = float(self._variances.sum() - (self._old * (self._cross + unexplained)).double().sum())
        crowding, strength = len(kept) / moments.rows, _FIRMEST
        for _ in range(4):
            self._factor, self._ridge = regression.factor(kept, gram.clone(), share=strength * crowding)
            change = torch.cholesky_solve(unexplained, self._factor)
            gain = float((change * (unexplained + self._ridge * change)).double().sum())
            noise = max(before - gain, 0.0) / max(1 - crowding, 0.02)
            if not (suited := _FIRMEST * noise / max(gain, _TINY)) < strength / 4:
                break
            strength = suited
        self._weight = self._old + change
        self._means = (moments.x[kept] / moments.rows * regression.has_bias).to(gram)
        self._level = (moments.y / moments.rows * regression.has_bias).to(gram)  # the fit where X is at its means

    def match_variances(self) -> None:
        """Undo the shrinking toward the mean that least squares brings. It is `match_activations` without the rows."""
        weight = self._weight
        fitted = (weight * (self._cross + self._ridge * (self._old - weight))).sum(0)
        self._weight = weight * (self._variances.to(weight) / fitted.clamp(min=_TINY)).clamp(1, 4).sqrt()

    def match_activations(self, rows: Callable[[], Iterable[FitRows]], activation: Activation, ranks: Ranks) -> None:
        """Move toward the weights at which the error *after* the activation is uncorrelated with the inputs.

        Least squares spends its effort also where a ReLU is off, and shrinks what passes the ReLU. These are Newton
        steps of a generalised linear model, with X'X times the activation's mean slope for the Hessian.
        Every column must be alive.
        """
        regression, count = self.regression, self.regression.moments.rows
        scale = activation.scale.where(activation.scale.abs() > 1e-12, torch.inf)
        slopes = None
        for _ in range(_STEPS):
            weight = self._weight.to(scale)
            shift = (regression.bias + self._level - self._means @ self._weight).to(scale)
            gradient, sums = torch.zeros_like(weight), weight.new_zeros(2, len(scale))
            for patches, targets, shortcuts in rows():
                wanted = activation(targets + shortcuts)
                errors = (wanted - activation(torch.addmm(shortcuts + shift, patches, weight))) / scale
                gradient.addmm_(patches.T, errors)
                sums[0] += errors.sum(0)
                if slopes is None:
                    sums[1] += ((activation(targets + shortcuts + 0.01 / scale) - wanted) / 0.01).sum(0)
            ranks.add_up(gradient, sums)
            gradient, sums = gradient.to(self._weight), sums.to(self._weight)
            slopes = (sums[1] / count).clamp(0.05, 1) if slopes is None else slopes
            gradient -= self._means[:, None] * sums[0] + self._ridge * slopes * (self._weight - self._old)
            lengths = slopes.reciprocal().clamp(max=_LONGEST_STEP)
            self._weight = self._weight + lengths * torch.cholesky_solve(gradient, self._factor)
            self._level = self._level + lengths * sums[0] / count * regression.has_bias

    def result(self) -> tuple[Tensor, Tensor]:
        """As `Regression.refit`: the new weight, and what to add to the bias."""
        weight = self._weight.new_zeros(self.regression.weight.shape)
        weight[self._kept] = self._weight
        return weight, self._level - self._means @ self._weight
