"""Whether pruning was worth it: the three figures that a report opens with, and the metric of each stage."""

import math
from collections.abc import Collection
from typing import NamedTuple

from prunekit.report.numbers import score, short
from prunekit.report.record import Report, Stage


class Headline(NamedTuple):
    label: str
    figure: str
    detail: str


def headlines(report: Report, arrow: str) -> list[Headline]:
    """Speed, metric and size."""
    before, after = (short(side.weight_bytes, "B") for side in (report.dense, report.pruned))
    size = f"{before} {arrow} {after}", f"{report.kept('params'):.1%} of the parameters"
    return [_speed(report, arrow), _metric(report, arrow), Headline("Size", *size)]


def _speed(report: Report, arrow: str) -> Headline:
    dense, pruned, flops = report.dense.latency_ms, report.pruned.latency_ms, f"{report.kept():.1%} of the FLOPs"
    if not (dense and pruned):
        return Headline("Speed", flops, "not timed: set latency=True, or run prunekit report")
    unsure = ", within the timing's noise" if pruned[1] <= dense[2] and dense[1] <= pruned[2] else ""
    detail = f"{dense[0]:.2f} {arrow} {pruned[0]:.2f} ms{unsure}; {flops}"
    return Headline("Speed", f"{dense[0] / pruned[0]:.2f}x as fast", detail)


def _metric(report: Report, arrow: str) -> Headline:
    dense, pruned = report.dense.metrics, report.pruned.metrics
    name = main_metric(report, [name for name in pruned if name in dense] or pruned)
    if name is None:
        return Headline("Metric", "not scored", "the final model was not evaluated")
    if name not in dense:
        return Headline(f"Metric: {name}", score(pruned[name]), "for the dense model's, run prunekit report --dense")
    change = f"{score(pruned[name] - dense[name], like=dense[name], sign='+')} from the dense model's"
    return Headline(f"Metric: {name}", f"{score(dense[name])} {arrow} {score(pruned[name])}", change)


def main_metric(report: Report, names: Collection[str]) -> str | None:
    """The one that the run monitored, or else the first that is not a loss."""
    return min(names, key=lambda name: (name != report.monitor, "loss" in name.lower()), default=None)


def stages(report: Report) -> list[Stage]:
    """Each cost at which the model was scored, dearest first, with its last scores there."""
    found = [Stage(f"step {point.step:,}", point.flops_kept, point.metrics) for point in report.timeline]
    found += [*report.snapshots, Stage("dense", 1.0, report.dense.metrics)]
    found.append(Stage("final", report.kept(), report.pruned.metrics))
    merged: list[Stage] = []
    for stage in sorted((stage for stage in found if stage.metrics), key=lambda stage: -round(stage.flops_kept, 6)):
        if merged and math.isclose(merged[-1].flops_kept, stage.flops_kept, abs_tol=1e-6):
            earlier = merged.pop().metrics
            stage = Stage(stage.name, stage.flops_kept, stage.metrics | earlier | stage.metrics)
        merged.append(stage)
    return merged


def run_notes(report: Report) -> str:
    """What the comparison of metrics leaves out."""
    last = report.timeline[-1] if report.timeline else None
    if last and last.restored_from is not None:
        return f"The run went further, and then put back the model of step {last.restored_from:,}."
    if last and report.dense_step is not None and last.step > report.dense_step and report.pruned.metrics:
        return (
            f"The dense model was scored at step {report.dense_step:,}. The pruned one has had "
            f"{last.step - report.dense_step:,} more steps of training, which might have helped the dense one too."
        )
    return ""
