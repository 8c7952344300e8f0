"""The life cycle that every pruning method shares."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from prunekit.analysis import Analysis, trace
from prunekit.analysis.state import from_state, to_state
from prunekit.checkpoint.plan import Plan
from prunekit.checkpoint.versions import VERSION, check_version
from prunekit.errors import CheckpointError, ConfigError, TrainingError, warn
from prunekit.graph.groups import Units
from prunekit.program import Program
from prunekit.pruning.budget import Budget
from prunekit.pruning.calibration import Calibration
from prunekit.pruning.latency import as_resource
from prunekit.pruning.reconstruction import Repair
from prunekit.pruning.resources import Resource
from prunekit.pruning.risky_groups import choose_prunable_groups
from prunekit.pruning.run import Run
from prunekit.surgery import apply_cut
from prunekit.surgery.cut import Cut
from prunekit.utils.ddp import rebuilding_ddp
from prunekit.utils.interrupts import uninterrupted
from prunekit.utils.isolation import forked_rng
from prunekit.utils.names import listing
from prunekit.utils.options import as_patterns, check_whole, plain_number
from prunekit.utils.ranks import Ranks

P = TypeVar("P", bound="Pruner")

_MOST_CORRECTIONS = 8


class Pruner:
    """Base of the pruning methods. A subclass implements `choose`; the other hooks have defaults.

    In a plain loop, give it the model and call `step` after each optimizer step. Without a model, it is an argument
    for `PruningCallback`, which attaches it during `fit`.

    Args:
        model: May be wrapped in `DistributedDataParallel`, which is then rebuilt after each cut.
        keep: The share of the cost that remains.
        resource: What the budget counts: "flops", "params", "activations", "latency", or a `Resource`.
        start_step: No cut is made until this optimizer step, counted from 0, is over.
        round_to: Pruned widths are multiples of this, which hardware runs faster.
        exclude: Globs on module paths. These modules keep their input and output widths.
        min_group_keep: The least share of its width that each group keeps.
        ignore_outputs: Globs on the paths of the model's outputs, for those that may change width.
        calibration_data: Batches for a method that calibrates. In a plain loop they are shaped as `example_input`.
        distributed: Every process of the default group runs this pruner, and all make the same cuts.

    Attributes:
        analysis: The groups and their costs; None until a callback has seen its first step.
        history: `(optimizer step, share of the cost left)` after each cut.
    """

    model: nn.Module
    run: Run
    needs_data = False  # whether `choose` calls `calibrate`
    needs_gradients = False  # whether it scores by the training step's gradients

    def __init__(
        self,
        model: nn.Module | None = None,
        example_input: Any = None,
        *,
        keep: float = 0.5,
        resource: str | Resource = "flops",
        start_step: int = 0,
        round_to: int = 8,
        exclude: Iterable[str] = (),
        min_group_keep: float = 0.0,
        ignore_outputs: Iterable[str] = (),
        calibration_data: Iterable[Any] | None = None,
        distributed: bool = False,
    ) -> None:
        self.resource = as_resource(resource)
        self.budget = Budget(keep, self.resource.name if self.resource else str(resource), round_to, min_group_keep)
        check_whole("start_step", start_step, least=0)
        self.start_step, self.calibration_data = plain_number(start_step), calibration_data
        self.exclude, self.ignore_outputs = (
            as_patterns("exclude", exclude),
            as_patterns("ignore_outputs", ignore_outputs),
        )
        self._ddp = model if isinstance(model, DistributedDataParallel) else None
        self._is_entered = False
        self.detach()
        self.reset()
        if model is not None:
            model = self._ddp.module if self._ddp else model
            ranks = Ranks.everyone() if distributed or self._ddp else Ranks()
            self.attach(model, Run(ranks=ranks, progress=ranks.rank == 0))
            self.adopt(trace(model, example_input, exclude=self.exclude, ignore_outputs=self.ignore_outputs))

    # What a method implements.

    def choose(self, step: int) -> Units | Repair | None:
        """The units that go after this optimizer step, or a `Repair` that has new weights too. Change nothing here."""
        raise NotImplementedError

    def is_due(self, step: int) -> bool:
        """Whether `choose` is to be asked after this step."""
        return step > self.start_step or self.run.is_trial

    def is_met(self) -> bool:
        return self.budget.is_met(self.analysis)

    def check_run(self) -> None:
        """Raise if `self.run` is too short. Called before the model has been traced."""
        total = self.run.total_steps
        if total is not None and total <= self.start_step and not self.run.is_trial:
            raise ConfigError(
                f"The run has {total} optimizer steps, and with start_step={self.start_step} the cut needs "
                f"{self.start_step + 1}. Train for longer, or lower it."
            )

    def prepare(self) -> None:
        """Called when the analysis is new, or a run takes it up again. Raises if the budget cannot be met."""
        choose_prunable_groups(self.analysis, self.budget)

    def restore(self, state: Mapping[str, Any]) -> None:
        """Read what the method's own `state_dict` added. The state may also be another method's."""

    def is_scoring(self, step: int) -> bool:
        """Whether the training step that follows `step` has hooks on it, and so runs uncompiled."""
        return False

    def before_forward(self, step: int, *, traced: bool = False) -> None:
        """Called ahead of each training step. While steps are `traced`, the analysis may be missing or incomplete."""

    def before_backward(self, task_loss: Tensor | None = None) -> None:
        """`task_loss` is the loss without distillation terms, scaled as the whole is, if there are any."""

    def after_backward(self, factor: float | Tensor = 1.0) -> None:
        """A plain loop needs it only with several backwards a step, or a scaled loss: `factor` is 1 over the scale."""

    def after_event(self, step: int) -> None:
        """Called once what `choose` returned has been cut, even if that was nothing."""

    def remove_hooks(self) -> None:
        """Take off the model whatever `before_forward` has put on it."""

    # What a method can call.

    def share(self) -> float:
        """The share of the cost that is left."""
        return self.analysis.share(self.budget.resource) if self.analysis else 1.0

    def calibrate(self, *, samples: int | None = None, batches: int | None = None) -> Calibration:
        """Read this many samples over all ranks, or batches on each. Use the result in a `with` block."""
        if self.run.calibrate:
            return self.run.calibrate(samples=samples, batches=batches)
        if self.calibration_data is None:
            raise ConfigError(f"{type(self).__name__} needs data here. Give calibration_data: batches of inputs.")
        with forked_rng(self.steps or None):  # a resumed loop draws the same batches
            like = self.analysis.program if self.analysis else None
            programs = (Program.of_batch(batch, like) for batch in itertools.islice(self.calibration_data, batches))
            return Calibration(self.model, programs, samples, self.run.ranks)

    def confirmed(self, allocate: Callable[[], np.ndarray]) -> np.ndarray:
        """The counts that `allocate` gives, once a measured resource has checked them and corrected its cost."""
        counts, resource = allocate(), self.resource
        for _ in range(_MOST_CORRECTIONS):
            if resource is None or not self.budget.is_met(self.analysis, counts):
                break
            arguments = self.model, self.analysis, self._measurements, counts, self.budget.keep
            if (better := self.run.ranks.from_first(resource.correct, *arguments)) is None:
                break
            self._price(better)
            counts = allocate()
        return counts

    # The plain loop.

    @property
    def plan(self) -> Plan:
        return Plan.of(self.model, self.analysis.input_shapes)

    @property
    def done(self) -> bool:
        return self._is_done

    def __enter__(self: P) -> P:
        self._is_entered = True
        self.before_forward(self.steps)
        return self

    def __exit__(self, *_: object) -> None:
        self._is_entered = False
        self.remove_hooks()

    def step(self, *optimizers: Optimizer) -> Cut | None:
        """Call after each optimizer step. At an event it shrinks the model and the optimizers' state."""
        if self.needs_gradients and not (self._is_entered or self.done):
            raise TrainingError("No channel has been scored. Run the training loop inside `with pruner:`.")
        self.after_backward()
        self.steps += 1
        cut = self._cut_now(optimizers) if not self.done and self.is_due(self.steps) else None
        if cut and not optimizers:
            warn("The cut replaced parameters, which an existing optimizer no longer trains. Call step(optimizer).")
        if self._is_entered:
            self.before_forward(self.steps)
        return cut

    def _cut_now(self, optimizers: Sequence[Optimizer]) -> Cut | None:
        event = self.decide(self.steps)
        with uninterrupted(), ExitStack() as stack:
            if self._ddp and len(event.units):
                stack.enter_context(rebuilding_ddp(self._ddp))
            cut = self.apply(event, self.steps, optimizers)
        if self.done:
            self.warn_of_narrow_groups()
        return cut

    # What drives a pruner calls these.

    def reset(self) -> None:
        """Forget the model's groups and cuts."""
        self.analysis: Analysis = None  # type: ignore[assignment]
        self.history: list[tuple[int, float]] = []
        self.steps, self._is_done = 0, False
        self._measurements: Any = None

    def attach(self, model: nn.Module, run: Run) -> None:
        self.model, self.run = model, run
        if not self.done:
            self.check_run()
            if self.analysis is not None:
                self._prepare_run()

    def end_run(self) -> None:
        """Call it on every rank. From then on, one rank alone may ask for `state_dict`."""
        self.run = Run()

    def detach(self) -> None:
        self.model = None  # type: ignore[assignment]
        self.run = Run()

    def adopt(self, analysis: Analysis) -> None:
        """Take a new analysis of the model. After an error the pruner has none."""
        self.analysis, self._measurements = analysis, None
        try:
            self._prepare_run()
        except BaseException:
            self.analysis = None  # type: ignore[assignment]
            raise

    def _prepare_run(self) -> None:
        if self.resource:
            measurements, run = self._measurements, self.run
            if measurements is None:
                measurements = run.ranks.from_first(
                    self.resource.measure, self.model, self.analysis, progress=run.progress, budget=self.budget
                )
            self._price(measurements)
        self.prepare()
        self._is_done = self.is_met()

    def _price(self, measurements: Any) -> None:
        assert self.resource is not None
        self._measurements = measurements
        self.analysis.costs[self.resource.name] = self.resource.cost_function(self.analysis, measurements)

    def decide(self, step: int) -> Repair:
        """The slow half of an event, which leaves everything as it was."""
        self.remove_hooks()
        chosen = self.choose(step)
        return chosen if isinstance(chosen, Repair) else Repair(np.array([] if chosen is None else chosen, int), {})

    def apply(
        self, event: Repair, step: int, optimizers: Iterable[Optimizer] = (), averages: Sequence[nn.Module] = ()
    ) -> Cut | None:
        """The quick half: cut and refit the model, and the `averages` of its weights. Call it `uninterrupted`."""
        cut = None
        if len(event.units):
            cut = self.analysis.remove(self.model, event.units, optimizers)
            for average in averages:
                apply_cut(average, cut)
            event.write(self.model, averages)
            self.history.append((step, self.share()))
        self._is_done = self.is_met()  # even with no cut, if a measured cost has been corrected
        self.after_event(step)
        return cut

    def warn_of_narrow_groups(self) -> None:
        """A group that the data hardly exercised may have lost what other data needs."""
        shares = self.analysis.counts() / self.analysis.full_counts()
        narrow = [
            f"'{g.name}' keeps {share:.0%}"
            for g, share in zip(self.analysis.groups, shares, strict=True)
            if share < 0.1
        ]
        if narrow and self.run.ranks.rank == 0:
            warn(
                f"Some groups have lost over 90% of their channels: {listing(narrow)}. If the data did not exercise "
                "them, protect them with min_group_keep=0.25, or with exclude."
            )

    def state_dict(self) -> dict[str, Any]:
        """Plain data and tensors. With several ranks, call it on all of them."""
        if self.analysis is None:
            return {}
        progress = {"resource": self.budget.resource, "history": list(self.history), "steps": self.steps}
        analysis = to_state(self.analysis.storable())
        return {"version": VERSION, "analysis": analysis, "measurements": self._measurements, **progress}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """In a plain loop, build the pruner on the model as `load_pruned` returns it, then call this."""
        check_version(state.get("version"), VERSION, f"The state of {type(self).__name__}")
        traced, self.analysis = self.analysis, from_state(state["analysis"])
        self.analysis.program = traced.program if traced else None
        self.history, self.steps = [tuple(event) for event in state["history"]], state.get("steps", 0)
        self._measurements = state.get("measurements") if state.get("resource") == self.budget.resource else None
        if self.resource and self._measurements is not None:
            if self.resource.can_reuse(self._measurements):
                self._price(self._measurements)
            else:
                self._measurements = None
        self.restore(state)
        self._is_done = self.budget.resource in self.analysis.costs and self.is_met()
        if self.model is not None:
            self._check_model()
            self.attach(self.model, self.run)

    def _check_model(self) -> None:
        shapes = {key: tensor.shape for key, tensor in self.model.state_dict().items()}
        for key, axes in self.analysis.graph.tensors.items():
            if key in shapes and any(shapes[key][axis] != len(self.analysis.left(x)) for axis, x in axes.items()):
                raise CheckpointError(
                    f"The pruner's state was saved with another shape of '{key}'. "
                    "Load the weights that were saved with it first, by `load_pruned`."
                )
