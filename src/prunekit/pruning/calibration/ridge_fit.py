"""The refit of one layer: least squares with a pull toward its old weights, which can aim past its activation."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from prunekit.pruning.calibration.statistics import Regression
from prunekit.utils.isolation import exact_float32
from prunekit.utils.ranks import Ranks

_FIRMEST = 3.0  # the ridge, in units of a column's mean variance times the number of columns
_STEPS, _LONGEST_STEP = 3, 2.0
_TINY = 1e-30


class FitRows(NamedTuple):
    """`targets + shortcuts` is what the activation should read."""

    patches: Tensor
    targets: Tensor
    shortcuts: Tensor


class RowFunction(Protocol):
    @property
    def scale(self) -> Tensor:
        """The factor between each output and what its activation reads."""

    def __call__(self, rows: Tensor) -> Tensor: ...


class RidgeFit:
    """Least squares on the columns whose units are alive.

    Args:
        follows_noise: Make the ridge the noise over the gain of the fit (empirical Bayes), so that it vanishes where
            the fit is exact. Otherwise it follows from the number of rows alone.
    """

    @exact_float32()
    def __init__(self, regression: Regression, alive: np.ndarray, *, follows_noise: bool = True) -> None:
        self.regression, moments = regression, regression.moments
        self._kept = kept = regression.indices(np.flatnonzero(alive[regression.units]))
        gram = regression.gram(kept, kept, moments.dtype)
        self._old = regression.weight.to(gram)[kept]
        cross = regression.cross(kept).to(gram)
        unexplained = cross - gram @ self._old
        variances = moments.yy - moments.y.square() / moments.rows * regression.has_bias  # as sums
        before = variances.sum() - (self._old * (cross + unexplained)).sum(0).double().sum()
        del cross
        crowding, strength, diagonal = len(kept) / moments.rows, _FIRMEST, gram.diagonal().clone()
        for _ in range(4):
            self._factor, self._ridge = regression.factor(kept, gram, strength * crowding if follows_noise else None)
            change = _solved(self._factor, unexplained)
            gain = (change * (unexplained + self._ridge * change)).sum(0).double().sum()
            noise = (before - gain).clamp(min=0) / max(1 - crowding, 0.02)
            if not follows_noise or not (suited := float(_FIRMEST * noise / gain.clamp(min=_TINY))) < strength / 4:
                break
            strength = suited
            gram.diagonal().copy_(diagonal)
        self._weight = change.add_(self._old)
        self._means = (moments.x[kept] / moments.rows * regression.has_bias).to(gram)
        self._level = (moments.y / moments.rows * regression.has_bias).to(gram)  # the fit where X is at its means

    @exact_float32()
    def match_activations(self, rows: Callable[[], Iterable[FitRows]], activation: RowFunction, ranks: Ranks) -> None:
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
            self._weight = self._weight + lengths * _solved(self._factor, gradient)
            self._level = self._level + lengths * sums[0] / count * regression.has_bias

    @exact_float32()
    def result(self, *, match_variances: bool = False) -> tuple[Tensor, Tensor]:
        """The layer's new matrix, with zeros for the columns that go, and what to add to its bias.

        `match_variances` undoes the shrinking toward the mean that least squares brings. It stands in for
        `match_activations` where the rows have not been kept.
        """
        regression = self.regression
        weight = self._weight.new_zeros(regression.weight.shape)
        weight[self._kept] = self._weight
        weight, shift = regression.layer_weight(weight, self._level - self._means @ self._weight)
        if not match_variances:
            return weight, shift
        gains = (regression.old_variances / regression.variances(weight).clamp(min=_TINY)).clamp(1, 4).sqrt().to(weight)
        return weight * gains, shift + (1 - gains) * regression.means(weight)


def _solved(factor: Tensor, sides: Tensor) -> Tensor:
    """As `torch.cholesky_solve`, which copies the factor and waits for the device."""
    return torch.linalg.solve_triangular(
        factor.mT, torch.linalg.solve_triangular(factor, sides, upper=False), upper=True
    )
