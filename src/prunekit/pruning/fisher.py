"""Group Fisher pruning (Liu et al., ICML 2021)."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from prunekit.analysis import Analysis, trace
from prunekit.checkpoint.plan import Plan
from prunekit.cost.widths import RESOURCES
from prunekit.errors import ConfigError, TrainingError, warn
from prunekit.graph.groups import Units
from prunekit.pruning.allocation import lowest_few, lowest_until
from prunekit.pruning.budget import Budget, floors
from prunekit.pruning.importance.fisher import FisherScores
from prunekit.pruning.importance.gradient_taps import gradient_taps
from prunekit.pruning.risky_groups import choose_prunable_groups
from prunekit.pruning.schedule import Schedule
from prunekit.surgery.cut import Cut
from prunekit.utils.isolation import eager
from prunekit.utils.options import check_choice
from prunekit.utils.ranks import Ranks

NORMALIZERS = (*RESOURCES, "none")


class FisherSelection:
    """Decides, at each event of a schedule, which units go."""

    def __init__(
        self, analysis: Analysis, budget: Budget, schedule: Schedule, normalize: str, device: torch.device
    ) -> None:
        self.analysis, self.budget, self.schedule, self.normalize = analysis, budget, schedule, normalize
        self.scores = FisherScores(analysis, device)
        self.last_event = schedule.start_step
        self.patience = 10  # how many non-finite batches in a row end the run

    def tapped_modules(self) -> set[str]:
        return {layer.module for layer in self.scores.layers.values()}

    def choose(self, step: int, ranks: Ranks) -> Units:
        """The units to remove after this step: none between events."""
        if self.budget.is_met(self.analysis) or not self.schedule.is_due(step, self.last_event):
            return np.zeros(0, int)
        left_out, _, longest = self.scores.bad_batches
        totals = torch.cat([self.scores.sums, torch.stack([left_out, (longest >= self.patience).float()])])
        ranks.add_up(totals)
        *_, left_out_count, is_hopeless = values = totals.cpu().numpy().astype(float)
        if is_hopeless:
            raise TrainingError(
                f"By step {step}, {self.patience} batches in a row gave NaN or infinite gradients, so channels cannot "
                "be scored. Lower the learning rate, or check the data and the loss."
            )
        if left_out_count:
            warn(f"{left_out_count:.0f} batch(es) with NaN or infinite gradients were left out of the Fisher scores.")
        self.last_event = step
        self.scores.restart()
        fisher = values[:-2]
        if not fisher[1:].any():
            if left_out_count or step < (self.schedule.end_step or math.inf):
                return np.zeros(0, int)
            warn(
                f"By end_step ({step}) every gradient was zero, so the budget is met by cutting all groups alike, "
                "without scores. Check that the loss depends on the network."
            )
        priority = self._priority(fisher)
        if self.schedule.channels_per_event:
            return lowest_few(self.analysis, self.budget, priority, self.schedule.channels_per_event)
        target = self.schedule.target(step, self.analysis.share(self.budget.resource), self.budget.keep)
        return lowest_until(self.analysis, self.budget, priority, target)

    def _priority(self, fisher: np.ndarray) -> np.ndarray:
        analysis, group_of = self.analysis, self.analysis.graph.group_of
        counts = analysis.counts()
        savings = np.ones(len(counts)) if self.normalize == "none" else analysis.costs[self.normalize].savings(counts)
        priority = fisher / np.append(np.maximum(savings, 1), 1)[group_of]
        # No evidence is not evidence of worthlessness: such a group stays whole unless the budget needs it.
        has_evidence = np.bincount(group_of, fisher)[:-1] > 0
        lowest = floors(analysis, self.budget.round_to)
        is_needed = not self.budget.is_met(analysis, np.where(has_evidence, lowest, counts))
        scored = priority[analysis.alive & np.append(has_evidence & (lowest < counts), False)[group_of]]
        for place in np.flatnonzero(~has_evidence):
            group = analysis.groups[place]
            is_unrounded = counts[place] < group.size and counts[place] % group.stride(self.budget.round_to)
            typical = np.quantile(scored if len(scored) else [0.0, 1.0], np.linspace(1, 0, group.size))
            priority[group.units] = typical if is_needed or is_unrounded else np.inf
        return priority


class GroupFisherPruner:
    """Group Fisher pruning in a plain PyTorch loop. Its options mean what those of `GroupFisherPruningCallback` do.

    >>> net = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
    >>> optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    >>> with GroupFisherPruner(net, torch.zeros(1, 4), keep=0.5, interval=2, end_step=6) as pruner:
    ...     for _ in range(10):
    ...         optimizer.zero_grad()
    ...         net(torch.randn(8, 4)).square().mean().backward()
    ...         optimizer.step()
    ...         cut = pruner.step(optimizer)
    >>> net[0].out_features
    16
    """

    def __init__(
        self,
        model: nn.Module,
        example_input: Any,
        *,
        keep: float = 0.5,
        resource: str = "flops",
        normalize: str = "activations",
        interval: int = 10,
        start_step: int = 0,
        end_step: int | None = None,
        channels_per_event: int | None = None,
        round_to: int = 8,
        exclude: Iterable[str] = (),
    ) -> None:
        check_choice("normalize", normalize, NORMALIZERS)
        if end_step is None and channels_per_event is None:
            raise ConfigError("Without a Trainer the run's length is not known. Give end_step or channels_per_event.")
        budget = Budget(keep, resource, round_to)
        schedule = Schedule(interval, start_step, end_step, channels_per_event).within(0, None)
        self.model, self.analysis = model, trace(model, example_input, exclude=exclude)
        choose_prunable_groups(self.analysis, budget)
        self.selection = FisherSelection(self.analysis, budget, schedule, normalize, next(model.parameters()).device)
        self.steps = 0
        self._taps = ExitStack()
        self._is_entered = False
        if Ranks.everyone().size > 1:
            warn("GroupFisherPruner scores one process's batches, so ranks would cut differently. Use the callback.")

    @property
    def plan(self) -> Plan:
        return Plan.of(self.model, self.analysis.input_shapes)

    @property
    def done(self) -> bool:
        return self.selection.budget.is_met(self.analysis)

    @property
    def scores(self) -> dict[str, Tensor]:
        """The Fisher sums since the last event: for each prunable group, one for each unit that it has left."""
        sums, alive = self.selection.scores.sums, torch.from_numpy(self.analysis.alive)
        return {g.name: sums[g.units][alive[g.units]] for g in self.analysis.groups if not g.frozen_because}

    def __enter__(self) -> "GroupFisherPruner":
        self._is_entered = True
        self._tap()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_entered = False
        self._taps.close()

    def after_backward(self, factor: float | Tensor = 1.0) -> None:
        """Only needed with several backwards a step, or a scaled loss: `factor` is 1 over the scale."""
        self.selection.scores.fold(factor)

    def step(self, *optimizers: Optimizer) -> Cut | None:
        """Call after each optimizer step. At an event it shrinks the model and the optimizers' state."""
        if not (self._is_entered or self.done):
            raise TrainingError("No channel has been scored. Run the training loop inside `with pruner:`.")
        self.after_backward()
        self.steps += 1
        units = self.selection.choose(self.steps, Ranks())
        cut = self.analysis.remove(self.model, units, optimizers) if len(units) else None
        if cut and not optimizers:
            warn("The cut replaced parameters, which an existing optimizer no longer trains. Call step(optimizer).")
        if cut or self.steps == self.selection.schedule.start_step:
            self._tap()
        return cut

    def _tap(self) -> None:
        self._taps.close()
        selection = self.selection
        if not self.done and self.steps >= selection.schedule.start_step:
            self._taps.enter_context(eager())
            self._taps.enter_context(gradient_taps(self.model, selection.tapped_modules(), selection.scores.receive))
