"""Keeping a pruner's analysis true to what a LightningModule really runs, for the length of a fit."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import pytorch_lightning as pl

from prunekit.analysis import Analysis
from prunekit.analysis.earlier_groups import keep_rehearsed_limits
from prunekit.analysis.wiring import StepLog, replay
from prunekit.errors import PrunekitError
from prunekit.graph.quantization import check_not_quantized
from prunekit.graph.reasons import OP, FreezeReason
from prunekit.graph.resolve import unseen_modules
from prunekit.program import Program
from prunekit.pruning.calibration import Calibration
from prunekit.pruning.pruner import Pruner
from prunekit.trainer.copies.follower import CopyFollower
from prunekit.trainer.distributed import ranks_of
from prunekit.trainer.dry_run import DryRun
from prunekit.trainer.tracking.steps import MOST_TRACED_STEPS, StepTracer
from prunekit.trainer.tracking.wiring import WiringCheck
from prunekit.utils.hooks import wrap_method
from prunekit.utils.isolation import buffer_snapshot


class ModelTracker:
    """Traces the first steps, and gives the pruner its analysis. Later steps are only checked for a new wiring.

    Until the first cut a new wiring is merged into the trace. After it, the groups that it ties are frozen.

    Args:
        state: The `state_dict` of the run that this one continues.
        refitted: The keys of the tensors that the pruner has given new values; the caller keeps it up to date.
        is_resumed: Whether the weights come from a checkpoint, so that a budget counts its cuts too.

    Attributes:
        program: That of the last dry training step; None if it ran no layer.
        has_reached_loss: Whether that step got as far as its result, or its first backward.
    """

    def __init__(
        self,
        trainer: pl.Trainer,
        pruner: Pruner,
        example_input: Any,
        state: Mapping[str, Any],
        refitted: set[str],
        is_resumed: bool,
    ) -> None:
        self.trainer, self.pruner, self.module, self.is_resumed = trainer, pruner, trainer.lightning_module, is_resumed
        self.wiring = WiringCheck(self.module, pruner, state.get("wiring"))
        self.copies = CopyFollower(trainer, pruner, state.get("copies", []), refitted, self.wiring.forget_tensors)
        self.is_tracing = not pruner.history and not pruner.done
        self.tracer: StepTracer | None = None
        if self.is_tracing:
            pairs = self.copies.pairs
            self.tracer = StepTracer(self.module, example_input, pruner.exclude, pruner.ignore_outputs, pairs)
            self.tracer.resumed_graph = pruner.analysis.graph if pruner.analysis else None
            check_not_quantized(self.module, self.tracer.tracer.excluded)
        self._restore_buffers: Callable[[], None] | None = None
        self._is_traced, self._traced_steps = False, 0
        self.program: Program | None = None
        self.has_reached_loss = False
        self._dry_steps = 0
        self._unchecked: set[int] = set()  # signatures of the dry steps that wait in `wiring.pending`

    @contextmanager
    def validation_batch(self, batch: Any, batch_idx: int) -> Iterator[None]:
        self.copies.before_step(is_training=False)
        is_traced = self.is_tracing and self.trainer.sanity_checking and batch_idx == 0
        with self._following_step("validation_step", batch, is_traced=is_traced):
            yield

    @contextmanager
    def training_batch(self, batch: Any) -> Iterator[None]:
        pruner, step = self.pruner, self.trainer.global_step
        self.copies.before_step(is_training=True)
        self._is_traced = self.is_tracing and (not self._traced_steps or step >= pruner.start_step)
        if pruner.analysis is None:
            self._restore_buffers = buffer_snapshot(self.module)
        with self._following_step("training_step", batch, is_traced=self._is_traced):
            yield
        if (
            self._traced_steps
            and pruner.analysis
            and (not pruner.analysis.graph.unseen or self._traced_steps >= MOST_TRACED_STEPS)
        ):
            self.is_tracing = False

    @contextmanager
    def following(self, dry: DryRun) -> Iterator[None]:
        """Record a dry run's training steps as `program`. Until the first cut, learn from them as from real ones."""
        # Its own check, since a step that the cuts are wrong for must stop the real run, and only when that takes it.
        is_learning = self.tracer is not None and not self.pruner.history
        check = WiringCheck(dry.module, self.pruner, sorted(self.wiring.known))

        def around(method: str, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
            is_training = method == "training_step"
            is_traced = is_learning and is_training and self._wants_trace()
            tracer = self.tracer if is_traced else StepTracer(self.module, pairs=self.copies.pairs)
            assert tracer is not None
            with ExitStack() as stack:
                if is_training:
                    stack.enter_context(tracer.watching(method, batch, dry.module))
                    stack.callback(self._recorded, tracer)
                if is_learning:
                    stack.callback(self._take_wirings, check)
                    keep = tracer.keep_step if is_traced else None
                    stack.enter_context(check.checking(method, is_eager=True, on_traced=keep))
                return step(batch, *args)

        for method in ("training_step", "validation_step"):
            wrap_method(dry.trainer.strategy, method, functools.partial(around, method))
        self._dry_steps, self._unchecked = 0, set()
        try:
            yield
        finally:
            if self.tracer and self._dry_steps and is_learning and self.trainer.is_global_zero:
                self.tracer.stepped = dry.module

    def _recorded(self, tracer: StepTracer) -> None:
        self.program, self.has_reached_loss = tracer.program, tracer.has_reached_loss
        self._dry_steps += 1

    def _take_wirings(self, check: WiringCheck) -> None:
        """A step that was not traced is checked against the groups once there are any, and is logged only once."""
        pending, check.pending = check.pending, []
        self.wiring.pending += pending
        self._unchecked.update(*(step.signatures() for step in pending))
        self.wiring.learn(check.known - self._unchecked)
        check.learn(self._unchecked)

    def _wants_trace(self) -> bool:
        """The first dry step is traced, and later ones while some layer has not run."""
        return self.trainer.is_global_zero and (not self._dry_steps or self.awaits_layers())

    def awaits_layers(self) -> bool:
        """Whether one more dry step might show a layer that no trace has seen."""
        if not (self.tracer and self.trainer.is_global_zero and 0 < self._dry_steps < MOST_TRACED_STEPS):
            return False
        unseen = [] if self.pruner.history else unseen_modules(self.tracer.tracer, self.module)
        inside = tuple(f"{path}." for path in unseen)  # each a module's path, or a parameter's
        return any(p.requires_grad for key, p in self.module.named_parameters() if f"{key}.".startswith(inside))

    def analyse_dry_steps(self, samples: Calibration) -> bool:
        """Call it on every rank. Returns whether the pruner has a new analysis."""
        self._traced_steps += 1
        if self.tracer:
            self.tracer.samples = samples  # which is empty once it is closed
        return self._analyse()

    @contextmanager
    def _following_step(self, method: str, batch: Any, *, is_traced: bool) -> Iterator[None]:
        tracer = self.tracer if is_traced and self.trainer.is_global_zero else None
        is_eager = bool(tracer) or self.pruner.is_scoring(self.trainer.global_step)
        with ExitStack() as stack:
            if tracer:
                stack.enter_context(tracer.watching(method, batch))
            stack.enter_context(
                self.wiring.checking(method, is_eager=is_eager, on_traced=tracer.keep_step if tracer else None)
            )
            yield

    def before_backward(self) -> bool:
        """Call it on every rank. Returns whether the pruner has a new analysis."""
        self.copies.conclude()
        if not (self.tracer and self._is_traced):
            # Ranks may take different paths, and they compare them only at an event, where they wait anyway.
            return bool(self.wiring.pending) and self.trainer.world_size == 1 and self.apply_new_wirings()
        self._is_traced = False
        self._traced_steps += 1
        restore_buffers, self._restore_buffers = self._restore_buffers, None
        try:
            return self._analyse()
        except PrunekitError:
            if restore_buffers:  # the first forward has moved the BatchNorm statistics
                restore_buffers()
            raise

    def apply_new_wirings(self) -> bool:
        """Fit the groups to the wirings that any rank has met. Returns whether the pruner has a new analysis."""
        if self.pruner.analysis is None:
            return False
        pending, self.wiring.pending = self.wiring.pending, []
        steps = [step for own in ranks_of(self.trainer).gathered(pending) for step in own]
        # Rank 0 decides, since each rank has checked steps of its own.
        is_conflicting = (
            ranks_of(self.trainer).agree([bool(self.wiring.conflicts(step)) for step in steps]) if steps else []
        )
        conflicting = list(itertools.compress(steps, is_conflicting))
        if self.tracer is None or not self._traced_steps:
            for step in conflicting:
                self._freeze(step)
        elif conflicting and self.trainer.is_global_zero:
            for step in conflicting:
                replay(step, self.tracer.tracer, self.module)
            self.tracer.needs_analysis = True
        self.wiring.learn({signature for step in steps for signature in step.signatures()})
        return bool(self.tracer and self._traced_steps and conflicting) and self._analyse()

    def _freeze(self, step: StepLog) -> None:
        analysis = self.pruner.analysis
        for conflict in self.wiring.conflicts(step):
            for index in conflict.groups:
                text = f"{conflict.what}, on a path that was first taken after the trace"
                analysis.groups[index].freeze_reason = FreezeReason(OP, text, line=conflict.line)
        if not self.pruner.done:
            self.pruner.budget.check(analysis)

    def _analyse(self) -> bool:
        """Rank 0 analyses what it has traced, if that has anything new."""
        own: list[Analysis] = []

        def analyse() -> tuple[Analysis, set[int], list[str]] | None:
            assert self.tracer is not None
            if not (self.tracer.needs_analysis or self.pruner.analysis is None):
                return None
            own.append(self.tracer.analyse())
            if self.pruner.analysis:
                keep_rehearsed_limits(own[0].graph, self.pruner.analysis.graph)
            if self.is_resumed:
                own[0].count_earlier_cuts(self.module)
            return own[0].storable(), self.wiring.known, list(self.tracer.copy_prefixes())

        found = ranks_of(self.trainer).from_first(analyse)
        if found is None:
            return False
        analysis, keys, self.copies.prefixes = found
        self.wiring.learn(keys)
        self.pruner.driver.adopt(own[0] if own else analysis)
        self.wiring.forget_tensors()
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"wiring": sorted(self.wiring.known), "copies": list(self.copies.prefixes)}

    def after_cut(self) -> None:
        self.tracer, self.is_tracing = None, False
        self.wiring.forget_tensors()
