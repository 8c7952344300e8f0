"""`prunekit report`: compare a pruned checkpoint with the dense model, in one HTML page."""

import argparse
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from prunekit.analysis import Analysis, analyse
from prunekit.analysis.state import from_state
from prunekit.checkpoint import load_pruned, read_checkpoint
from prunekit.checkpoint.plan import Plan
from prunekit.checkpoint.versions import VERSION, check_version
from prunekit.commands import Parser
from prunekit.commands.shared.arguments import check_not_an_input
from prunekit.commands.shared.loading import (
    Loaded,
    add_model_options,
    add_shape_option,
    check_page_name,
    load,
    noise_for,
    watch_first_step,
)
from prunekit.errors import CheckpointError, ConfigError, DataError, is_misconfiguration, warn
from prunekit.graph import Tracer
from prunekit.program import Program
from prunekit.report import Report, compare, save
from prunekit.report.groups import frozen_among, layer_limits
from prunekit.report.history import History, scalar_metrics
from prunekit.report.measuring import one_sample
from prunekit.report.record import Point, Stage
from prunekit.report.table import totals
from prunekit.report.verdict import Verdict
from prunekit.tasks.base import ReadyTask
from prunekit.utils.failures import raise_machine_failure
from prunekit.utils.files import file_name
from prunekit.utils.forwards import has_forward
from prunekit.utils.log import show
from prunekit.utils.model_copies import scratch_copy, working_copy


def main(argv: Sequence[str]) -> None:
    options, overrides = _parse(argv)
    loaded = load(options.config, options.ckpt_path, overrides)
    check_not_an_input(options.output, [*loaded.inputs, options.dense or "", *options.snapshots])
    dense = _dense(loaded, options.dense) if options.dense else None
    program = _program(loaded, options.input_shape)
    report = compare(loaded.module, program, latency=True)
    history, analysis = _recorded(loaded, options.ckpt_path, report.kept())
    analysis = analysis or analyse(working_copy(loaded.module), Tracer(), [program])
    report.frozen, history.limits = frozen_among(analysis.groups), history.limits or layer_limits(analysis, None)
    if options.split != "none":
        report.pruned.metrics = _metrics(loaded, options.split)
    if report.pruned.metrics:
        report.dense.metrics = _metrics(dense, options.split) if dense else {}
        for path in options.snapshots:
            snapshot = _with_weights(loaded, path)
            share = compare(snapshot.module, program).kept()
            report.snapshots.append(Stage(str(file_name(path)), share, _metrics(snapshot, options.split)))
    history.add_to(report)
    if report.dense_step is not None and not _is_scored_as_in_the_run(report):
        report.dense.metrics, report.dense_step = {}, None
    if report.pruned.metrics and not report.dense.metrics:
        warn("The dense model's metrics need its weights: give --dense FILE.")
    json_path = save(report, options.output)
    parts = [totals(report), report.verdict, f"Wrote {options.output} and {json_path}."]
    show("\n\n".join(str(part) for part in parts if part))


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = Parser("report", "Compare a pruned checkpoint with the dense model, in one HTML page and as JSON.")
    add_model_options(parser)
    parser.add_argument("--dense", metavar="FILE", help="the dense checkpoint, for the dense model's metrics")
    parser.add_argument("--snapshots", nargs="+", default=[], metavar="FILE", help="other checkpoints to score")
    parser.add_argument("-o", "--output", default="report.html", help="default: report.html")
    parser.add_argument("--split", choices=("val", "test", "none"), default="val", help="to score on; default: val")
    add_shape_option(parser)
    options, overrides = parser.parse_known_args(argv)
    if not options.ckpt_path:
        raise ConfigError("There is nothing to report on. Give the pruned checkpoint as --ckpt_path FILE.")
    check_page_name(options.output)
    if options.split == "none" and (options.dense or options.snapshots):
        option = "--dense" if options.dense else "--snapshots"
        raise ConfigError(f"{option} is only used for scoring, which --split none turns off. Drop one of them.")
    return options, overrides


def _program(loaded: Loaded, input_shape: list[str] | None) -> Program:
    if has_forward(loaded.module):
        programs = [Program.of(noise_for(loaded.module, input_shape) if input_shape else loaded.example_input())]
    else:
        programs = watch_first_step(loaded, [], input_shape).cost_programs()
    return one_sample(loaded.module, programs, loaded.plan.input_shapes if loaded.plan and not input_shape else [])


def _dense(loaded: Loaded, path: str) -> Loaded:
    dense = _with_weights(loaded, path)
    plan = Plan.of(dense.module)
    if not plan.is_empty or not plan.from_dense:
        raise CheckpointError(f"--dense {path} is itself pruned. Give the checkpoint from before any pruning.")
    return dense


def _with_weights(loaded: Loaded, path: str) -> Loaded:
    """The same module and data, so that all are scored on the same images."""
    module = scratch_copy(loaded.module)
    if isinstance(module, ReadyTask):
        classes = module.classes
        module.adopt(read_checkpoint(path, weights_only=loaded.weights_only), path)
        if classes and module.classes != classes:
            raise CheckpointError(
                f"{path} was trained on other classes. Give a checkpoint of the model that was pruned."
            )
    return replace(loaded, module=load_pruned(module, path, weights_only=loaded.weights_only))


def _metrics(loaded: Loaded, split: str) -> dict[str, float]:
    try:
        return scalar_metrics(loaded.evaluate(split))
    except Exception as error:
        if not isinstance(error, DataError) and not is_misconfiguration(error):
            raise
        warn(f"The report has no metrics. {error}")
        return {}


def _is_scored_as_in_the_run(report: Report) -> bool:
    """Whether the run's score of the dense model can stand beside today's of the pruned one: the data may differ."""
    today, then = report.pruned.metrics, report.timeline[-1].metrics if report.timeline else {}
    repeats = (math.isclose(today[name], then[name], rel_tol=0.01, abs_tol=1e-4) for name in today.keys() & then.keys())
    return not today.keys().isdisjoint(report.dense.metrics) and all(repeats)


def _recorded(loaded: Loaded, path: str, flops_kept: float) -> tuple[History, Analysis | None]:
    """The course of the run and its groups, as far as its callbacks left them in the checkpoint."""
    checkpoint = read_checkpoint(path, weights_only=loaded.weights_only)
    history, analysis, verdict = History(), None, None
    try:
        states: Mapping[str, Any] = checkpoint.get("callbacks") or {}
        for state in states.values():
            if "analysis" in state and "history" in state:
                analysis, verdict = from_state(state["analysis"]), state.get("scoreboard", {}).get("verdict")
                if state["history"] and state.get("resource") == "flops":
                    start = flops_kept / state["history"][-1][1]  # below 1 if the run began with a pruned model
                    history = History([Point(step, start * share) for step, share in [(0, 1.0), *state["history"]]])
        if state := states.get("FLOPsReportCallback"):
            check_version(state.get("version"), VERSION, f"The report in {path}")
        history = History.from_dict(state or history.to_dict())  # which checks the values
        if verdict and verdict["params"]:  # it has them from the first cut on
            history.verdict = history.verdict or Verdict(**verdict)
            str(history.verdict)  # which fails here, and not on the page, if a value is damaged
        if history.timeline and (last := int(checkpoint.get("global_step", 0))) > history.timeline[-1].step:
            history.timeline.append(Point(last, history.timeline[-1].flops_kept))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise_machine_failure(error)
        raise CheckpointError(f"The callbacks' state in {path} is damaged ({error!r}). Save it again.") from error
    return history, analysis
