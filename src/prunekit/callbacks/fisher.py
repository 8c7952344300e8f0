"""Group Fisher pruning during `fit`."""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
from torch import Tensor

from prunekit.analysis import Analysis
from prunekit.callbacks.pruning import PruningCallback, total_steps
from prunekit.errors import ConfigError, UnsupportedError
from prunekit.graph.groups import Units
from prunekit.pruning.budget import Budget
from prunekit.pruning.fisher import NORMALIZERS, FisherSelection
from prunekit.pruning.importance.gradient_taps import Taps, gradient_taps, likely_layer_owners
from prunekit.pruning.repair import repair
from prunekit.pruning.risky_groups import choose_prunable_groups
from prunekit.pruning.schedule import Schedule
from prunekit.trainer.calibration import Calibrator
from prunekit.trainer.distributed import ranks_of
from prunekit.trainer.other_callbacks import averaged_copies
from prunekit.trainer.task_loss import TaskLoss
from prunekit.utils.isolation import eager
from prunekit.utils.options import check_choice, check_fraction
from prunekit.utils.ranks import Ranks

_PATIENCE_WITH_SCALER = 30  # a new GradScaler overflows until it has halved its scale often enough
_REPAIR_BATCHES = 8  # on each rank, at each event


class _Probes(NamedTuple):
    modules: set[str]
    taps: Taps
    task_loss: TaskLoss


class GroupFisherPruningCallback(PruningCallback):
    """Removes the channels with the least Fisher information during the first part of `fit`; the rest fine-tunes.

    >>> trainer = pl.Trainer(max_epochs=9, callbacks=[GroupFisherPruningCallback(keep=0.5)], logger=False)

    Args:
        keep: The share of the cost that remains.
        resource: What the budget counts: "flops", "params" or "activations".
        normalize: What a score is divided by: what the channel costs in "activations", "flops" or "params"; or "none".
        interval: Optimizer steps between pruning events.
        start_step: The step from which channels are scored.
        end_step: The step by which the budget is met; by default a third of the run. `channels_per_event` overrides it.
        channels_per_event: Channels to remove at each event; the paper takes 1. By default, as many as it takes.
        round_to: Pruned widths are multiples of this, which hardware runs faster.
        exclude: Globs on module paths. These modules keep their input and output widths.
        repair: After each event, refit the layers that lost inputs by least squares, and recalibrate BatchNorm.
        snapshots: Shares of the cost. On crossing each, a checkpoint `pruned-<percent>.ckpt` is written.
        stop_at_target: End the fit once the budget is met.
        example_input: The input on which cost is measured; by default the first sample of the first batch.
    """

    def __init__(
        self,
        *,
        keep: float = 0.5,
        resource: str = "flops",
        normalize: str = "activations",
        interval: int = 10,
        start_step: int = 0,
        end_step: int | None = None,
        channels_per_event: int | None = None,
        round_to: int = 8,
        exclude: Sequence[str] = (),
        repair: bool = False,
        snapshots: Sequence[float] = (),
        stop_at_target: bool = False,
        example_input: Any = None,
    ) -> None:
        self.budget = Budget(keep, resource, round_to)
        self.schedule = Schedule(interval, start_step, end_step, channels_per_event)
        check_choice("normalize", normalize, NORMALIZERS)
        if not isinstance(snapshots, Sequence):
            raise ConfigError(f"snapshots takes a list of shares, such as (0.75, 0.5), not {snapshots!r}.")
        for share in snapshots:
            check_fraction("snapshots", share)
            if not keep <= share < 1:
                raise ConfigError(
                    f"The snapshot {share:g} would never be crossed. Give shares from keep={keep:g} to 1."
                )
        self.normalize, self.snapshots, self.stop_at_target = normalize, tuple(snapshots), stop_at_target
        self.repair = repair
        self._taps = ExitStack()
        self._probes: _Probes | None = None
        self._backwards = 0
        self._ranks = Ranks()
        super().__init__(resource=resource, start_step=start_step, exclude=exclude, example_input=example_input)

    def _reset(self) -> None:
        super()._reset()
        self.selection: FisherSelection | None = None
        self._run_schedule = self.schedule

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._cleanup.callback(self._untap)
        self._cleanup.callback(setattr, self, "_ranks", Ranks())
        self._ranks = ranks_of(trainer)
        if self.repair and not self.done:
            self._calibrate_with(Calibrator(trainer, "set repair=False"))
        if self.selection is not None:
            scores = self.selection.scores
            # Rank 0 holds the sum over all ranks, so a run resumes at any world size.
            scores.sums = scores.sums.to(pl_module.device) * trainer.is_global_zero
            scores.bad_batches = scores.bad_batches.to(pl_module.device) * trainer.is_global_zero
            self._allow_for_scaler(trainer, self.selection)
            self._show_progress(trainer)
        elif not self.done:
            self._run_schedule = self.schedule.within(trainer.global_step, total_steps(trainer))
            if self.analysis is not None:
                self._on_analysis(trainer, pl_module, self.analysis)

    def _on_analysis(self, trainer: pl.Trainer, pl_module: pl.LightningModule, analysis: Analysis) -> None:
        choose_prunable_groups(analysis, self.budget)
        self._run_schedule.check_pace(analysis, self.budget, total_steps(trainer))
        self.selection = FisherSelection(analysis, self.budget, self._run_schedule, self.normalize, pl_module.device)
        self._allow_for_scaler(trainer, self.selection)
        self.done = self.budget.is_met(analysis)

    @staticmethod
    def _allow_for_scaler(trainer: pl.Trainer, selection: FisherSelection) -> None:
        if _scaler(trainer):
            selection.patience = _PATIENCE_WITH_SCALER

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._backwards = 0
        if not self.done and trainer.global_step >= self._run_schedule.start_step:
            # While steps are watched, any layer may turn out to matter.
            wanted = self.selection.tapped_modules() if self.selection else set()
            wanted |= set(likely_layer_owners(pl_module)) if self._watcher else set()
            if not self._probes or wanted != self._probes.modules:
                self._untap()
                self._taps.enter_context(eager())
                taps = self._taps.enter_context(gradient_taps(pl_module, wanted, self._receive))
                self._probes = _Probes(wanted, taps, TaskLoss(pl_module, self._taps))
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)

    def _untap(self) -> None:
        self._this_batch.close()
        self._taps.close()
        self._probes = None

    def _receive(self, name: str, x: Tensor, gradient: Tensor) -> None:
        if self.selection:
            self.selection.scores.receive(name, x, gradient)

    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Tensor) -> None:
        self._backwards += 1
        if self._backwards > 1 and not self.done:
            raise UnsupportedError(
                "This step runs more than one backward, so there is no one loss by which to score channels. "
                "Add the losses up and run one backward, or use LassoPruningCallback, which needs no gradients."
            )
        super().on_before_backward(trainer, pl_module, loss)
        if self.selection and self._probes:
            self.selection.scores.discard_pending()  # from `autograd.grad` inside the step
            _, taps, task_loss = self._probes
            taps.next_step()
            # A term on a feature reaches only the layers before it, so those after it would look worthless.
            if (own := task_loss.take()) is not None:
                own, scaler = own / trainer.accumulate_grad_batches, _scaler(trainer)
                taps.differentiate(scaler.scale(own) if scaler else own)

    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self.selection and self._probes:
            factor: float | Tensor = trainer.accumulate_grad_batches / trainer.world_size
            if scaler := _scaler(trainer):
                factor = factor / scaler.scale(torch.ones((), device=pl_module.device))  # `get_scale` would synchronise
            self.selection.scores.fold(factor)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        if self.done or self.selection is None:
            self._untap()
            return
        units = self.selection.choose(trainer.global_step, self._ranks)
        if not len(units):
            return
        analysis = self.selection.analysis
        before = analysis.share(self.resource)
        self._untap()
        self._cut_and_repair(trainer, pl_module, analysis, units)
        self.done = self.budget.is_met(analysis)
        for share in self.snapshots:
            if analysis.share(self.resource) <= share + 1e-12 < before:
                folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
                trainer.save_checkpoint(os.path.join(folder, f"pruned-{share * 100:g}.ckpt"))
        trainer.should_stop |= self.done and self.stop_at_target

    def _cut_and_repair(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, analysis: Analysis, units: Units
    ) -> None:
        if self._calibrator is None:
            self._cut(trainer, pl_module, units)
            return
        with self._calibrator.collect(batches=_REPAIR_BATCHES) as calibration:
            repaired = repair(pl_module, analysis, units, calibration)
        self._cut(trainer, pl_module, units)
        repaired.write(pl_module, averaged_copies(trainer))

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self.selection and not self.done:  # for a checkpoint saved after the fit
            self.selection.scores.sums = self._ranks.summed(self.selection.scores.sums)
        self._ranks = Ranks()  # from here on a checkpoint may be saved by one rank alone
        super().on_train_end(trainer, pl_module)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if self.selection:
            scores = self.selection.scores
            state |= {
                "budget": asdict(self.budget),
                "schedule": asdict(self.selection.schedule),
                "last_event": self.selection.last_event,
                "scores": (scores.sums if self.done else self._ranks.summed(scores.sums)).cpu(),
                "bad_batches": scores.bad_batches.cpu().clone(),
            }
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        assert self.analysis is not None
        self.done, self.selection = self.budget.is_met(self.analysis), None
        if state_dict.get("budget") == asdict(self.budget):  # another budget gets a schedule of its own
            saved, own = Schedule(**state_dict["schedule"]), self.schedule
            end = None if own.channels_per_event else own.end_step or saved.end_step
            if end or own.channels_per_event:
                start = min(saved.start_step, (end or math.inf) - 1)
                self._run_schedule = Schedule(own.interval, int(start), end, own.channels_per_event)
                selection = FisherSelection(
                    self.analysis, self.budget, self._run_schedule, self.normalize, torch.device("cpu")
                )
                selection.last_event = state_dict["last_event"]
                selection.scores.sums, selection.scores.bad_batches = state_dict["scores"], state_dict["bad_batches"]
                self.selection = selection


def _scaler(trainer: pl.Trainer) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)
