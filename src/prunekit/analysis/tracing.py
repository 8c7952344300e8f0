"""Building an analysis: tracing a model on each of its routes, rehearsing the groups, and pricing them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch import nn

from prunekit.analysis.analysis import Analysis
from prunekit.analysis.rehearsal import Route, proven_graph
from prunekit.cost.counting import Cost, measure
from prunekit.cost.widths import cost_models
from prunekit.errors import TraceError
from prunekit.graph import Tracer
from prunekit.graph.pass_state import CallCost
from prunekit.graph.quantization import check_not_quantized
from prunekit.graph.resolve import unseen_modules
from prunekit.graph.samples import per_sample, whole_batches
from prunekit.graph.structure import describe
from prunekit.graph.tracer import Watch
from prunekit.program import Program
from prunekit.utils.failures import suppress_model_errors
from prunekit.utils.isolation import isolated
from prunekit.utils.model_copies import analysis_copy, set_mode
from prunekit.utils.options import as_patterns, excluded_paths

_RANDOM_PASSES = 6


def trace(
    model: nn.Module, example_input: Any, *, exclude: Iterable[str] = (), ignore_outputs: Iterable[str] = ()
) -> Analysis:
    """Find the model's channel groups, and rehearse cutting them. The model and the RNGs are left as they were.

    >>> net = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
    >>> [(group.name, group.width, group.frozen_because) for group in trace(net, torch.zeros(1, 4)).groups]
    [('0', 16, None), ('2', 2, 'reaches an output of the model')]
    """
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise TraceError("The model has lazy layers whose sizes are not set yet. Run one forward pass first.")
    tracer = Tracer(excluded_paths(model, exclude), as_patterns("ignore_outputs", ignore_outputs))
    return analyse(analysis_copy(model), tracer, [Program.of(example_input)])


def analyse(
    copy: nn.Module,
    tracer: Tracer,
    for_cost: Sequence[Program],
    watched: Sequence[Route] = (),
    batches: Iterable[Sequence[Program]] | None = None,
) -> Analysis:
    """Analyse a working copy, and spoil its values. Cost is measured on the first of `for_cost` that runs.

    Args:
        watched: Real steps that `tracer` has already followed.
        batches: Each as `for_cost`, and by default that alone. The cost of a model that routes is their mean.
    """
    check_not_quantized(copy, tracer.excluded)
    dense, program, training = measure(copy, for_cost)
    measured = _follow(tracer, copy, Route(program, training))
    paths = [Route(program, training, layers=frozenset(call.layer for call in measured.calls), cache=measured.cache)]
    seen = {(training, tuple(call.layer for call in measured.calls))}

    def add(path: Route) -> None:
        # A path may need what was not given, as a detector's training path needs targets.
        with suppress_model_errors():
            watch = _follow(tracer, copy, path)
            route = (path.training, tuple(call.layer for call in watch.calls))
            if route not in seen:
                seen.add(route)
                paths.append(path._replace(layers=frozenset(route[1]), cache=watch.cache))

    for real in watched:
        for mode in dict.fromkeys((real.training, False)):
            if repeatable := _smallest_that_runs(copy, real.program, mode):
                add(Route(repeatable, mode, ignore_outputs=real.ignore_outputs))
    if not watched:
        add(Route(program, True))
    for trained in [path for path in paths if path.training][:1]:
        for seed in range(1, _RANDOM_PASSES):
            if unseen_modules(tracer, copy):  # they may sit on a branch that is taken at random
                add(trained._replace(seed=seed))

    tracer.outputs.check()
    set_mode(copy, training=training)
    with isolated():
        structure = describe(copy, program)
    calls, samples = measured.calls, program.samples
    if structure.is_steered:
        dense, calls, samples = _follow_batches(tracer, copy, [for_cost] if batches is None else batches, paths)
    graph = proven_graph(
        copy, tracer, [path._replace(ignore_outputs=path.ignore_outputs or tracer.outputs.globs) for path in paths]
    )
    graph.structure = structure
    costs = cost_models(graph, copy, calls, samples, dense)
    return Analysis(graph, costs, program.input_shapes(), graph.all_alive(), program=program, routes=paths)


def _follow_batches(
    tracer: Tracer, copy: nn.Module, batches: Iterable[Sequence[Program]], paths: list[Route]
) -> tuple[Cost, list[CallCost], int]:
    """The mean cost, all the calls and their samples. A batch that reaches a new expert joins the `paths`."""
    calls, sums, samples = list[CallCost](), np.zeros(3), 0
    for programs in batches:
        cost, program, training = measure(copy, whole_batches(programs, copy))
        watch = _follow(tracer, copy, Route(program, training))
        if (layers := frozenset(call.layer for call in watch.calls if call.macs)) - {c.layer for c in calls if c.macs}:
            paths.append(Route(program, training, layers=layers, cache=watch.cache))
        calls += watch.calls
        sums += program.samples * np.array([cost.macs, cost.params, cost.activations])
        samples += program.samples
    return Cost(*(sums / samples).round().astype(int).tolist()), calls, samples


def _follow(tracer: Tracer, copy: nn.Module, path: Route) -> Watch:
    set_mode(copy, training=path.training)
    with isolated(path.seed), tracer.watch(copy, samples=path.program.samples) as watch:
        result = path.program.run(copy)
        watch.cache = frozenset(watch.attended.cached_in(result))
        watch.freeze_outputs(None if path.ignore_outputs else result)
    tracer.keep_boundaries(watch)
    return watch


def _smallest_that_runs(copy: nn.Module, whole: Program, training: bool) -> Program | None:
    set_mode(copy, training=training)
    with isolated():
        for program in per_sample(whole, copy):
            with suppress_model_errors():
                program.run(copy)
                return program
    return None
