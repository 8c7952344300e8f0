"""Group Fisher pruning (Liu et al., ICML 2021)."""

import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunekit.analysis import Analysis
from prunekit.cost.widths import RESOURCES
from prunekit.errors import ConfigError, TrainingError, warn
from prunekit.graph.groups import Units
from prunekit.pruning.allocation import lowest_few, lowest_until
from prunekit.pruning.budget import Budget
from prunekit.pruning.calibration import Repair
from prunekit.pruning.importance.fisher import FisherScores
from prunekit.pruning.importance.gradient_taps import GradientTaps, gradient_taps, likely_layer_owners
from prunekit.pruning.pruner import Pruner
from prunekit.pruning.repair import repair
from prunekit.pruning.resources import Resource
from prunekit.pruning.schedule import Schedule
from prunekit.utils.isolation import eager
from prunekit.utils.options import check_choice, excluded_paths
from prunekit.utils.ranks import Ranks

NORMALIZERS = (*RESOURCES, "none")
_PATIENCE_WITH_SCALER = 30  # a new GradScaler overflows until it has halved its scale often enough
_REPAIR_BATCHES = 8  # on each rank, at each event
_PATIENCE = 10  # how many non-finite batches in a row end the run


class GroupFisherPruner(Pruner):
    """Group Fisher pruning in a plain PyTorch loop. Its options are those of `GroupFisherPruningCallback` and `Pruner`.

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

    needs_gradients = True

    def __init__(
        self,
        model: nn.Module | None = None,
        example_input: Any = None,
        *,
        keep: float = 0.5,
        resource: str | Resource = "flops",
        normalize: str = "activations",
        interval: int = 10,
        start_step: int = 0,
        end_step: int | None = None,
        channels_per_event: int | None = None,
        round_to: int = 8,
        exclude: Iterable[str] = (),
        repair: bool = False,
        **options: Any,
    ) -> None:
        check_choice("normalize", normalize, NORMALIZERS)
        self.schedule, self.normalize = Schedule(interval, start_step, end_step, channels_per_event), normalize
        self.repair = repair
        self._hooks = ExitStack()
        self._taps: GradientTaps | None = None
        self._tapped: set[str] = set()
        if model is not None and end_step is None and channels_per_event is None:
            raise ConfigError("Without a Trainer the run's length is not known. Give end_step or channels_per_event.")
        if model is not None and repair and options.get("calibration_data") is None:
            raise ConfigError("Without a Trainer, repair has no data. Give calibration_data: batches of inputs.")
        budget: dict[str, Any] = {"keep": keep, "resource": resource, "round_to": round_to, "exclude": exclude}
        super().__init__(model, example_input, start_step=start_step, **budget, **options)
        if model is not None and self.run.ranks != Ranks.everyone():
            warn(
                "GroupFisherPruner scores one process's batches, so ranks would cut differently. Pass distributed=True."
            )

    @property
    def needs_data(self) -> bool:  # type: ignore[override]
        return self.repair

    @property
    def scores(self) -> dict[str, Tensor]:
        """The Fisher sums since the last event: for each prunable group, one for each unit that it has left."""
        sums, alive = self.selection.scores.sums, torch.from_numpy(self.analysis.alive)
        return {g.name: sums[g.units][alive[g.units]] for g in self.analysis.groups if not g.freeze_reason}

    def reset(self) -> None:
        super().reset()
        self.selection: FisherSelection = None  # type: ignore[assignment]
        self._run_schedule = self.schedule

    def check_run(self) -> None:
        first, total = self.run.first_step, self.run.total_steps
        if self.selection is None and self.run.is_trial and total is not None:
            self._run_schedule = self.schedule.compressed(first, total)
        elif self.selection is None:
            self._run_schedule = self.schedule.within(first, total)

    def prepare(self) -> None:
        device = next(self.model.parameters()).device
        if self.selection is not None and self.selection.analysis is self.analysis:
            # Rank 0 holds the sum over all ranks, so a run resumes at any world size.
            scores, is_first = self.selection.scores, self.run.ranks.rank == 0
            scores.sums, scores.bad_batches = (
                scores.sums.to(device) * is_first,
                scores.bad_batches.to(device) * is_first,
            )
        else:
            super().prepare()
            self._run_schedule.check_pace(self.analysis, self.budget, self.run.total_steps)
            self.selection = FisherSelection(self.analysis, self.budget, self._run_schedule, self.normalize, device)
        self.selection.patience = _PATIENCE_WITH_SCALER if self.run.may_scale_loss else _PATIENCE

    def is_scoring(self, step: int) -> bool:
        return not self.done and step >= self._run_schedule.start_step

    def before_forward(self, step: int, *, traced: bool = False) -> None:
        if not self.is_scoring(step):
            self.remove_hooks()
            return
        wanted = self.selection.scores.modules if self.selection else set()
        if traced:  # any layer may turn out to matter, but a tap in an excluded one would keep its activations
            wanted = wanted | (set(likely_layer_owners(self.model)) - excluded_paths(self.model, self.exclude))
        if self._taps is None or wanted != self._tapped:
            self.remove_hooks()
            self._hooks.enter_context(eager())
            self._taps, self._tapped = (
                self._hooks.enter_context(gradient_taps(self.model, wanted, self._receive)),
                wanted,
            )

    def _receive(self, name: str, x: Tensor, gradient: Tensor) -> None:
        if self.selection:
            self.selection.scores.receive(name, x, gradient)

    def before_backward(self, task_loss: Tensor | None = None) -> None:
        if self.selection and self._taps:
            self.selection.scores.discard_pending()  # from `autograd.grad` inside the step
            self._taps.next_step()
            # A term on a feature reaches only the layers before it, so those after it would look worthless.
            if task_loss is not None:
                self._taps.differentiate(task_loss)

    def after_backward(self, factor: float | Tensor = 1.0) -> None:
        if self.selection and self._taps:
            self.selection.scores.fold(factor)

    def remove_hooks(self) -> None:
        self._hooks.close()
        self._taps = None

    def is_due(self, step: int) -> bool:
        return self.selection.schedule.is_due(step, self.selection.last_event)

    def choose(self, step: int) -> Units | Repair | None:
        priority = self.selection.priorities(step, self.run.ranks)
        if priority is None:
            return None
        self.confirmed(lambda: self.analysis.counts_without(self.selection.lowest(priority, step)))
        units = self.selection.lowest(priority, step)
        if not (self.repair and len(units)):
            return units
        with self.calibrate(batches=_REPAIR_BATCHES) as calibration:
            return repair(self.model, self.analysis, units, calibration)

    def after_event(self, step: int) -> None:
        self.selection.last_event = step
        self.selection.scores.restart()

    def end_run(self) -> None:
        if self.selection and not self.done:
            self.selection.scores.sums = self.run.ranks.summed(self.selection.scores.sums)
        super().end_run()

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if state and self.selection:
            scores = self.selection.scores
            state |= {
                "budget": asdict(self.budget),
                "schedule": asdict(self.selection.schedule),
                "last_event": self.selection.last_event,
                "scores": (scores.sums if self.done else self.run.ranks.summed(scores.sums)).cpu(),
                "bad_batches": scores.bad_batches.cpu().clone(),
            }
        return state

    def restore(self, state: Mapping[str, Any]) -> None:
        self.selection = None  # type: ignore[assignment]
        if "budget" not in state or Budget(**state["budget"]) != self.budget:
            return  # another budget, or another method's state, gets a schedule of its own
        saved, own = Schedule(**state["schedule"]), self.schedule
        end = None if own.channels_per_event else own.end_step or saved.end_step
        if end or own.channels_per_event:
            start = min(saved.start_step, (end or math.inf) - 1)
            self._run_schedule = Schedule(own.interval, int(start), end, own.channels_per_event)
            cpu = torch.device("cpu")
            self.selection = FisherSelection(self.analysis, self.budget, self._run_schedule, self.normalize, cpu)
            self.selection.last_event = state["last_event"]
            self.selection.scores.sums, self.selection.scores.bad_batches = state["scores"], state["bad_batches"]


class FisherSelection:
    """Decides, at each event of a schedule, which units go."""

    def __init__(
        self, analysis: Analysis, budget: Budget, schedule: Schedule, normalize: str, device: torch.device
    ) -> None:
        self.analysis, self.budget, self.schedule, self.normalize = analysis, budget, schedule, normalize
        self.scores = FisherScores(analysis, device)
        self.last_event = schedule.start_step
        self.patience = _PATIENCE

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
        for group_index in np.flatnonzero(~has_evidence):
            group = analysis.groups[group_index]
            is_unrounded = counts[group_index] < group.size and counts[group_index] % group.stride(self.budget.round_to)
            typical = np.quantile(scored if len(scored) else [0.0, 1.0], np.linspace(1, 0, group.size))
            priority[group.units] = typical if is_needed or is_unrounded else np.inf
        return priority
