"""Second-order elimination (Optimal Brain Surgeon): which unit a refit misses least, and which one after that."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from prunekit.graph.groups import Units
from prunekit.pruning.reconstruction.statistics import Regression

_PENDING_RANK = 512
_MOST_OUTPUTS, _PROJECTED_OUTPUTS = 1024, 512


class Elimination:
    """One layer's least squares fit to its own outputs, from which a group's units go one by one.

    With H = X'X, dropping the columns S and refitting the rest adds `trace(W_S' inv(inv(H)_SS) W_S)` to the squared
    error. Both W and inv(H) then change by that block. The changes to inv(H) are gathered, and applied many at a time
    to what is left of it.

    Args:
        inverse: Of the regression's X'X plus `ridge`.
        weight: The regression's, with its outputs scaled by how much they count.
    """

    def __init__(self, regression: Regression, inverse: Tensor, ridge: float, weight: Tensor, units: Units) -> None:
        table = regression.indices(regression.columns_of(units))
        columns, self._size = table.flatten(), table.shape[1]
        self._inverse = inverse[columns][:, columns]
        self._weight = _narrowed(weight[table].to(inverse.dtype))
        self._diagonal = inverse[table[:, :, None], table[:, None, :]]
        # What the ridge alone charges for a unit. With it, a dead channel with large weights would look useful.
        self._ridge_error = ridge * self._weight.square().sum((1, 2))
        self._count, self._units = len(units), np.arange(len(units))  # the unit of each block that is stored
        self._stays = np.ones(len(units), bool)
        self._updates, self._pending = inverse.new_empty(max(_PENDING_RANK, self._size), len(columns)), 0

    def errors(self) -> Tensor:
        """What each unit's going would add to the squared error. Meaningless for those that have gone."""
        products = self._weight @ self._weight.mT
        if self._size == 1:
            added = (products / self._diagonal).flatten()
        else:
            added = torch.linalg.solve_ex(self._diagonal, products).result.diagonal(dim1=1, dim2=2).sum(1)
        errors = added.new_zeros(self._count)
        errors[torch.as_tensor(self._units, device=added.device)] = added - self._ridge_error
        return errors

    def drop(self, unit: int) -> None:
        if self._pending + self._size > len(self._updates):
            self._apply_updates()
        block = int(np.searchsorted(self._units, unit))
        own, updates = slice(block * self._size, (block + 1) * self._size), self._updates[: self._pending]
        rows = torch.addmm(self._inverse[own], updates[:, own].T, updates, alpha=-1)
        factor, failed = torch.linalg.cholesky_ex(rows[:, own])
        self._stays[block] = False
        if failed:  # rounding has used up this block, so the others are as well off without the update
            return
        rows = torch.linalg.solve_triangular(factor, rows, upper=False)
        weight = torch.linalg.solve_triangular(factor, self._weight[block], upper=False)
        self._weight.flatten(0, 1).addmm_(rows.T, weight, alpha=-1)
        by_block = rows.T.unflatten(0, (-1, self._size)).contiguous()
        self._diagonal.baddbmm_(by_block, by_block.mT, alpha=-1)
        self._updates[self._pending : self._pending + self._size] = rows
        self._pending += self._size

    def _apply_updates(self) -> None:
        blocks = torch.as_tensor(np.flatnonzero(self._stays), device=self._inverse.device)
        columns = (blocks[:, None] * self._size + torch.arange(self._size, device=blocks.device)).flatten()
        updates = self._updates[: self._pending].index_select(1, columns)
        self._inverse = self._inverse[columns].index_select(1, columns).addmm_(updates.T, updates, alpha=-1)
        self._weight, self._diagonal = self._weight[blocks], self._diagonal[blocks]
        self._ridge_error, self._units = self._ridge_error[blocks], self._units[self._stays]
        self._stays = np.ones(len(blocks), bool)
        self._updates, self._pending = updates.new_empty(len(self._updates), len(columns)), 0


def _narrowed(weight: Tensor) -> Tensor:
    """Each drop passes over all of W. A random projection of many outputs keeps every error to about 6%."""
    if weight.shape[-1] <= _MOST_OUTPUTS:
        return weight
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(weight.shape[-1], _PROJECTED_OUTPUTS, generator=generator, device="cpu")
    return weight @ (directions / _PROJECTED_OUTPUTS**0.5).to(weight)


def removal_order(fits: Sequence[Elimination], fixed_errors: Tensor, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The first `steps` units to go, cheapest first, and the error after 0, 1, ... of them. The layers' errors add up.

    `fixed_errors` is what each unit costs in layers that cannot be refitted.
    """
    is_gone = torch.zeros_like(fixed_errors, dtype=torch.bool)
    order, added = [], [0.0]
    for _ in range(steps):
        errors = sum((fit.errors() for fit in fits), fixed_errors).nan_to_num(torch.finfo(torch.float32).max)
        least, unit = errors.masked_fill(is_gone, torch.inf).min(0)
        order.append(int(unit))
        added.append(max(float(least), 0.0))
        is_gone[order[-1]] = True
        for fit in fits:
            fit.drop(order[-1])
    return np.array(order, int), np.cumsum(added)
