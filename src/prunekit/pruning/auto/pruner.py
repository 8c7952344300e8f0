"""`AutoPruner`: the method's steps as one event of a `Pruner`."""

from typing import Any

import numpy as np
from torch import nn

from prunekit.pruning.auto import method
from prunekit.pruning.calibration import Repair
from prunekit.pruning.pruner import OneShotPruner
from prunekit.utils.log import logger
from prunekit.utils.options import check_whole, plain_number
from prunekit.utils.progress import Progress


class AutoPruner(OneShotPruner):
    """Measures what each group is worth, chooses the widths, and refits the layers. It needs no labels.

    The options are those of `AutoPruningCallback`. With `distributed`, every process of the default group calls
    `prune` on its own share of the data.

    >>> import torch
    >>> net = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
    >>> pruner = AutoPruner(net, torch.zeros(1, 4), keep=0.5)
    >>> pruner.prune(torch.randn(8, 4) for _ in range(20)).pruned_shape("2.weight")
    [2, 16]

    Attributes:
        moved: How far the last cut moved the outputs: their error over their spread, as root mean squares.
        agreement: The share of the predictions on held-out samples that it left unchanged, if the model makes any.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        example_input: Any = None,
        *,
        keep: float | None = None,
        samples: int = 512,
        **options: Any,
    ) -> None:
        check_whole("samples", samples, least=1)
        self.samples = plain_number(samples)
        self.moved: float | None = None
        self.agreement: float | None = None
        self._figures: tuple[float | None, float | None] = None, None  # by the event that is under way
        super().__init__(model, example_input, keep=0.5 if keep is None else keep, **options)

    def target(self) -> float:
        """The share of the cost that the next cut leaves."""
        return self.budget.keep

    def choose(self, step: int) -> Repair:
        analysis, budget = self.analysis, self.budget
        with self.calibrate(samples=self.samples) as calibration, Progress(self.run.progress) as progress:
            share = self.target()
            measured = method.measure(analysis, calibration, budget.floors(analysis), progress, [share / self.share()])
            repair = method.apply(measured, self.allocate(measured, share), progress)
        self._figures = repair.moved, repair.agreement
        return repair

    def allocate(self, measured: method.Measurement, share: float) -> np.ndarray:
        """The same counts on every rank, which a measured resource has checked."""
        return self.confirmed(lambda: self.run.ranks.agree(method.allocate(measured, self.budget, share)))

    def after_event(self, step: int) -> None:
        self.moved, self.agreement = self._figures
        if self.run.progress and self.run.calibrate is None:  # a callback speaks for itself
            moved = "" if self.moved is None else f"; its outputs moved by {self.moved:.1%} of their spread"
            same = "" if self.agreement is None else f" and {self.agreement:.0%} of its held-out predictions"
            logger.info(f"the model keeps {self.share():.1%} of its {self.budget.noun}{same}{moved}.")
