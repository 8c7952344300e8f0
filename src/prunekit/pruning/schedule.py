"""When the pruning events fall, and how far each one goes."""

import math
from dataclasses import dataclass

import numpy as np

from prunekit.analysis import Analysis
from prunekit.cost.widths import RESOURCES
from prunekit.errors import ConfigError
from prunekit.pruning.budget import Budget
from prunekit.utils.options import check_whole, store_plain_numbers


@dataclass
class Schedule:
    """Steps are optimizer steps. An event falls every `interval` steps after `start_step`, and one at `end_step`."""

    interval: int = 10
    start_step: int = 0
    end_step: int | None = None
    channels_per_event: int | None = None

    def __post_init__(self) -> None:
        check_whole("interval", self.interval, least=1)
        check_whole("start_step", self.start_step, least=0)
        check_whole("end_step", self.end_step, least=self.start_step + 1, optional=True)
        check_whole("channels_per_event", self.channels_per_event, least=1, optional=True)
        store_plain_numbers(self)

    def compressed(self, first: int, total: int) -> "Schedule":
        """A schedule that fits a trial run, such as `fast_dev_run`, however short it is."""
        return Schedule(self.interval, first, first + max(1, (total - first) // 3))

    def within(self, first: int, total: int | None) -> "Schedule":
        """This schedule for a run from step `first` to step `total`, or of unknown length."""
        start, end = max(self.start_step, first), self.end_step
        if self.channels_per_event:
            end = None
        elif end is None and total is None:
            raise ConfigError(
                "The length of this run is not known, so a third of it is not either. "
                "Give end_step, or the Trainer's max_steps."
            )
        elif end is not None and end <= start:
            raise ConfigError(
                f"The run is already at step {first}, past end_step={end}, and the budget is not met. "
                "Raise end_step, or leave it out."
            )
        needed = end or start + self.interval
        if total is not None and total < needed:
            cause = f"end_step={end}" if end else f"start_step={start} plus interval={self.interval}"
            raise ConfigError(
                f"The run has {total} optimizer steps, and the pruning schedule needs {needed} ({cause}). "
                "Train for longer, or shorten the schedule."
            )
        if end is None and total is not None and not self.channels_per_event:
            end = total // 3 if total // 3 > start and not first else start + max(1, (total - start) // 3)
        return Schedule(self.interval, start, end, self.channels_per_event)

    def is_due(self, step: int, last_event: int) -> bool:
        has_ended = self.end_step is not None and step >= self.end_step
        return step > last_event and (step - last_event >= self.interval or has_ended)

    def target(self, step: int, share: float, keep: float) -> float:
        """The share of the cost to leave at this event. Every event takes the same fraction of what is left."""
        later_events = math.ceil(max(0, (self.end_step or 0) - step) / self.interval)
        return share * (keep / share) ** (1 / (later_events + 1)) if later_events else keep

    def check_pace(self, analysis: Analysis, budget: Budget, total: int | None) -> None:
        """Raise if `channels_per_event` cannot meet the budget in time, even by taking the dearest channels."""
        if not self.channels_per_event or total is None or budget.resource not in RESOURCES:
            return
        counts, lowest = analysis.counts(), budget.floors(analysis)
        widths = np.array([group.unit_width for group in analysis.groups])
        savings = analysis.costs[budget.resource].savings(counts)
        per_event = savings * np.ceil(self.channels_per_event / widths)
        events = (total - self.start_step) // self.interval
        can_save = 0.0
        for index in np.argsort(-per_event):
            if savings[index] > 0:
                used = min(events, (counts[index] - lowest[index]) * savings[index] / per_event[index])
                can_save, events = can_save + used * per_event[index], events - used
        reach = analysis.share(budget.resource) * (1 - can_save / analysis.costs[budget.resource](counts))
        if reach > budget.keep + 1e-9:
            raise ConfigError(
                f"The run has {total} optimizer steps: with channels_per_event={self.channels_per_event} every "
                f"{self.interval} steps it reaches {reach:.0%} at best, not keep={budget.keep:g}. "
                "Train for longer, lower interval, or raise channels_per_event."
            )
