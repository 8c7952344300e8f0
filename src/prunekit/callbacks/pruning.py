"""The callback that drives any pruner."""

import functools
import weakref
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from prunekit.analysis import Analysis
from prunekit.callbacks.base import PrunekitCallback
from prunekit.callbacks.restore import RestorePrunedCallback
from prunekit.checkpoint.plan import Plan
from prunekit.errors import ConfigError, UnsupportedError, WiringError, warn
from prunekit.pruning.driver import Run
from prunekit.pruning.pruner import OneShotPruner, Pruner
from prunekit.report.verdict import Verdict
from prunekit.trainer.copies.pairs import held_by_user, renewing_references
from prunekit.trainer.distributed import outside_ddp
from prunekit.trainer.gradients import GradientFeed
from prunekit.trainer.measuring.calibration import Calibrator
from prunekit.trainer.measuring.scoreboard import Scoreboard
from prunekit.trainer.measuring.validation import Scores
from prunekit.trainer.other_callbacks import (
    averaged_copies,
    callbacks_of,
    checkpoint_folder,
    early_stopping_waits,
    forget_best_scores,
    leave_earlier_checkpoints,
    sparsity_waits,
    start_averages,
    unused_path,
)
from prunekit.trainer.run import before_each_batch, run_of
from prunekit.trainer.tracking.steps import StepTracer
from prunekit.trainer.tracking.tracker import ModelTracker
from prunekit.utils.interrupts import run_all, uninterrupted
from prunekit.utils.log import logger


class PruningCallback(RestorePrunedCallback):
    """Runs a `Pruner` during `fit`: it finds the groups from the module's steps, cuts between two, and gives a verdict.

    Args:
        pruner: One that was built without a model.
        example_input: The input on which cost is measured; by default the first sample of the first batch.

    Attributes:
        plan: What the module has kept so far.
    """

    _keeps_validated_weights = False

    def __init__(self, pruner: Pruner, *, example_input: Any = None) -> None:
        if not isinstance(pruner, Pruner) or pruner.model is not None:
            raise ConfigError(
                "PruningCallback takes a Pruner that was built without a model, such as MyPruner(keep=0.5)."
            )
        super().__init__()
        self.pruner: Pruner = pruner
        self.example_input: Any = example_input
        self._last_module: weakref.ref[pl.LightningModule] | None = None
        self._tracker: ModelTracker | None = None
        self._calibrator: Calibrator | None = None
        self._gradients: GradientFeed | None = None
        self._this_batch: ExitStack = ExitStack()
        self._step_before: int = 0
        self._is_between_steps: bool = False
        self._last_words: str | None = None
        self._reset()

    @property
    def analysis(self) -> Analysis | None:
        """The groups and their costs, from the first training step on."""
        return self.pruner.analysis

    @property
    def done(self) -> bool:
        return self.pruner.done

    @property
    def history(self) -> list[tuple[int, float]]:
        """`(optimizer step, share of the cost left)` after each cut."""
        return self.pruner.history

    @property
    def tracer(self) -> StepTracer | None:
        """The tracer of the first steps, while it runs: a second trace of the same steps is not needed."""
        return self._tracker.tracer if self._tracker and self._tracker.is_tracing else None

    @property
    def verdict(self) -> Verdict:
        """The cost, and what validation logged before the cut, after it and at the end."""
        return self._scoreboard.verdict

    def has_started(self, trainer: pl.Trainer) -> bool:
        """Whether the model has had the updates that the pruner waits for."""
        pruner = self.pruner
        return bool(trainer.global_step >= pruner.start_step or pruner.history or pruner.done or pruner.run.is_trial)

    def _reset(self) -> None:
        self.pruner.reset()
        self._refitted = set()
        self._tracked: dict[str, Any] = {}  # the state of the last run's tracker
        self._scoreboard = Scoreboard(self.pruner, keeps_weights=self._keeps_validated_weights)
        self._is_resumed = self._is_due = False

    def _on_weights_replaced(self) -> None:
        self._reset()
        self._is_resumed = True

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        goes_on = self._last_module and self._last_module() is pl_module and self.plan.cuts_as(Plan.of(pl_module))
        if stage == "fit":
            if len(callbacks_of(trainer, PruningCallback)) > 1:
                raise UnsupportedError("A fit takes one pruning callback. Prune with each in a fit of its own.")
            if not (goes_on and trainer.global_step):
                self._reset()
            self._last_module = weakref.ref(pl_module)
        super().setup(trainer, pl_module, stage)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not self.done and any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in trainer.optimizers):
            raise UnsupportedError("LBFGS keeps a flat history that cannot be cut. Prune with SGD, Adam or AdamW.")
        self._cleanup.enter_context(early_stopping_waits(trainer, until=self._may_stop_early))
        self._cleanup.enter_context(sparsity_waits(trainer, until=lambda: self.done))
        self._tracker = ModelTracker(
            trainer, self.pruner, self.example_input, self._tracked, self._refitted, self._is_resumed
        )
        self._cleanup.callback(self._end_run)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        assert self._tracker is not None
        pruner = self.pruner
        if self.analysis is None:
            leave_earlier_checkpoints(trainer)
        tapped = [path for callback in callbacks_of(trainer, PrunekitCallback) for path in callback.tapped_modules()]
        pruner.driver.attach(
            pl_module, replace(run_of(trainer), tapped=tapped, needs_keys=self._tracker.copies.needs_keys)
        )
        if pruner.needs_data and not self.done:
            self._calibrator = Calibrator(trainer, self._tracker, pruner.calibration_data)
            pruner.run.calibrate, pruner.run.runs_with = self._calibrator.collect, self._calibrator.runs_with
        if pruner.needs_gradients:
            self._gradients = GradientFeed(trainer, pruner)
        self._is_between_steps = True
        self._cleanup.callback(before_each_batch(trainer, functools.partial(self._before_batch, trainer, pl_module)))
        self._show_progress(trainer)
        if self._is_due and not self.done and not self._cuts_ahead:  # the checkpoint was written as an event failed
            self._event(trainer, pl_module)

    @property
    def _cuts_ahead(self) -> bool:
        return isinstance(self.pruner, OneShotPruner)

    def _before_batch(self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any) -> None:
        """Every start hook has run by now, and no hook of this batch."""
        assert self._tracker is not None
        if self._calibrator and not self.done:
            self._calibrator.data.fetched(batch)
        if not self._is_between_steps:  # gradients are being accumulated
            return
        self._is_between_steps = False
        if not self.done and not self.history:
            self._before_first_cut(trainer, pl_module)
        if self._is_due_ahead(trainer):
            self._event(trainer, pl_module)
        self._score_cut(trainer)

    def _is_due_ahead(self, trainer: pl.Trainer) -> bool:
        is_ready = self._cuts_ahead and self.analysis is not None and self._scoreboard.has_dense
        return is_ready and not self.done and self.pruner.is_due(trainer.global_step)

    def _before_first_cut(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        assert self._tracker is not None
        if not self.has_started(trainer) or any(map(is_lazy, pl_module.parameters())):
            return
        start_averages(trainer)
        self._tracker.copies.before_step(is_training=True)
        with ExitStack() as stack:
            if isinstance(self.pruner, OneShotPruner) and self._calibrator:
                samples = stack.enter_context(self._calibrator.prepared(self.pruner.samples))
                if self._tracker.analyse_dry_steps(samples):
                    self._on_analysis(trainer, pl_module)
            if not self._scoreboard.has_dense:
                self._on_dense_scores(trainer, self._scoreboard.score_dense(trainer, self._tracker))
            if self._is_due_ahead(trainer):
                self._event(trainer, pl_module)

    def _on_dense_scores(self, trainer: pl.Trainer, scores: Scores | None) -> None:
        self._share_scores(trainer, scores)

    def _score_cut(self, trainer: pl.Trainer) -> None:
        if self._tracker and self.done and self.history and not self._scoreboard.has_cut:
            self._scoreboard.score_cut(trainer, self._tracker)

    def _share_scores(self, trainer: pl.Trainer, scores: Scores | None) -> None:
        if scores:
            for callback in callbacks_of(trainer, PrunekitCallback):
                callback.on_scored(trainer, trainer.lightning_module, scores)

    def _may_stop_early(self) -> bool:
        return self.done

    def _end_run(self) -> None:
        self._this_batch.close()
        self.pruner.driver.detach()
        if self._tracker:
            self._tracked = self._tracker.state_dict()
            self._tracker.copies.close()
        self._tracker = self._calibrator = self._gradients = None

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._tracker and not trainer.sanity_checking:
            self._scoreboard.start_validation(trainer)

    def on_validation_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._tracker:
            self._scoreboard.validation_batch(batch)
            self._this_batch.enter_context(self._tracker.validation_batch(batch, batch_idx))

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # Ahead of the checkpoint, which does not hold a wiring that is still pending.
        with torch.inference_mode(False):
            if self._tracker and not self.done and self._tracker.apply_new_wirings():
                self._on_analysis(trainer, pl_module)
        if scores := self._scoreboard.end_validation():
            self._on_validated(trainer, scores)

    def _on_validated(self, trainer: pl.Trainer, scores: Scores) -> None:
        """Called after each of the fit's own validations, ahead of its checkpoint."""
        if self.history and self.history[-1][0] == trainer.global_step:
            self._score_cut(trainer)

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._this_batch.close()

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        assert self._tracker is not None
        self._this_batch.close()
        self._step_before = trainer.global_step
        self.pruner.before_forward(trainer.global_step, traced=self.tracer is not None)
        if self._gradients and not self.done:
            self._this_batch.enter_context(self._gradients.batch())
        self._this_batch.enter_context(self._tracker.training_batch(batch))

    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Tensor) -> None:
        if self._tracker and self._tracker.before_backward():
            self._on_analysis(trainer, pl_module)
        if self._gradients and not self.done:
            self._gradients.before_backward()

    def _on_analysis(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.plan = Plan.of(pl_module, self.pruner.analysis.input_shapes)
        self._show_progress(trainer)

    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._tracker:
            self._tracker.copies.after_backward()
        if self._gradients and not self.done:
            self._gradients.after_backward()

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._this_batch.close()
        has_stepped = self._is_between_steps = trainer.global_step > self._step_before
        if self.analysis is None:
            if has_stepped and not pl_module.automatic_optimization:
                raise UnsupportedError("Pruning needs `self.manual_backward(loss)` in place of `loss.backward()`.")
        elif has_stepped and not (self.done or self._cuts_ahead) and self.pruner.is_due(trainer.global_step):
            self._event(trainer, pl_module)

    def _event(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Let the pruner cut the module and everything that mirrors it. Call it on every rank, between two steps."""
        assert self._tracker is not None
        if self._tracker.apply_new_wirings():
            self._on_analysis(trainer, pl_module)
            if self.pruner.needs_gradients:
                return  # the new groups have no scores yet
        self._is_due, share_before = True, self.pruner.share()
        event = self.pruner.driver.decide(trainer.global_step)
        if event.is_empty:
            self.pruner.driver.apply(event, trainer.global_step)
            self._is_due = False
            return
        followers = callbacks_of(trainer, PrunekitCallback)
        for callback in followers:
            callback.before_cut(trainer, pl_module)
        if not self.history:
            self._scoreboard.before_first_cut()
        self._tracker.copies.before_cut()
        optimizers = dict.fromkeys([*trainer.optimizers, *held_by_user(trainer, torch.optim.Optimizer)])
        with uninterrupted():
            with outside_ddp(trainer), renewing_references(trainer):
                cut = self.pruner.driver.apply(event, trainer.global_step, optimizers, averaged_copies(trainer))
                assert cut is not None
                self._is_due = False
                self._refitted.update(event.values)
                self._tracker.copies.after_cut()
            self._tracker.after_cut()
            self.verdict.moved, self.verdict.agreement = event.moved, event.agreement
            self._scoreboard.update()
            self.plan = Plan.of(pl_module, self.pruner.analysis.input_shapes)
            forget_best_scores(trainer)
            run_all(functools.partial(callback.on_cut, trainer, pl_module, cut) for callback in followers)
        self._show_progress(trainer)
        self._after_cut(trainer, share_before)
        self.pruner.driver.warn_of_narrow_groups()

    def _after_cut(self, trainer: pl.Trainer, share_before: float) -> None:
        """Called once an event is complete, so that a checkpoint may be saved."""

    def _show_progress(self, trainer: pl.Trainer) -> None:
        if self.analysis is not None:
            name, share = f"{self.pruner.budget.resource}_kept", self.pruner.share()
            trainer.progress_bar_metrics[name] = share
            for each in trainer.loggers:
                each.log_metrics({f"pruning/{name}": share}, step=trainer.global_step)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        assert self._tracker is not None
        self._tracker.copies.conclude()
        self.pruner.end_run()
        self.pruner.run = Run()  # from now on, one rank alone may ask for the state
        final = self._final_scores(trainer, pl_module)
        self.plan = Plan.of(pl_module, self.plan.input_shapes)  # a copy may have followed since the last cut
        verdict = self._scoreboard.conclude(trainer, final) if self.analysis else None
        if verdict and trainer.is_global_zero:
            self._last_words = str(verdict)
        for callback in callbacks_of(trainer, PrunekitCallback):
            callback.on_verdict(trainer, pl_module, verdict)

    def _final_scores(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> Scores | None:
        assert self._tracker is not None
        if not self.done and trainer.is_global_zero:
            warn(
                f"The run stopped at step {trainer.global_step}, before the budget was met: the model keeps "
                f"{self.pruner.share():.1%} of its {self.pruner.budget.noun}. "
                "Resume from a checkpoint to finish pruning."
            )
        scores = self._scoreboard.scores(trainer, self._tracker) if self.history else None
        self._share_scores(trainer, scores)
        return scores

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        verdict, self._last_words = self._last_words, None
        if verdict:  # only now has the progress bar gone
            logger.info(verdict)

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        # With several ranks, saving would wait for the others, which have not stopped.
        if isinstance(exception, WiringError) and trainer.checkpoint_callback and trainer.world_size == 1:
            path = unused_path(trainer, checkpoint_folder(trainer), "before-new-wiring.ckpt")
            trainer.save_checkpoint(path)
            exception.args = (f"{exception} The last good state is in {path}.",)

    def state_dict(self) -> dict[str, Any]:
        state = self.pruner.state_dict()
        tracked = self._tracker.state_dict() if self._tracker else self._tracked
        own = {"is_due": self._is_due, "refitted": sorted(self._refitted), "scoreboard": self._scoreboard.state_dict()}
        return state and {**state, **own, "tracked": tracked}

    def on_load_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: Any) -> None:
        """Take over from another pruning callback, whose budget was a share of the same dense model."""
        states = checkpoint.get("callbacks", {})
        if self.state_key in states:
            return
        for state in states.values():
            if isinstance(state, dict) and {"analysis", "history", "version"} <= state.keys():
                self.load_state_dict(
                    {**state, "is_due": False, "scoreboard": {**state.get("scoreboard", {}), "has_cut": False}}
                )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.pruner.load_state_dict(state_dict)
        self._is_due, self._refitted = state_dict.get("is_due", False), set(state_dict.get("refitted", ()))
        self._tracked = state_dict.get("tracked", {})
        scores = state_dict.get("scoreboard", {})
        self._scoreboard = Scoreboard(self.pruner, scores, keeps_weights=self._keeps_validated_weights)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_last_module": None}
