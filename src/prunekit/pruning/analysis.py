"""Everything that a pruner needs to know about a model: its proven groups, their costs, and what is left of them."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer

from prunekit.cost.counting import measure
from prunekit.cost.widths import CostModel, cost_models
from prunekit.cut import Cut
from prunekit.errors import TraceError
from prunekit.graph import Graph, Group, Tracer, resolve
from prunekit.graph.groups import Units
from prunekit.graph.resolve import unseen_modules
from prunekit.graph.tracer import OUTPUT, Watch
from prunekit.options import excluded_paths
from prunekit.program import Program
from prunekit.quiet import quietly
from prunekit.rehearsal import Route, rehearse
from prunekit.samples import per_sample
from prunekit.scratch import set_path, working_copy
from prunekit.surgery import shrink

_RANDOM_PASSES = 6


@dataclass
class Analysis:
    graph: Graph
    costs: dict[str, CostModel]  # by resource
    input_shapes: list[list[int]]
    alive: np.ndarray

    @property
    def groups(self) -> list[Group]:
        return self.graph.groups

    def counts(self) -> np.ndarray:
        """How many units each group has today."""
        return self.graph.counts(self.alive)

    def share(self, resource: str, counts: np.ndarray | None = None) -> float:
        """The cost at these counts, or today's, as a fraction of the cost when traced."""
        dense = self._dense[resource]
        return self.costs[resource](self.counts() if counts is None else counts) / dense if dense else 1.0

    @cached_property
    def _dense(self) -> dict[str, float]:
        return {resource: cost(self.graph.counts(self.graph.all_alive())) for resource, cost in self.costs.items()}

    def left(self, units: Units) -> Units:
        """The unit of each position that an axis still has."""
        return units[self.alive[units]]

    def remove(self, model: nn.Module, units: Units, optimizers: Iterable[Optimizer] = ()) -> Cut:
        """Cut these units out of the model and the optimizers' state."""
        alive = self.alive.copy()
        alive[units] = False
        cut = self.graph.cut(self.alive, alive)
        shrink(model, cut.kept, optimizers)
        self.alive = alive
        return cut


def trace(model: nn.Module, example_input: Any, *, exclude: Iterable[str] = ()) -> Analysis:
    """Find the model's channel groups, and rehearse cutting them. The model and the RNGs are left as they were.

    >>> net = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
    >>> [(group.name, group.width, group.frozen_because) for group in trace(net, torch.zeros(1, 4)).groups]
    [('0', 16, None), ('2', 2, 'reaches an output of the model')]
    """
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise TraceError("The model has lazy layers whose sizes are not set yet. Run one forward pass first.")
    return analyse(working_copy(model), Tracer(excluded_paths(model, exclude)), [Program.of(example_input)])


def analyse(copy: nn.Module, tracer: Tracer, for_cost: Sequence[Program], watched: Sequence[Route] = ()) -> Analysis:
    """Analyse a working copy, and spoil its values. Cost is measured on the first of `for_cost` that runs.

    `watched` are real steps that `tracer` has already followed.
    """
    dense, program, training = measure(copy, for_cost)
    measured = _follow(tracer, copy, Route(program, training))
    paths = [Route(program, training, layers=frozenset(call.layer for call in measured.calls))]
    seen = {(training, tuple(call.layer for call in measured.calls))}

    def add(path: Route) -> None:
        # A path may need what was not given, as a detector's training path needs targets.
        with contextlib.suppress(Exception):
            route = (path.training, tuple(call.layer for call in _follow(tracer, copy, path).calls))
            if route not in seen:
                seen.add(route)
                paths.append(path._replace(layers=frozenset(route[1])))

    for real in watched:
        for mode in dict.fromkeys((real.training, False)):
            if repeatable := _smallest_that_runs(copy, real.program, mode):
                add(Route(repeatable, mode))
    if not watched:
        add(Route(program, True))
    for trained in [path for path in paths if path.training][:1]:
        for seed in range(1, _RANDOM_PASSES):
            if unseen_modules(tracer, copy):  # they may sit on a branch that is taken at random
                add(trained._replace(seed=seed))

    graph = resolve(tracer, copy)
    rehearse(copy, graph, paths)
    costs = cost_models(graph, copy, measured.calls, program.samples, dense)
    return Analysis(graph, costs, program.input_shapes(), graph.all_alive())


def _follow(tracer: Tracer, copy: nn.Module, path: Route) -> Watch:
    set_path(copy, training=path.training)
    with quietly(path.seed), tracer.watch(copy, samples=path.program.samples) as watch:
        watch.freeze(path.program.run(copy), OUTPUT)
    tracer.keep_boundaries(watch)
    return watch


def _smallest_that_runs(copy: nn.Module, whole: Program, training: bool) -> Program | None:
    set_path(copy, training=training)
    with quietly():
        for program in per_sample(whole, copy):
            with contextlib.suppress(Exception):
                program.run(copy)
                return program
    return None
