"""Driving a pruner: attaching it to a model and a run, pricing its cost, and carrying out what it chooses."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn
from torch.optim import Optimizer

from prunekit.analysis import Analysis
from prunekit.errors import warn
from prunekit.pruning.calibration import Calibration, Repair
from prunekit.pruning.risky_groups import name_holding_outputs
from prunekit.surgery import apply_cut
from prunekit.surgery.cut import Cut
from prunekit.surgery.edits import Edits
from prunekit.utils.names import listing
from prunekit.utils.ranks import Ranks

if TYPE_CHECKING:
    from prunekit.pruning.pruner import Pruner

_MOST_CORRECTIONS = 8


@dataclass
class Run:
    """The training loop around a pruner. The defaults are a plain loop's, and a callback fills in its Trainer's.

    Attributes:
        total_steps: The optimizer step at which the run ends, if that is known.
        is_trial: Whether the run only tries the code out, so that a schedule should fit into it, however short.
        may_scale_loss: Whether a GradScaler may be at work, whose first steps overflow.
        progress: Whether this process shows progress bars.
        calibrate: Reads calibration samples from the loop's own data, given `samples=` or `batches=`.
        tapped: The paths of the modules whose tensors a distillation term compares with a teacher's.
        needs_keys: Why the model must keep the keys of its state_dict just now, if it must.
        runs_with: Whether the loop's own step still runs on a model with these edits.
    """

    first_step: int = 0
    total_steps: int | None = None
    ranks: Ranks = field(default_factory=Ranks)
    is_trial: bool = False
    may_scale_loss: bool = True
    progress: bool = False
    calibrate: Callable[..., Calibration] | None = None
    tapped: Collection[str] = ()
    needs_keys: Callable[[], str | None] | None = None
    runs_with: Callable[[Edits], bool] | None = None


class Driver:
    """What a callback or a plain loop does with a pruner. A method's own code needs none of it.

    Attributes:
        is_done: Whether the budget was met when it was last looked at.
        measurements: What a measured resource has found, if it has been asked.
    """

    def __init__(self, pruner: "Pruner") -> None:
        self.pruner = pruner
        self.is_done = False
        self.measurements: Any = None

    def attach(self, model: nn.Module, run: Run) -> None:
        pruner = self.pruner
        pruner.model, pruner.run = model, run
        if not self.is_done:
            pruner.check_run()
            if pruner.analysis is not None:
                self._prepare()

    def detach(self) -> None:
        self.pruner.remove_hooks()
        self.pruner.model, self.pruner.run = None, Run()  # type: ignore[assignment]

    def adopt(self, analysis: Analysis) -> None:
        """Give the pruner a new analysis of the model. After an error it has none."""
        if self.pruner.analysis is None and self.pruner.run.ranks.rank == 0:
            name_holding_outputs(analysis)
        self.pruner.analysis, self.measurements = analysis, None
        try:
            self._prepare()
        except BaseException:
            self.pruner.analysis = None  # type: ignore[assignment]
            raise

    def _prepare(self) -> None:
        pruner, measurements = self.pruner, self.measurements
        if pruner.resource:
            if measurements is None:
                options = {"progress": pruner.run.progress, "budget": pruner.budget}
                measurements = pruner.run.ranks.from_first(
                    pruner.resource.measure, pruner.model, pruner.analysis, **options
                )
            self.price(measurements)
        pruner.prepare()
        self.is_done = pruner.is_met()

    def price(self, measurements: Any) -> None:
        """Set the cost of the pruner's resource by these measurements."""
        resource, analysis = self.pruner.resource, self.pruner.analysis
        assert resource is not None
        self.measurements = measurements
        cost = resource.cost_function(analysis, measurements)
        analysis.costs[resource.name] = cost if resource.prices_sites else lambda counts, *_: cost(counts)

    def confirmed(self, allocate: Callable[[], np.ndarray]) -> np.ndarray:
        pruner, counts = self.pruner, allocate()
        for _ in range(_MOST_CORRECTIONS):
            if pruner.resource is None or not pruner.budget.is_met(pruner.analysis, counts):
                break
            arguments = pruner.model, pruner.analysis, self.measurements, counts, pruner.budget.keep
            if (better := pruner.run.ranks.from_first(pruner.resource.correct, *arguments)) is None:
                break
            self.price(better)
            counts = allocate()
        return counts

    def decide(self, step: int) -> Repair:
        """The slow half of an event, which leaves everything as it was."""
        self.pruner.remove_hooks()
        chosen = self.pruner.choose(step)
        return chosen if isinstance(chosen, Repair) else Repair(np.array([] if chosen is None else chosen, int), {})

    def apply(
        self, event: Repair, step: int, optimizers: Iterable[Optimizer] = (), averages: Sequence[nn.Module] = ()
    ) -> Cut | None:
        """The quick half: cut and refit the model, and the `averages` of its weights. Call it `uninterrupted`."""
        pruner, cut = self.pruner, None
        if not event.is_empty:
            cut = pruner.analysis.remove(pruner.model, event.units, optimizers, event.levels)
            for average in averages:
                apply_cut(average, cut)
            event.write(pruner.model, averages)
            pruner.history.append((step, pruner.share()))
        self.is_done = pruner.is_met()  # even with no cut, if a measured cost has been corrected
        pruner.after_event(step)
        return cut

    def warn_of_narrow_groups(self) -> None:
        """A group that the data hardly exercised may have lost what other data needs."""
        analysis = self.pruner.analysis
        shares = zip(analysis.groups, analysis.counts() / analysis.full_counts(), strict=True)
        narrow = [f"'{group.name}' keeps {share:.0%}" for group, share in shares if share < 0.1]
        if narrow and self.is_done and self.pruner.run.ranks.rank == 0:
            warn(
                f"Some groups have lost over 90% of their channels: {listing(narrow)}. If the data did not exercise "
                "them, protect them with min_group_keep=0.25, or with exclude."
            )
