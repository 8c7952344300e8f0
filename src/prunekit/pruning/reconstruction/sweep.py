"""Least squares on a set of columns that changes a few at a time, without solving again."""

import torch
from torch import Tensor

_PENDING_RANK = 256


class Sweep:
    """The sweep operator on a Gram matrix G and right-hand sides B, by blocks of columns.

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
