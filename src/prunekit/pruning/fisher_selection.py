"""From Fisher scores to the units that go at one event."""

import math

import numpy as np
import torch

from prunekit.analysis import Analysis
from prunekit.errors import TrainingError, warn
from prunekit.graph.groups import Units
from prunekit.pruning.allocation import lowest_few, lowest_until
from prunekit.pruning.budget import Budget
from prunekit.pruning.importance.fisher import FisherScores
from prunekit.pruning.schedule import Schedule
from prunekit.utils.ranks import Ranks

PATIENCE = 10


class FisherSelection:
    """Decides, at each event of a schedule, which units go."""

    def __init__(
        self, analysis: Analysis, budget: Budget, schedule: Schedule, normalize: str, device: torch.device
    ) -> None:
        self.analysis, self.budget, self.schedule, self.normalize = analysis, budget, schedule, normalize
        self.scores = FisherScores(analysis, device)
        self.last_event = schedule.start_step
        self.patience = PATIENCE  # how many non-finite batches in a row end the run

    def tapped_modules(self) -> set[str]:
        return {layer.module for layer in self.scores.layers.values()}

    def priorities(self, step: int, ranks: Ranks) -> np.ndarray | None:
        """Each unit's priority at this event, or None if nothing is to go yet."""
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
        fisher = values[:-2]
        if not fisher[1:].any():
            if left_out_count or step < (self.schedule.end_step or math.inf):
                return None
            warn(
                f"By end_step ({step}) every gradient was zero, so the budget is met by cutting all groups alike, "
                "without scores. Check that the loss depends on the network."
            )
        return self._priority(fisher)

    def lowest(self, priority: np.ndarray, step: int) -> Units:
        """The units that go at this event."""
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
        lowest = self.budget.floors(analysis)
        is_needed = not self.budget.is_met(analysis, np.where(has_evidence, lowest, counts))
        scored = priority[analysis.alive & np.append(has_evidence & (lowest < counts), False)[group_of]]
        for place in np.flatnonzero(~has_evidence):
            group = analysis.groups[place]
            is_unrounded = counts[place] < group.size and counts[place] % group.stride(self.budget.round_to)
            typical = np.quantile(scored if len(scored) else [0.0, 1.0], np.linspace(1, 0, group.size))
            priority[group.units] = typical if is_needed or is_unrounded else np.inf
        return priority
