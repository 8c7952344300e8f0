"""`prunekit report`: compare a pruned checkpoint with the dense model, in one HTML page."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from prunekit.analysis import analyse
from prunekit.analysis.state import from_state
from prunekit.checkpoint import load_pruned, read_checkpoint
from prunekit.checkpoint.plan import Plan
from prunekit.checkpoint.versions import VERSION, check_version
from prunekit.commands import Parser
from prunekit.commands.loading import Loaded, add_model_options, load
from prunekit.commands.running import add_shape_option, noise_for, watch_first_step
from prunekit.errors import CheckpointError, ConfigError, DataError, is_misconfiguration, warn
from prunekit.graph import Tracer
from prunekit.graph.program import Program
from prunekit.report import compare, save
from prunekit.report.measuring import one_sample
from prunekit.report.record import Frozen, Point, frozen_among, scalar_metrics
from prunekit.report.table import totals
from prunekit.tasks.base import ReadyTask
from prunekit.utils.forwards import has_forward
from prunekit.utils.model_copies import scratch_copy, working_copy


def main(argv: Sequence[str]) -> None:
    parser = Parser("report", "Compare a pruned checkpoint with the dense model, in one HTML page and as JSON.")
    add_model_options(parser)
    parser.add_argument("--dense", metavar="FILE", help="the dense checkpoint, for the dense model's metrics")
    parser.add_argument("-o", "--output", type=Path, default=Path("report.html"), help="default: report.html")
    parser.add_argument("--split", choices=("val", "test", "none"), default="val", help="to score on; default: val")
    add_shape_option(parser)
    options, overrides = parser.parse_known_args(argv)
    if not options.ckpt_path:
        raise ConfigError("There is nothing to report on. Give the pruned checkpoint as --ckpt_path FILE.")
    if options.output.suffix.lower() not in (".html", ".htm") or options.output.is_dir():
        raise ConfigError(f"--output {options.output} must name an .html file.")
    if options.dense and options.split == "none":
        raise ConfigError("--dense is only used for scoring, which --split none turns off. Drop one of them.")

    loaded = load(options.config, options.ckpt_path, overrides)
    dense = _with_dense_weights(loaded, options.dense) if options.dense else None
    if has_forward(loaded.module):
        example = noise_for(loaded.module, options.input_shape) if options.input_shape else loaded.example_input()
        programs = [Program.of(example)]
    else:
        programs = watch_first_step(loaded, [], options.input_shape).cost_programs()
    budget_shapes = loaded.plan.input_shapes if loaded.plan and not options.input_shape else []
    program = one_sample(loaded.module, programs, budget_shapes)
    report = compare(loaded.module, program, latency=True)
    report.timeline, frozen = _recorded(options.ckpt_path, report.kept())
    report.frozen = (
        frozen_among(analyse(working_copy(loaded.module), Tracer(), [program]).groups) if frozen is None else frozen
    )
    if options.split != "none":
        report.pruned.metrics = _metrics(loaded, options.split)
        if dense and report.pruned.metrics:
            report.dense.metrics = _metrics(dense, options.split)
        elif report.kept("params") == 1:
            report.dense.metrics = report.pruned.metrics
        elif report.pruned.metrics:
            warn("The dense model's metrics need its weights: give --dense FILE.")
    save(report, options.output)
    print(f"{totals(report)}\n\nWrote {options.output} and {options.output.with_suffix('.json')}.")


def _with_dense_weights(loaded: Loaded, path: str) -> Loaded:
    """The same module and data, so that both are scored on the same images."""
    module = scratch_copy(loaded.module)
    if isinstance(module, ReadyTask):
        classes = module.classes
        module.adopt(read_checkpoint(path), path)
        if classes and module.classes != classes:
            raise CheckpointError(f"{path} was trained on other classes. Give the checkpoint that was pruned.")
    plan = Plan.of(load_pruned(module, path))
    if plan.kept or not plan.from_dense:
        raise CheckpointError(f"--dense {path} is itself pruned. Give the checkpoint from before any pruning.")
    return replace(loaded, module=module)


def _metrics(loaded: Loaded, split: str) -> dict[str, float]:
    try:
        return scalar_metrics(loaded.evaluate(split))
    except Exception as error:
        if not isinstance(error, DataError) and not is_misconfiguration(error):
            raise
        warn(f"The report has no metrics. {error}")
        return {}


def _recorded(path: str, flops_kept: float) -> tuple[list[Point], list[Frozen] | None]:
    """The course of the run and its frozen groups, as far as its callbacks left them in the checkpoint."""
    checkpoint = read_checkpoint(path)
    timeline, frozen = [], None
    try:
        states: Mapping[str, Any] = checkpoint.get("callbacks") or {}
        for state in states.values():
            if "analysis" in state and "history" in state:
                frozen = frozen_among(from_state(state["analysis"]).groups)
                if state["history"] and state.get("resource") == "flops":
                    start = flops_kept / state["history"][-1][1]  # below 1 if the run began with a pruned model
                    timeline = [Point(step, start * share) for step, share in [(0, 1.0), *state["history"]]]
        if state := states.get("FLOPsReportCallback"):
            check_version(state.get("version"), VERSION, f"The report in {path}")
            timeline = [Point(**point) for point in state["timeline"]]
        timeline = [Point(int(p.step), float(p.flops_kept), scalar_metrics(p.metrics)) for p in timeline]
        if not all(math.isfinite(point.flops_kept) for point in timeline):
            raise ValueError("a share of the FLOPs is not finite")
        if timeline and (last := int(checkpoint.get("global_step", 0))) > timeline[-1].step:
            timeline.append(Point(last, timeline[-1].flops_kept))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise CheckpointError(f"The callbacks' state in {path} is damaged ({error!r}). Save it again.") from error
    return timeline, frozen
