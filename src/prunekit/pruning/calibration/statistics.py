"""X'X and X'Y of a layer's patches X and outputs Y, streamed: memory does not grow with the number of patches."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from prunekit.graph.groups import Units
from prunekit.utils.isolation import exact_float32
from prunekit.utils.ranks import Ranks

_CHUNK_ROWS, _CHUNK_VALUES = 2048, 2**23
BLOCK = 512  # rows of X'X that are worked on at a time, so that no second matrix of its size is needed
_GRAM_ROWS = 256
_WIDEST_IN_DOUBLE = 600


class Moments:
    """Sums in float64. Wide layers multiply each chunk in float32, around a rough mean, which keeps the variance.

    Attributes:
        dtype: Of those products, and so of the solves that the sums can support.
        rows, left_out: How many rows are in the sums, and how many were not finite. Known after `finish`.
    """

    def __init__(self, columns: int, outputs: int, device: torch.device) -> None:
        self.device = torch.device("cpu") if device.type == "mps" else device  # which has no float64
        self.dtype = torch.float32 if columns > _WIDEST_IN_DOUBLE else torch.float64
        self.xx = torch.zeros(columns, columns, dtype=torch.float64, device=self.device)
        self.xy = self.xx.new_zeros(columns, outputs)
        self.x, self.y = self.xx.new_zeros(columns), self.xx.new_zeros(outputs)
        self.yy = torch.zeros_like(self.y)  # the diagonal alone
        self.rows = self.left_out = 0
        self._finite = torch.zeros((), dtype=torch.int64, device=self.device)
        self._waiting: list[tuple[Tensor, Tensor]] = []
        self._waiting_rows = 0
        # Rows wait until a product is worth making, but take no more room than X'X.
        self._chunk = max(min(2 * columns, _CHUNK_ROWS, _CHUNK_VALUES // (columns + outputs)), 64)
        self._origin = torch.zeros(columns + outputs, dtype=self.dtype, device=self.device)

    def add(self, x: Tensor, y: Tensor) -> None:
        """Rows with NaN or infinite values are left out, and counted."""
        for rows in zip(x.split(_CHUNK_ROWS), y.split(_CHUNK_ROWS), strict=True):
            self._waiting.append((rows[0].to(self.device), rows[1].to(self.device)))
            self._waiting_rows += len(rows[0])
            if self._waiting_rows >= self._chunk:
                self._multiply()

    @exact_float32()
    def _multiply(self) -> None:
        if not self._waiting_rows:
            return
        x, y = (torch.cat(parts).to(self.dtype) for parts in zip(*self._waiting, strict=True))
        self._waiting, self._waiting_rows = [], 0
        is_finite = (x.sum(1) + y.sum(1)).isfinite()[:, None]
        # Off the CPU, asking would wait for the device.
        has_gaps = not (x.is_cpu and is_finite.all())
        for rows, origin in zip((x, y), self._origin.split([x.shape[1], y.shape[1]]), strict=True):
            if not self.left_out:
                origin.copy_(rows.where(is_finite, 0).sum(0) / is_finite.sum().clamp(min=1))
            rows -= origin
            if has_gaps:
                rows.masked_fill_(~is_finite, 0)
        for start in range(0, x.shape[1], BLOCK):  # the upper triangle only
            self.xx[start : start + BLOCK, start:] += x[:, start : start + BLOCK].T @ x[:, start:]
        self.xy += x.T @ y
        self.x += x.sum(0)
        self.y += y.sum(0)
        self.yy += y.square_().sum(0)
        self._finite += is_finite.sum()
        self.left_out += len(x)  # until `finish` takes the finite ones off

    def finish(self, ranks: Ranks | None = None) -> "Moments":
        """Make the sums those of the plain values, over all ranks. Call it once, after the last `add`."""
        self._multiply()
        self.rows = int(self._finite)
        self.left_out -= self.rows
        for start in range(BLOCK, len(self.xx), BLOCK):
            self.xx[start:, start - BLOCK : start] = self.xx[start - BLOCK : start, start:].T
        x0, y0 = self._origin.double().split([len(self.x), len(self.y)])
        around_origin = self.x.clone()
        self.yy += (2 * self.y + self.rows * y0) * y0
        self.x += self.rows * x0
        self.y += self.rows * y0
        left = torch.stack([around_origin, x0], 1)
        self.xx.addmm_(left, torch.stack([x0, self.x]))
        self.xy.addmm_(left, torch.stack([y0, self.y]))
        if ranks and ranks.size > 1:
            ranks.add_up(self.xx, self.xy, self.x, self.y, self.yy)
            self.rows, self.left_out = (ranks.total(count, self.device) for count in (self.rows, self.left_out))
        return self


@dataclass
class Regression:
    """`Y = X @ weight + bias`, with Y measured from the present bias.

    Attributes:
        weight: Today's, with one row for each column of X.
        units: The unit of each column of X.
        has_bias: Whether a refit may move the bias.
        bias: Today's.
    """

    moments: Moments
    weight: Tensor
    units: Units
    has_bias: bool = False
    bias: Tensor | float = 0.0

    @cached_property
    def every(self) -> Tensor:
        return torch.arange(len(self.units), device=self.weight.device)

    def indices(self, columns: np.ndarray) -> Tensor:
        return torch.as_tensor(columns, device=self.weight.device)

    def columns_of(self, units: Units) -> np.ndarray:
        """One row of columns for each of these units of one group, which are given in rising order."""
        columns = np.flatnonzero(np.isin(self.units, units))
        return columns[np.argsort(self.units[columns], kind="stable")].reshape(len(units), -1)

    def gram(self, rows: Tensor, columns: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """A part of X'X; about the means where a bias can absorb them."""
        moments = self.moments
        part = moments.xx.new_empty(len(rows), len(columns), dtype=dtype)
        for block, target in zip(rows.split(_GRAM_ROWS), part.split(_GRAM_ROWS), strict=True):
            found = moments.xx.index_select(0, block).gather(1, columns.expand(len(block), -1))
            target.copy_(found.addr_(moments.x[block], moments.x[columns], alpha=-self.has_bias / moments.rows))
        return part

    def cross(self, rows: Tensor) -> Tensor:
        """The same of X'Y."""
        moments = self.moments
        part = moments.xy[rows]
        return part.addr_(moments.x[rows], moments.y, alpha=-1 / moments.rows) if self.has_bias else part

    def ridge(self, kept: Tensor, share: float | None = None) -> float:
        """The pull toward the old weights, as a `share` of a column's variance.

        By default it is next to nothing with many patches a weight, and firm with few.
        """
        moments = self.moments
        energy = moments.xx.diagonal()[kept]
        spread = (energy - moments.x[kept].square() / moments.rows).mean().clamp(min=0)
        rounding = 1e-6 if moments.dtype == torch.float64 else 1e-4
        share = rounding + (min(1.0, 0.1 * (len(kept) / moments.rows) ** 2) if share is None else share)
        return float(share * spread + 1e-12 * energy.mean()) or 1.0

    def inverse(self) -> tuple[Tensor, float]:
        """The inverse of X'X plus the ridge, in the precision of the products, and the ridge."""
        factor, ridge = self.factor(self.every, self.gram(self.every, self.every, self.moments.dtype))
        return torch.cholesky_inverse(factor).T, ridge  # which lays it out by rows

    def factor(self, kept: Tensor, gram: Tensor | None = None, share: float | None = None) -> tuple[Tensor, float]:
        """The Cholesky factor of the kept X'X plus the ridge, and the ridge. A given `gram` is overwritten."""
        gram, ridge = self.gram(kept, kept) if gram is None else gram, self.ridge(kept, share)
        gram.diagonal().add_(ridge)
        for _ in range(8):
            factor, failed = torch.linalg.cholesky_ex(gram)
            if not failed:
                return factor, ridge
            gram.diagonal().add_(9 * ridge)  # rounding has left it short of positive definite
            ridge *= 10
        return torch.linalg.cholesky(gram), ridge

    def layer_weight(self, weight: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
        """A solution of this regression as the layer's matrix, and what to add to its bias."""
        return weight, shift

    def by_column(self, matrix: Tensor | None = None) -> Tensor:
        """A layer's matrix, by default today's, as (column of X, repeat, output)."""
        return (self.weight if matrix is None else matrix)[:, None]

    def variances(self, matrix: Tensor | None = None) -> Tensor:
        """The variances of a matrix's outputs, as sums. Repeats of a column count as independent."""
        weight = self.by_column(matrix).to(self.moments.device, self.moments.dtype)
        products = self.gram(self.every, self.every, weight.dtype) @ weight.flatten(1)
        return (products.view_as(weight) * weight).sum((0, 1)).clamp(min=0)

    def means(self, matrix: Tensor) -> Tensor:
        """The means of a matrix's outputs, as far as a bias can absorb them."""
        means = self.moments.x / self.moments.rows * self.has_bias
        return means.to(matrix) @ self.by_column(matrix).sum(1)

    @cached_property
    def old_variances(self) -> Tensor:
        return self.variances()


@dataclass
class FoldedRegression(Regression):
    """A layer's columns folded into rows, so that X has one column a channel, for all taps or positions.

    The channels that go are predicted from those that stay, and that map is multiplied into the weights. Y is X itself,
    each channel weighted by the size of the weights that read it. For a 3x3 kernel X'X is 81 times smaller.

    Attributes:
        table: For each channel, its columns of the layer's patches.
        matrix: The layer's.
    """

    table: Tensor = field(kw_only=True)
    matrix: Tensor = field(kw_only=True)

    @classmethod
    def of(cls, moments: Moments, matrix: Tensor, units: Units, table: Tensor, has_bias: bool) -> Regression:
        """`units` are those of the channels."""
        table, matrix = table.to(moments.device), matrix.to(moments.device)
        sizes = torch.linalg.vector_norm(torch.linalg.vector_norm(matrix, dim=1)[table], dim=1).double()
        moments.xy, moments.y, moments.yy = moments.xx * sizes, moments.x * sizes, moments.xx.diagonal() * sizes**2
        return cls(moments, sizes.diag(), units, has_bias, table=table, matrix=matrix)

    def layer_weight(self, weight: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
        sizes = self.weight.diagonal()
        mixture, shift = ((each / sizes.where(sizes > 0, 1)).to(self.matrix) for each in (weight, shift))
        old, matrix = self.by_column(), torch.empty_like(self.matrix)
        matrix[self.table] = torch.tensordot(mixture, old, 1)
        return matrix, shift @ old.sum(1)

    def by_column(self, matrix: Tensor | None = None) -> Tensor:
        return (self.matrix if matrix is None else matrix)[self.table]


@dataclass
class Projection:
    """A few features of a convolution's patches: the middle tap, and what today's weights make of the other taps.

    A fit on them can remix the layer's outputs and correct one tap. It has about a quarter of the unknowns of a full
    3x3 kernel, and so needs fewer rows and far less work. The features are orthonormal, so the ridge means the same.

    Attributes:
        directions: As (column of the patches, feature), with zeros on the middle tap.
    """

    middle: slice
    directions: Tensor

    @classmethod
    def of(cls, matrix: Tensor, taps: int) -> "Projection":
        channels = len(matrix) // taps
        start, stop = taps // 2 * channels, (taps // 2 + 1) * channels
        basis = torch.linalg.qr(torch.cat([matrix[:start], matrix[stop:]])).Q
        return cls(
            slice(start, stop), torch.cat([basis[:start], basis.new_zeros(channels, basis.shape[1]), basis[start:]])
        )

    def __call__(self, patches: Tensor) -> Tensor:
        return torch.cat([patches[:, self.middle], patches @ self.directions], 1)


@dataclass
class ProjectedRegression(Regression):
    """Its X holds a projection's features. All its columns stay, so it serves a refit, and not a choice of units."""

    projection: Projection = field(kw_only=True)

    def layer_weight(self, weight: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
        middle, directions = self.projection.middle, self.projection.directions.to(weight.device)
        own, others = weight.to(directions).split([middle.stop - middle.start, directions.shape[1]])
        matrix = directions @ others
        matrix[middle] = own
        return matrix, shift
