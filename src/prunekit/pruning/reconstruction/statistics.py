"""X'X and X'Y of a layer's patches X and outputs Y, streamed: memory does not grow with the number of patches."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from prunekit.graph.groups import Units
from prunekit.utils.ranks import Ranks

_CHUNK_ROWS = 2048
BLOCK = 512  # rows of X'X that are worked on at a time, so that no second matrix of its size is needed
_WIDEST_IN_DOUBLE = 600


class Moments:
    """Sums in float64. On a CPU, wide layers multiply each chunk in float32, which is twice as fast."""

    def __init__(self, columns: int, outputs: int, device: torch.device) -> None:
        self.device = torch.device("cpu") if device.type == "mps" else device  # which has no float64
        precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
        is_exact = self.device.type == "cpu" and precision in ("none", "ieee")
        self.dtype = torch.float32 if is_exact and columns > _WIDEST_IN_DOUBLE else torch.float64
        self.xx = torch.zeros(columns, columns, dtype=torch.float64, device=self.device)
        self.xy = self.xx.new_zeros(columns, outputs)
        self.x, self.y = self.xx.new_zeros(columns), self.xx.new_zeros(outputs)
        self.yy = torch.zeros_like(self.y)  # the diagonal alone
        self.rows = self.left_out = 0
        self._waiting: list[tuple[Tensor, Tensor]] = []
        self._waiting_rows = 0
        # Rows wait until a product is worth making, but take no more room than X'X.
        self._chunk = _CHUNK_ROWS if self.dtype == torch.float32 else min(max(2 * columns, 64), _CHUNK_ROWS)
        self._origin: tuple[Tensor, Tensor] | None = None

    def add(self, x: Tensor, y: Tensor) -> None:
        """Rows with NaN or infinite values are left out, and counted."""
        for rows in zip(x.split(_CHUNK_ROWS), y.split(_CHUNK_ROWS), strict=True):
            self._waiting.append((rows[0].to(self.device), rows[1].to(self.device)))
            self._waiting_rows += len(rows[0])
            if self._waiting_rows >= self._chunk:
                self._multiply()

    def _multiply(self) -> None:
        if not self._waiting_rows:
            return
        x, y = (torch.cat(parts).to(self.dtype) for parts in zip(*self._waiting, strict=True))
        self._waiting, self._waiting_rows = [], 0
        finite = (x.sum(1) + y.sum(1)).isfinite()
        if not finite.all():
            self.left_out += int((~finite).sum())
            x, y = x[finite], y[finite]
        if not len(x):
            return
        # Around a rough mean, or float32 would lose the variance of activations that sit far from zero.
        self._origin = self._origin or (x.mean(0), y.mean(0))
        x -= self._origin[0]
        y -= self._origin[1]
        for start in range(0, x.shape[1], BLOCK):  # the upper triangle only
            self.xx[start : start + BLOCK, start:] += x[:, start : start + BLOCK].T @ x[:, start:]
        self.xy += x.T @ y
        self.x += x.sum(0)
        self.y += y.sum(0)
        self.yy += y.double().square().sum(0)
        self.rows += len(x)

    def finish(self, ranks: Ranks | None = None) -> "Moments":
        """Make the sums those of the plain values, over all ranks. Call it once, after the last `add`."""
        self._multiply()
        for start in range(BLOCK, len(self.xx), BLOCK):
            self.xx[start:, start - BLOCK : start] = self.xx[start - BLOCK : start, start:].T
        if self._origin:
            x0, y0 = (origin.double() for origin in self._origin)
            around_origin = self.x.clone()
            self.yy += (2 * self.y + self.rows * y0) * y0
            self.x += self.rows * x0
            self.y += self.rows * y0
            self.xx.addr_(around_origin, x0).addr_(x0, self.x)
            self.xy.addr_(around_origin, y0).addr_(x0, self.y)
        if ranks:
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

    def indices(self, columns: np.ndarray) -> Tensor:
        return torch.as_tensor(columns, device=self.weight.device)

    def columns_of(self, units: Units) -> np.ndarray:
        """One row of columns for each of these units of one group, which are given in rising order."""
        columns = np.flatnonzero(np.isin(self.units, units))
        return columns[np.argsort(self.units[columns], kind="stable")].reshape(len(units), -1)

    def gram(self, rows: Tensor, columns: Tensor) -> Tensor:
        """A part of X'X; about the means where a bias can absorb them."""
        moments = self.moments
        part = moments.xx[rows[:, None], columns]
        return part.addr_(moments.x[rows], moments.x[columns], alpha=-1 / moments.rows) if self.has_bias else part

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
        """The inverse of X'X plus the ridge, in the precision of the sums, and the ridge."""
        every = self.indices(np.arange(len(self.units)))
        factor, ridge = self.factor(every, self.gram(every, every).to(self.moments.dtype))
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

    def refit(self, alive: np.ndarray) -> tuple[Tensor, Tensor]:
        """By least squares on the columns whose units are alive: the new weight, and what to add to the bias."""
        kept, moments = self.indices(np.flatnonzero(alive[self.units])), self.moments
        factor, ridge = self.factor(kept)
        weight = torch.zeros_like(self.weight)
        weight[kept] = torch.cholesky_solve(self.cross(kept) + ridge * self.weight[kept], factor)
        return weight, (moments.y - moments.x @ weight) / moments.rows * self.has_bias
