"""Second-order elimination (Optimal Brain Surgeon): which unit a refit misses least, and which one after that."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from prunekit.graph.groups import Units
from prunekit.pruning.calibration.statistics import Regression
from prunekit.utils.isolation import exact_float32

_BLOCK_UNITS, _BLOCK_COLUMNS = 64, 256  # the most that go in one update of the whole inverse
_FEWEST_CANDIDATES, _CANDIDATES_PER_UNIT = 32, 3
_MOST_OUTPUTS, _PROJECTED_OUTPUTS = 1024, 512


@dataclass
class Elimination:
    """One layer's least squares fit to its own outputs, from which a group's units go.

    With H = X'X, dropping the columns S and refitting the rest adds `trace(W_S' inv(inv(H)_SS) W_S)` to the squared
    error. Both W and inv(H) then change by that block. Nothing here waits for a device.

    Attributes:
        inverse: The units' part of inv(H), unit by unit.
        weight: As (unit, column, output).
        ridge_error: What the ridge alone charges for a unit. With it, a dead channel with large weights looks useful.
    """

    inverse: Tensor
    weight: Tensor
    ridge_error: Tensor

    @classmethod
    def of(cls, regression: Regression, inverse: Tensor, ridge: float, weight: Tensor, units: Units) -> "Elimination":
        """`inverse` is that of X'X plus `ridge`, and `weight` has its outputs scaled by how much they count."""
        table = regression.indices(regression.columns_of(units))
        weight = _narrowed(weight[table].to(inverse.dtype))
        return cls(_square(inverse, table.flatten()), weight, ridge * weight.square().sum((1, 2)))

    def _columns(self, units: Tensor) -> Tensor:
        size = self.weight.shape[1]
        return units if size == 1 else (units[:, None] * size + torch.arange(size, device=units.device)).flatten()

    def only(self, units: Tensor) -> "Elimination":
        """The same fit, in which only these units can go."""
        return Elimination(_square(self.inverse, self._columns(units)), self.weight[units], self.ridge_error[units])

    def errors(self) -> Tensor:
        """What each unit's going would add to the squared error. Meaningless for those that have gone."""
        count, size, _ = self.weight.shape
        if size == 1:
            return torch.linalg.vector_norm(self.weight, dim=(1, 2)) ** 2 / self.inverse.diagonal() - self.ridge_error
        blocks = self.inverse.view(count, size, count, size).diagonal(dim1=0, dim2=2).movedim(2, 0)
        solved = torch.linalg.solve_ex(blocks, self.weight @ self.weight.mT).result
        return solved.diagonal(dim1=1, dim2=2).sum(1) - self.ridge_error

    def drop(self, units: Tensor) -> None:
        columns, weight = self._columns(units), self.weight.flatten(0, 1)
        rows, own = self.inverse.index_select(0, columns), weight.index_select(0, columns)
        # Where rounding has used up the block, the others are as well off without the update.
        if len(columns) == 1:
            root = rows.index_select(1, columns).rsqrt_().nan_to_num_(0, 0)
            rows, own = rows.mul_(root), own.mul_(root)
        else:
            factor, failed = torch.linalg.cholesky_ex(rows.index_select(1, columns))
            rows, own = (
                torch.linalg.solve_triangular(factor, x, upper=False).where(failed == 0, 0) for x in (rows, own)
            )
        self.inverse.addmm_(rows.T, rows, alpha=-1)
        weight.addmm_(rows.T, own, alpha=-1)


def _square(matrix: Tensor, indices: Tensor) -> Tensor:
    return matrix.index_select(0, indices).gather(1, indices.expand(len(indices), -1))


def _narrowed(weight: Tensor) -> Tensor:
    """Only the products of its rows matter, and each drop passes over all of it."""
    rows, outputs = weight.flatten(0, 1), weight.shape[-1]
    if len(rows) < outputs and len(rows) <= _MOST_OUTPUTS:
        products = (rows @ rows.T).double()
        products.diagonal().mul_(1 + 1e-5).add_(1e-30)
        return (
            torch.linalg.cholesky_ex(products)
            .L.to(rows)
            .nan_to_num(0, 0, 0)
            .contiguous()
            .unflatten(0, weight.shape[:2])
        )
    if outputs <= _MOST_OUTPUTS:
        return weight
    generator = torch.Generator().manual_seed(0)  # a random projection keeps every error to about 6%
    directions = torch.randn(outputs, _PROJECTED_OUTPUTS, generator=generator, device="cpu")
    return weight @ (directions / _PROJECTED_OUTPUTS**0.5).to(weight)


@exact_float32()
def removal_order(fits: Sequence[Elimination], fixed_errors: Tensor, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The first `steps` units to go, cheapest first, and the error after 0, 1, ... of them. The layers' errors add up.

    Units go in blocks. Those of a block are picked one by one among the cheapest few, so that of two copies only one
    goes, and the whole inverse is then updated once.

    Args:
        fixed_errors: What each unit costs in layers that cannot be refitted.
    """
    size = max((fit.weight.shape[1] for fit in fits), default=1)
    block = max(1, min(_BLOCK_UNITS, _BLOCK_COLUMNS // size))
    left, order, added = torch.arange(len(fixed_errors), device=fixed_errors.device), [], []
    for start in range(0, steps, block):
        count = min(block, steps - start)
        cheapest = _errors(fits, fixed_errors[left]).argsort(stable=True)
        candidates = cheapest[: max(_FEWEST_CANDIDATES, _CANDIDATES_PER_UNIT * count)]
        picked, errors = _one_by_one([fit.only(candidates) for fit in fits], fixed_errors[left[candidates]], count)
        gone = candidates[picked]
        order.append(left[gone])
        added.append(errors)
        if start + block < steps:
            rest = torch.zeros_like(left).index_fill_(0, gone, 1).argsort(stable=True)[: len(left) - count]
            for fit in fits:
                fit.drop(gone)
            fits, left = [fit.only(rest) for fit in fits], left[rest]
    return torch.cat(order).cpu().numpy(), np.cumsum([0, *torch.cat(added).clamp(min=0).tolist()])


def _errors(fits: Sequence[Elimination], fixed_errors: Tensor) -> Tensor:
    largest = torch.finfo(torch.float32).max
    return sum((fit.errors() for fit in fits), fixed_errors).nan_to_num(largest, largest)


def _one_by_one(fits: Sequence[Elimination], fixed_errors: Tensor, count: int) -> tuple[Tensor, Tensor]:
    barred, picked, added = torch.zeros_like(fixed_errors), [], []
    for _ in range(count):
        least, unit = (_errors(fits, fixed_errors) + barred).min(0, keepdim=True)
        picked.append(unit)
        added.append(least)
        barred.index_fill_(0, unit, torch.inf)
        for fit in fits:
            fit.drop(unit)
    return torch.cat(picked), torch.cat(added)
