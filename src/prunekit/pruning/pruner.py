"""The base of every pruning method, and of those that cut once."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from prunekit.analysis import Analysis, analyse, trace
from prunekit.analysis.state import from_state, to_state
from prunekit.checkpoint.plan import Plan
from prunekit.checkpoint.versions import VERSION, check_version
from prunekit.errors import CheckpointError, ConfigError, TrainingError, warn
from prunekit.graph import Tracer
from prunekit.graph.groups import Units
from prunekit.program import Program
from prunekit.pruning.budget import Budget
from prunekit.pruning.calibration import Calibration, Repair
from prunekit.pruning.driver import Driver, Run
from prunekit.pruning.latency import as_resource
from prunekit.pruning.resources import Resource
from prunekit.pruning.risky_groups import choose_prunable_groups
from prunekit.surgery.cut import Cut
from prunekit.utils.batches import spread
from prunekit.utils.interrupts import uninterrupted
from prunekit.utils.isolation import forked_rng
from prunekit.utils.model_copies import analysis_copy
from prunekit.utils.nested import addressed, items_of
from prunekit.utils.options import as_patterns, check_whole, excluded_paths, plain_number
from prunekit.utils.ranks import Ranks, rebuilding_ddp

P = TypeVar("P", bound="Pruner")


class StepHooks:
    """The hooks of a method that scores by the training step's gradients, and so sets `needs_gradients`."""

    needs_gradients = False

    def is_scoring(self, step: int) -> bool:
        """Whether the training step that follows `step` has hooks on it, and so runs uncompiled."""
        return False

    def before_forward(self, step: int, *, traced: bool = False) -> None:
        """Called ahead of each training step. While steps are `traced`, the analysis may be missing or incomplete."""

    def before_backward(self, task_loss: Tensor | None = None) -> None:
        """`task_loss` is the loss without distillation terms, scaled as the whole is, if there are any."""

    def after_backward(self, factor: float | Tensor = 1.0) -> None:
        """A plain loop needs it only with several backwards a step, or a scaled loss: `factor` is 1 over the scale."""

    def remove_hooks(self) -> None:
        """Take off the model whatever `before_forward` has put on it."""

    def end_run(self) -> None:
        """Called on every rank as a fit ends: the last moment to sum scores over the ranks."""


class Pruner(StepHooks):
    """Base of the pruning methods. A subclass implements `choose`; the other hooks have defaults.

    In a plain loop, give it the model and call `step` after each optimizer step. Without a model, it is an argument
    for `PruningCallback`, which attaches it during `fit`.

    Args:
        model: May be wrapped in `DistributedDataParallel`, which is then rebuilt after each cut.
        keep: The share of the cost that remains.
        resource: What the budget counts: "flops", "params", "activations", "latency", or a `Resource`.
        start_step: How many updates the weights have had, at least, when they are first cut.
        round_to: Pruned widths are multiples of this, which hardware runs faster.
        exclude: Globs on module paths. These modules keep their input and output widths.
        min_group_keep: The least share of its width that each group keeps.
        ignore_outputs: Globs on the paths of the model's outputs, for those that may change width.
        calibration_data: Batches for a method that calibrates. In a plain loop each is shaped as `example_input`,
            or is a pair of that and labels.
        distributed: Every process of the default group runs this pruner, and all make the same cuts.

    Attributes:
        analysis: The groups and their costs; None until a callback has seen its first step.
        history: `(optimizer step, share of the cost left)` after each cut.
    """

    model: nn.Module
    run: Run
    needs_data = False  # whether `choose` calls `calibrate`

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
        self.model, self.run = None, Run()  # type: ignore[assignment]
        self.reset()
        if model is not None:
            model = self._ddp.module if self._ddp else model
            ranks = Ranks.everyone() if distributed or self._ddp else Ranks()
            self.driver.attach(model, Run(ranks=ranks, progress=ranks.rank == 0))
            self.driver.adopt(trace(model, example_input, exclude=self.exclude, ignore_outputs=self.ignore_outputs))

    # What a method implements.

    def choose(self, step: int) -> Units | Repair | None:
        """The units that go after this optimizer step, or a `Repair` that has new weights too. Change nothing here."""
        raise NotImplementedError

    def is_due(self, step: int) -> bool:
        """Whether `choose` is to be asked after this step."""
        return step >= self.start_step or self.run.is_trial

    def is_met(self) -> bool:
        return self.budget.is_met(self.analysis)

    def check_run(self) -> None:
        """Raise if `self.run` is too short. Called before the model has been traced."""
        total = self.run.total_steps
        if total is not None and total <= self.start_step and not self.run.is_trial:
            raise ConfigError(
                f"The run has {total} optimizer steps, so with start_step={self.start_step} none would follow the "
                "cut. Train for longer, or lower it."
            )

    def prepare(self) -> None:
        """Called when the analysis is new, or a run takes it up again. Raises if the budget cannot be met."""
        choose_prunable_groups(self.analysis, self.budget)

    def reset(self) -> None:
        """Forget the model's groups and cuts. A method sets up its own state here."""
        self.analysis: Analysis = None  # type: ignore[assignment]
        self.history: list[tuple[int, float]] = []
        self.steps, self.driver = 0, Driver(self)

    def restore(self, state: Mapping[str, Any]) -> None:
        """Read what the method's own `state_dict` added. The state may also be another method's."""

    def after_event(self, step: int) -> None:
        """Called once what `choose` returned has been cut, even if that was nothing."""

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
            own = samples and math.ceil(samples / self.run.ranks.size)
            data = itertools.islice(spread(self.calibration_data, own, seed=self.steps), batches)
            programs = (Program.of(_inputs(batch, self.analysis.program, self.model)) for batch in data)
            calibration = Calibration(self.model, programs, samples, self.run.ranks)
        if self.analysis.is_steered and not self.history and isinstance(self, OneShotPruner):
            self._analyse_on(calibration)
        return calibration

    def _analyse_on(self, calibration: Calibration) -> None:
        """The example does not show what each expert costs, and may not reach them all."""
        batches = self.run.ranks.agree([[batch.program()] for batch in calibration])
        tracer = Tracer(excluded_paths(self.model, self.exclude), self.ignore_outputs)
        assert self.analysis.program is not None
        self.driver.adopt(analyse(analysis_copy(self.model), tracer, [self.analysis.program], batches=batches))

    def confirmed(self, allocate: Callable[[], np.ndarray]) -> np.ndarray:
        """The counts that `allocate` gives, once a measured resource has checked them and corrected its cost."""
        return self.driver.confirmed(allocate)

    # The plain loop.

    @property
    def plan(self) -> Plan:
        return Plan.of(self.model, self.analysis.input_shapes)

    @property
    def done(self) -> bool:
        return self.driver.is_done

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
        event = self.driver.decide(self.steps)
        with uninterrupted(), ExitStack() as stack:
            if self._ddp and not event.is_empty:
                stack.enter_context(rebuilding_ddp(self._ddp))
            cut = self.driver.apply(event, self.steps, optimizers)
        self.driver.warn_of_narrow_groups()
        return cut

    def state_dict(self) -> dict[str, Any]:
        """Plain data and tensors. With several ranks, call it on all of them."""
        if self.analysis is None:
            return {}
        progress = {"resource": self.budget.resource, "history": list(self.history), "steps": self.steps}
        analysis = to_state(self.analysis.storable())
        return {"version": VERSION, "analysis": analysis, "measurements": self.driver.measurements, **progress}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """In a plain loop, build the pruner on the model as `load_pruned` returns it, then call this."""
        check_version(state.get("version"), VERSION, f"The state of {type(self).__name__}")
        traced, self.analysis = self.analysis, from_state(state["analysis"])
        if traced:
            self.analysis.program = traced.program
        self.history, self.steps = [tuple(event) for event in state["history"]], state.get("steps", 0)
        self.driver.measurements = None
        measurements = state.get("measurements") if state.get("resource") == self.budget.resource else None
        if self.resource and measurements is not None and self.resource.can_reuse(measurements):
            self.driver.price(measurements)
        self.restore(state)
        self.driver.is_done = self.budget.resource in self.analysis.costs and self.is_met()
        if self.model is not None:
            self._check_model()
            self.driver.attach(self.model, self.run)

    def _check_model(self) -> None:
        shapes = {key: tensor.shape for key, tensor in self.model.state_dict().items()}
        for key, axes in self.analysis.graph.tensors.items():
            if key in shapes and any(shapes[key][axis] != len(self.analysis.left(x)) for axis, x in axes.items()):
                raise CheckpointError(
                    f"The pruner's state was saved with another shape of '{key}'. "
                    "Load the weights that were saved with it first, by `load_pruned`."
                )


class OneShotPruner(Pruner):
    """Base of the methods that calibrate on unlabelled data, and meet the budget in one cut.

    A callback asks such a pruner ahead of a step, not after one, so that it can cut the weights that the user gave.
    """

    needs_data = True
    samples: int  # how many `choose` calibrates on

    def prune(self, inputs: Iterable[Any], *optimizers: Optimizer, progress: bool = True) -> Plan:
        """Shrink the model in place, and these optimizers' state. After an error they are untouched.

        Args:
            inputs: Batches in the form of `example_input`, or pairs of those and labels. They may be sorted.
            optimizers: Any that already hold the model's parameters.
            progress: Show a progress bar.
        """
        if not self.done:
            given, self.calibration_data = self.calibration_data, inputs
            self.run.progress = progress and self.run.ranks.rank == 0
            try:
                self._cut_now(optimizers)
            finally:
                self.calibration_data = given
        return self.plan


def _inputs(batch: Any, example: Program | None, model: nn.Module) -> Any:
    """The part of a loader's batch that has the form of the example, without labels. Failing that, all of it."""
    if example is None:
        return batch
    args, kwargs = example.steps[0].args, example.steps[0].kwargs
    parts = list(items_of(batch).values())
    if kwargs:
        given = next(
            (each for each in (batch, *parts) if isinstance(each, Mapping) and kwargs.keys() <= each.keys()), None
        )
        if given is None:
            return batch
        taken = inspect.signature(model.forward).parameters.keys() - {"label", "labels", "target", "targets"}
        return {name: value for name, value in given.items() if name in kwargs or name in taken}

    def form(value: Any) -> tuple[bool, set[int]]:
        """Not the number of its tensors: a list of images may have any length."""
        return isinstance(value, Tensor), {tensor.ndim for _, tensor in addressed(value)}

    candidates = [
        (batch,),
        tuple(parts[: len(args)]),
        *((part,) for part in parts),
        *(tuple(items_of(part).values()) for part in parts[:1]),
    ]
    return next((each for each in candidates if list(map(form, each)) == list(map(form, args))), batch)
