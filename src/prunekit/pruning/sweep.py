"""Several sizes of one model from one measurement, to choose among."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import nn

from prunekit.checkpoint.plan import Plan
from prunekit.cost.counting import measure
from prunekit.cost.timing import describe, time_in_turns
from prunekit.errors import ConfigError
from prunekit.graph.samples import whole_batches
from prunekit.program import Program
from prunekit.pruning.auto import method
from prunekit.pruning.auto.pruner import AutoPruner
from prunekit.utils.isolation import isolated
from prunekit.utils.model_copies import scratch_copy
from prunekit.utils.options import check_fraction, plain_number
from prunekit.utils.progress import Progress

_TIMING_ROUNDS = 10


@dataclass
class Candidate:
    """The model at one budget.

    Attributes:
        keep: The budget.
        model: A pruned and refitted copy.
        flops, params: For one sample, as `count` gives them.
        seconds: The median time of one call on `example_input`, in torch, on the model's device.
        moved, agreement: As `AutoPruner`'s.
    """

    keep: float
    model: nn.Module = field(repr=False)
    plan: Plan = field(repr=False)
    flops: int
    params: int
    seconds: float
    moved: float | None
    agreement: float | None


class Sweep(list[Candidate]):
    """The candidates, in the order of their budgets as they were given. It prints as a table.

    Attributes:
        dense: The same figures for the model that was given.
        timed_on: The device, in words.
    """

    def __init__(self, candidates: Iterable[Candidate], dense: Candidate, timed_on: str) -> None:
        super().__init__(candidates)
        self.dense, self.timed_on = dense, timed_on

    def __repr__(self) -> str:
        rows = [("keep", "FLOPs", "parameters", "time", "speed-up", "agreement", "moved")]
        rows += [self._cells("dense", self.dense), *(self._cells(f"{each.keep:g}", each) for each in self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        return "\n".join([*lines, f"Timed on example_input ({self.timed_on}), and compared on held-out samples."])

    def _cells(self, name: str, each: Candidate) -> tuple[str, str, str, str, str, str, str]:
        agreement, moved = ("-" if share is None else f"{share:.1%}" for share in (each.agreement, each.moved))
        flops, params = f"{each.flops / self.dense.flops:.1%}", f"{each.params:,}"
        time, speed_up = f"{1000 * each.seconds:,.2f} ms", f"{self.dense.seconds / each.seconds:.2f}x"
        return name, flops, params, time, speed_up, agreement, moved


def sweep(
    model: nn.Module,
    example_input: Any,
    data: Iterable[Any],
    keeps: Sequence[float] = (0.75, 0.5, 0.25),
    **options: Any,
) -> Sweep:
    """Prune copies of `model` to each of the budgets `keeps`, and time them. The model is not changed.

    The groups are measured once, so this takes less time than a `prune` for each. The options are those of `prune`.

    >>> import torch
    >>> net = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
    >>> [each.model[2].in_features for each in sweep(net, torch.zeros(1, 4), [torch.randn(128, 4)])]
    [24, 16, 8]
    """
    keeps = _checked(keeps, data, options)
    pruner = AutoPruner(model, example_input, keep=min(keeps), calibration_data=data, **options)
    return sweep_with(pruner, Program.of(example_input), keeps)


def sweep_with(pruner: AutoPruner, program: Program, keeps: Sequence[float]) -> Sweep:
    """`sweep`, for a pruner that has its analysis and the least of `keeps` as its budget. `program` is timed."""
    models, figures = [pruner.model], list[tuple[float | None, float | None]]([(None, None)])
    with pruner.calibrate(samples=pruner.samples) as calibration, Progress(pruner.run.progress) as progress:
        analysis = pruner.analysis
        measured = method.measure(analysis, calibration, pruner.allowed_budget().furthest(analysis), progress, keeps)
        for keep in keeps:
            pruner.budget = replace(pruner.budget, keep=keep)
            pruner.prepare()  # a milder budget holds more groups back
            repair = pruner.best_cut(measured, pruner.allowed_budget(), progress)
            models.append(scratch_copy(pruner.model))
            replace(analysis).remove(models[-1], repair.units, levels=repair.levels)
            repair.write(models[-1])
            figures.append((repair.moved, repair.agreement))

    runs, costs = {}, []
    for position, each in enumerate(models):
        copy = scratch_copy(each, share_parameters=True)
        counted = whole_batches([program], copy) if analysis.is_steered else [program]
        costs.append(measure(copy, counted)[0])  # which leaves it in the mode in which it runs
        runs[str(position)] = functools.partial(program.run, copy)
    with isolated():
        seconds = time_in_turns(runs, calibration.device, rounds=_TIMING_ROUNDS).values()
    dense, *candidates = (
        Candidate(
            keep, each, Plan.of(each, analysis.input_shapes), cost.flops, cost.params, float(np.median(own)), *pair
        )
        for keep, each, cost, own, pair in zip([1.0, *keeps], models, costs, seconds, figures, strict=True)
    )
    return Sweep(candidates, dense, describe(calibration.device))


def _checked(keeps: Any, data: Any, options: dict[str, Any]) -> list[float]:
    if "keep" in options or not isinstance(keeps, Iterable) or not (keeps := list(keeps)):
        raise ConfigError("A sweep takes one or more budgets, as in keeps=(0.75, 0.5, 0.25).")
    if data is None or options.pop("importance", None) is not None:
        raise ConfigError("A sweep measures the channels itself. Give it data, and no importance.")
    for keep in keeps:
        check_fraction("keeps", keep)
    return [plain_number(keep) for keep in keeps]
