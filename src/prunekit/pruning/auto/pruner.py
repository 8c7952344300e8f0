"""`AutoPruner`: the method's steps as one event of a `Pruner`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from prunekit.analysis import Analysis
from prunekit.analysis.rehearsal.sites import find_sites
from prunekit.analysis.sites import DEFAULT_CUTS, DEPTH, KINDS, WIDTH, furthest_edits, passing
from prunekit.errors import BudgetError, ConfigError
from prunekit.pruning.auto import method
from prunekit.pruning.budget import Budget
from prunekit.pruning.calibration import Repair
from prunekit.pruning.pruner import OneShotPruner
from prunekit.utils.log import logger
from prunekit.utils.model_copies import scratch_copy
from prunekit.utils.options import check_choice, check_whole, excluded_paths, plain_number
from prunekit.utils.progress import Progress

_MOST_RECOUNTS = 4
# A cut beyond width must leave less than this share of the loss of width alone: 64 samples tell it to about a tenth.
_CLEAR_GAIN = 0.85
_SURE_GAIN = 0.5  # with less than this share of what width alone is expected to lose, that need not be tried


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
        cuts: Iterable[str] = DEFAULT_CUTS,
        **options: Any,
    ) -> None:
        check_whole("samples", samples, least=1)
        self.samples = plain_number(samples)
        self.cuts, self._said = checked_cuts(cuts), ""
        self.moved: float | None = None
        self.agreement: float | None = None
        self._figures: tuple[float | None, float | None] = None, None  # by the event that is under way
        super().__init__(model, example_input, keep=0.5 if keep is None else keep, **options)

    def target(self) -> float:
        """The share of the cost that the next cut leaves."""
        return self.budget.keep

    def prepare(self) -> None:
        self._find_sites()
        super().prepare()

    def _find_sites(self) -> None:
        self.budget = replace(self.budget, cuts=self.cuts)
        analysis, kinds = self.analysis, set(self.cuts) - {WIDTH}
        # In a fit, rank 0 alone has traced, and so has routes.
        if analysis.sites is not None or not kinds or not self.run.ranks.agree(bool(analysis.routes)):
            return
        barred = {DEPTH: "min_group_keep keeps a part of every group"} if self.budget.min_group_keep else {}
        if self.resource and not self.resource.prices_sites:
            barred = dict.fromkeys(kinds, f"{type(self.resource).__name__} prices widths alone")
        if (
            analysis.is_steered
            and analysis.graph.structure
            and any(edges.is_routed for edges in analysis.graph.structure.edges.values())
        ):
            barred = dict.fromkeys(kinds, "the model routes its rows to experts")
        excluded = excluded_paths(self.model, self.exclude)
        arguments = self.model, analysis.graph, analysis.routes, kinds - barred.keys(), excluded, self.run.tapped
        sites = self.run.ranks.from_first(find_sites, *arguments)
        sites.passed_over |= {kind: barred[kind] for kind in kinds & barred.keys()}
        if not sites.sites and WIDTH not in self.cuts:
            reasons = "; ".join(f"{kind}: {reason}" for kind, reason in sites.passed_over.items())
            raise BudgetError(f'None of cuts={self.cuts!r} applies to this model ({reasons}). Add "width".')
        analysis.sites, analysis.levels = sites, np.zeros(len(sites.sites), int)

    def _drop_sites_that_break_the_step(self) -> None:
        analysis, sites, runs_with = self.analysis, self.analysis.sites, self.run.runs_with
        self.run.runs_with = None  # once is enough
        if runs_with is None or sites is None or analysis.levels.any():
            return
        staying = self.run.ranks.from_first(passing, sites.sites, lambda some: runs_with(furthest_edits(some)))
        if len(staying) < len(sites.sites):
            for kind in {site.kind for site in sites.sites} - {site.kind for site in staying}:
                sites.passed_over[kind] = "training_step or validation_step fails after such a cut"
            sites.sites, analysis.levels = staying, np.zeros(len(staying), int)
            self.prepare()

    def choose(self, step: int) -> Repair:
        with self.calibrate(samples=self.samples) as calibration, Progress(self.run.progress) as progress:
            analysis, budget, share = self.analysis, self.allowed_budget(), self.target()
            furthest = budget.furthest(analysis)
            measured = method.measure(analysis, calibration, furthest, progress, [share / self.share()])
            repair = self.best_cut(measured, replace(budget, keep=share), progress)
        self._figures = repair.moved, repair.agreement
        return repair

    def allowed_budget(self) -> Budget:
        """The budget, without the cuts that the loop around the pruner cannot take."""
        self._drop_sites_that_break_the_step()
        analysis, budget = self.analysis, self.budget
        reasons = self.run.ranks.gathered(self.run.needs_keys and self.run.needs_keys())
        if not any(reasons) or not (budget.furthest(analysis)[len(analysis.groups) :] > analysis.levels).any():
            return budget
        reason, budget = next(filter(None, reasons)), replace(budget, cuts=tuple({WIDTH} & {*self.cuts}))
        if not budget.cuts or budget.smallest(analysis) > self.target() + 1e-12:
            raise BudgetError(
                f"keep={self.target():g} needs cuts that change the model's keys, and {reason}. "
                "Make that copy after the cut, or prune ahead of the fit with `prune`."
            )
        if self.run.ranks.rank == 0 and reason != self._said:
            logger.info(f"Only widths are cut, since {reason}.")
        self._said = reason
        return budget

    def best_cut(self, measured: method.Measurement, budget: Budget, progress: Progress) -> Repair:
        """A cut changes where a router sends the samples, so the FLOPs of such a model are counted again after it."""
        for _ in range(_MOST_RECOUNTS):
            repair = self._best_of_kinds(measured, budget, progress)
            if not self.analysis.is_steered or repair.is_empty or budget.is_met(self._recounted(measured, repair)):
                break
        return repair

    def _recounted(self, measured: method.Measurement, repair: Repair) -> Analysis:
        """Make the cost true for this cut, and return the analysis as it will be after it."""
        analysis, samples = self.analysis, measured.calibration
        model, after = scratch_copy(samples.dense), replace(analysis)
        after.remove(model, repair.units, levels=repair.levels)
        repair.write(model)
        before, left = (samples.flops(each) for each in (samples.dense, model))
        flops, expected = analysis.costs["flops"], after.cost("flops")
        if expected < (dense := flops(analysis.full_counts())):
            analysis.costs["flops"] = flops.through(dense, expected, analysis.cost("flops") * left / before)
        return after

    def _best_of_kinds(self, measured: method.Measurement, budget: Budget, progress: Progress) -> Repair:
        """The losses of different kinds do not simply add, so a cut beyond width must beat width alone as a whole."""
        analysis, by_width = self.analysis, replace(budget, cuts=tuple({WIDTH} & {*budget.cuts}))
        if not measured.sites:
            return method.apply(measured, self._allocate(measured, by_width), progress)[0]
        if not by_width.is_met(analysis, by_width.floors(analysis)):
            return method.apply(measured, self._allocate(measured, budget), progress)[0]
        narrow = self._allocate(measured, by_width)
        mixed = self._allocate(measured, budget) if measured.held_out else narrow
        if np.array_equal(analysis.split(mixed)[1], analysis.levels) or not budget.is_met(analysis, mixed):
            return method.apply(measured, narrow, progress)[0]
        repair, loss = method.apply(measured, mixed, progress)
        if loss < _SURE_GAIN * method.expected_loss(measured, narrow) or not budget.is_met(analysis, narrow):
            return repair
        narrow_repair, narrow_loss = method.apply(measured, narrow, progress)
        return repair if loss < _CLEAR_GAIN * narrow_loss else narrow_repair

    def _allocate(self, measured: method.Measurement, budget: Budget) -> np.ndarray:
        return self.confirmed(lambda: self.run.ranks.agree(method.allocate(measured, budget, budget.keep)))

    def after_event(self, step: int) -> None:
        self.moved, self.agreement = self._figures
        if self.run.progress and self.run.calibrate is None:  # a callback speaks for itself
            moved = "" if self.moved is None else f"; its outputs moved by {self.moved:.1%} of their spread"
            same = "" if self.agreement is None else f" and {self.agreement:.0%} of its held-out predictions"
            where = self.analysis.describe_input() if self.budget.resource != "params" else ""
            cost = f"{self.budget.noun} {where}".rstrip()
            logger.info(f"the model keeps {self.share():.1%} of its {cost}{same}{moved}.")
            if cuts := self.analysis.describe_cuts():
                logger.info(f"what was cut: {'; '.join(cuts)}.")


def checked_cuts(cuts: Any) -> tuple[str, ...]:
    kinds = list(cuts) if isinstance(cuts, Iterable) and not isinstance(cuts, str) else [cuts]
    if not kinds:
        raise ConfigError(f"cuts is empty. Name one or more of {KINDS!r}.")
    for kind in kinds:
        check_choice("cuts", kind, KINDS)
    return tuple(kind for kind in KINDS if kind in kinds)
