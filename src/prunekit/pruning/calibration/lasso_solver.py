"""Choosing a group's channels from its readers' statistics: by LASSO (He et al., ICCV 2017), then by swaps."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from prunekit.graph.groups import Units
from prunekit.pruning.calibration.statistics import BLOCK, Regression

_FAILED_SWAPS = 8  # in a row, after which the search ends
_LEAST_GAIN = 1e-9  # of a swap, as a share of what the fit explains
_PENDING_RANK = 256


def select(regressions: Sequence[Regression], units: Units, alive: np.ndarray, count: int, *, refine: bool) -> Units:
    """The `count` of a group's `units` to keep. The readers' objectives add up."""
    parts = [_lasso_terms(regression, units, alive) for regression in regressions]
    gram, correlation = (torch.stack(terms).sum(0) for terms in zip(*parts, strict=True))
    kept = lasso_support(gram, correlation, count)
    return units[_swapped(regressions, units, alive, kept) if refine else kept]


def _lasso_terms(regression: Regression, units: Units, alive: np.ndarray) -> tuple[Tensor, Tensor]:
    """Z'Z and Z'Y, where Z_c = X_c W_c is what unit c adds to the output, and Y is less what other groups add."""
    moments, weight = regression.moments, regression.weight
    columns = regression.indices(regression.columns_of(units))
    others = regression.indices(alive[regression.units] & ~np.isin(regression.units, units))
    gram, correlation = [], []
    for block in columns.split(max(1, BLOCK // columns.shape[1])):
        rows = block.flatten()
        products = (moments.xx[rows] * (weight[rows] @ weight.T)).unflatten(0, block.shape).sum(1)
        gram.append(products[:, columns].sum(2))
        correlation.append((moments.xy[block] * weight[block]).sum((1, 2)) - products[:, others].sum(1))
    return torch.cat(gram), torch.cat(correlation)


def lasso_support(gram: Tensor, correlation: Tensor, count: int) -> np.ndarray:
    """A mask of the non-zero b in `min b'Gb / 2 - c'b + lambda |b|_1`, at the largest lambda that gives `count`.

    The solution is piecewise linear in lambda, so this follows it from corner to corner, and no count is skipped.
    """
    energy = gram.diagonal().clone()
    sweep = SweepOperator(gram.clone(), torch.stack([correlation, torch.zeros_like(correlation)], 1), len(gram), 1)
    signs = torch.zeros_like(correlation)
    active, last = 0, None
    for _ in range(10 * len(gram)):
        # A coefficient in the fit, and a correlation outside it, are both `level - lambda * slope`.
        level, slope = sweep.sides.T
        side = level.sign()
        enters = (level.abs() / (1 + side * slope)).where((1 + side * slope > 0) & (signs == 0), 0)
        enters = enters.where(sweep.diagonal.flatten() > 1e-11 * energy, 0)  # not what the fit already spans
        corners = torch.where(signs * slope < 0, level / slope, enters)
        if last is not None and signs[last]:
            corners[last] = 0
        last = int(corners.argmax())
        if active == count or not corners[last] > 0:
            break
        if signs[last]:
            sweep.move(last, into_fit=False)
            sweep.sides[last, 1] -= signs[last]
            signs[last], active = 0, active - 1
        else:
            signs[last], active = side[last], active + 1
            sweep.sides[last, 1] += signs[last]
            sweep.move(last, into_fit=True)
    # Where fewer than `count` explain everything, the strongest of the rest make up the number; dead ones come last.
    order = energy.masked_fill(signs != 0, torch.inf).argsort(descending=True, stable=True)
    return np.isin(np.arange(len(gram)), order[:count].cpu().numpy())


class _Fit:
    """One reader's refit, and what each unit's coming or going would do to its residual."""

    def __init__(self, regression: Regression, units: Units, alive: np.ndarray, kept: np.ndarray) -> None:
        own = regression.columns_of(units)
        others = np.flatnonzero(alive[regression.units] & ~np.isin(regression.units, units))
        inside = regression.indices(np.concatenate([own[kept].ravel(), others]))
        movable = regression.indices(own.ravel())
        factor, ridge = regression.factor(inside)
        # Other groups' columns never move, so once they are in the fit their rows are not needed.
        is_in = regression.indices(np.repeat(kept, own.shape[1]))
        at_in, at_out = is_in.nonzero()[:, 0], (~is_in).nonzero()[:, 0]
        outside, shown = movable[at_out], len(at_in)

        target = regression.cross(inside) + ridge * regression.weight[inside]
        coefficients = torch.cholesky_solve(target, factor)
        self.explained = float((coefficients * target).sum())
        between = regression.gram(inside, outside)
        sides = target.new_empty(len(movable), target.shape[1])
        sides[at_in] = coefficients[:shown]
        sides[at_out] = regression.cross(outside) + ridge * regression.weight[outside] - between.T @ coefficients

        matrix = target.new_empty(len(movable), len(movable))
        solved = torch.cholesky_solve(between, factor)
        matrix[at_in[:, None], at_out], matrix[at_out[:, None], at_in] = solved[:shown], solved[:shown].T
        rest = regression.gram(outside, outside).addmm_(between.T, solved, alpha=-1)
        rest.diagonal().add_(ridge)
        matrix[at_out[:, None], at_out] = rest
        del between, solved, rest
        matrix[at_in[:, None], at_in] = torch.cholesky_inverse(factor)[:shown, :shown].neg_()
        self.sweep = SweepOperator(matrix, sides, *own.shape)
        # What the ridge alone credits a unit with. Without this, a dead channel with large weights would look useful.
        self._credit = ridge * self.sweep.by_block(regression.weight[movable]).square().sum((1, 2))

    def worth(self, signs: Tensor) -> Tensor:
        """How much the residual rises if a kept unit (sign -1) goes, or falls if another (sign 1) comes."""
        sides = self.sweep.by_block(self.sweep.sides)
        solved = torch.linalg.solve_ex(self.sweep.diagonal, sides @ sides.mT).result
        return signs * solved.diagonal(dim1=1, dim2=2).sum(1) - self._credit


def _swapped(regressions: Sequence[Regression], units: Units, alive: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Bring in the unit that helps the refit most and drop the one that is then missed least, while that gains."""
    fits = [_Fit(regression, units, alive, kept) for regression in regressions]
    least_gain = _LEAST_GAIN * sum(fit.explained for fit in fits)
    signs = 1 - 2 * regressions[0].indices(kept).double()

    def move(unit: int) -> Tensor:
        for fit in fits:
            fit.sweep.move(unit, into_fit=bool(signs[unit] > 0))
        signs[unit] *= -1
        return worth()

    def worth() -> Tensor:
        return torch.stack([fit.worth(signs) for fit in fits]).sum(0).nan_to_num(0, 0, 0)

    failed: list[int] = []
    values = worth()
    for _ in range(len(units) + _FAILED_SWAPS):
        gains = values.where(signs > 0, -torch.inf)
        gains[failed] = -torch.inf
        comes = int(gains.argmax())
        if len(failed) == _FAILED_SWAPS or gains[comes] <= least_gain:
            break
        losses = move(comes).where(signs < 0, torch.inf)
        goes = int(losses.argmin())
        if goes != comes and gains[comes] - losses[goes] > least_gain:
            failed = []
        else:
            goes, failed = comes, [*failed, comes]
        values = move(goes)
    return (signs < 0).cpu().numpy()


class SweepOperator:
    """Least squares on a Gram matrix G and right-hand sides B, whose columns come and go by blocks.

    With the columns S in the fit and the others D, it holds

        matrix = [[-inv(G_SS), inv(G_SS) G_SD], [.., G_DD - G_DS inv(G_SS) G_SD]]
        sides  = [the coefficients of S, what the residual still has in common with D]

    There are `count` blocks of `size` columns. Changes to `matrix` are gathered and applied many at a time, since
    each alone would read all of it; `sides` and the `diagonal` blocks are always current.
    """

    def __init__(self, matrix: Tensor, sides: Tensor, count: int, size: int) -> None:
        self._matrix, self.sides, self.count, self.size = matrix, sides, count, size
        blocks = matrix.unflatten(0, (count, size)).unflatten(2, (count, size))
        self.diagonal = blocks.diagonal(dim1=0, dim2=2).permute(2, 0, 1).clone(memory_format=torch.contiguous_format)
        self._left, self._right = matrix.new_empty(2, max(_PENDING_RANK, size), len(matrix))
        self._pending = 0

    def by_block(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (self.count, self.size))

    def move(self, block: int, *, into_fit: bool) -> None:
        if self._pending + self.size > len(self._left):
            self._matrix.addmm_(self._left[: self._pending].T, self._right[: self._pending], alpha=-1)
            self._pending = 0
        own, pending = slice(block * self.size, (block + 1) * self.size), self._pending
        sign = 1 if into_fit else -1
        left = self._matrix[own] - self._left[:pending, own].T @ self._right[:pending]
        inverse = torch.linalg.inv(left[:, own])
        inverse = (inverse + inverse.T) / 2
        right, own_sides = inverse @ left, self.sides[own].clone()
        self.sides.addmm_(right.T, own_sides, alpha=-1)
        self.diagonal -= self.by_block(left.T) @ self.by_block(right.T).mT
        self._pending += self.size
        self._left[pending : self._pending], self._right[pending : self._pending] = left, right
        # The block's own rows are written outright: as a difference they would drown in what they were before.
        self._left[: self._pending, own] = self._right[: self._pending, own] = 0
        self._matrix[own], self._matrix[:, own] = sign * right, sign * right.T
        self._matrix[own, own] = self.diagonal[block] = -inverse
        self.sides[own] = sign * inverse @ own_sides
