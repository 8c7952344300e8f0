"""The course of a run, as a report needs it and a checkpoint stores it."""

import math
import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from prunekit.report.record import Point, Report
from prunekit.report.verdict import Verdict

_NOT_A_SCORE = re.compile(r"^train|(^|[-_/ ])(lr|learning[-_ ]rate)($|[-_/ ])")


def scalar_metrics(logged: Mapping[str, Any], monitor: str | None = None) -> dict[str, float]:
    """The scores among what a module logged: finite numbers, but not training's, a learning rate or a duplicate."""
    numbers = {name: float(value) for name, value in logged.items() if torch.as_tensor(value).numel() == 1}
    # `log(on_step=True, on_epoch=True)` gives three keys for one metric.
    repeats = {f"{name}_{when}" for name in numbers for when in ("step", "epoch")}
    return {
        name: value
        for name, value in numbers.items()
        if math.isfinite(value) and (name == monitor or (name not in repeats and not _NOT_A_SCORE.search(name)))
    }


@dataclass
class History:
    """The cuts and evaluations of one module.

    Attributes:
        baseline: The dense model's validation before training, which is not one of the run's own evaluations.
        limits: For each layer that cannot be cut any further, `LayerRow.limit`.
        monitor: The metric that the run selects models by.
    """

    timeline: list[Point] = field(default_factory=list)
    baseline: Point | None = None
    limits: dict[str, str] = field(default_factory=dict)
    monitor: str | None = None
    verdict: Verdict | None = None

    def mark(self, step: int, flops_kept: float, metrics: Mapping[str, float] = {}) -> None:
        """Add a point, or add the metrics to the last one if the model has not changed since."""
        last = self.timeline[-1] if self.timeline else None
        if last and last.step >= step and math.isclose(last.flops_kept, flops_kept, rel_tol=1e-6):
            last.metrics.update(metrics)
        else:
            self.timeline.append(Point(max(step, last.step if last else 0), flops_kept, dict(metrics)))

    def mark_restore(self, step: int, flops_kept: float, validated_at: int) -> None:
        """The weights that were validated at an earlier step are back, and so are their metrics."""
        metrics: dict[str, float] = {}
        for point in self._scored():
            if point.step == validated_at and math.isclose(point.flops_kept, flops_kept, rel_tol=1e-3):
                metrics |= point.metrics
        self.timeline.append(Point(step, flops_kept, metrics, restored_from=validated_at))

    def set_baseline(self, step: int, metrics: Mapping[str, float]) -> None:
        self.baseline = Point(step, 1.0, dict(metrics))

    def rewind(self, step: int) -> None:
        """Forget what came after `step`, from which a run now starts."""
        if any(point.step > step for point in self.timeline):
            self.timeline = [point for point in self.timeline if point.step <= step]
            self.baseline = self.baseline if step else None

    def dense_score(self) -> Point | None:
        """The last evaluation of the dense model."""
        return next((point for point in reversed(self._scored()) if point.flops_kept == 1), None)

    def _scored(self) -> list[Point]:
        return [point for point in (self.baseline, *self.timeline) if point and point.metrics]

    def conclude(self, report: Report, step: int, metrics: Mapping[str, float]) -> None:
        """End with the model that `report` measured, and give the report this run's course and metrics."""
        self.mark(step, report.kept(), metrics)
        report.pruned.metrics = dict(self.timeline[-1].metrics)
        self.add_to(report)

    def add_to(self, report: Report) -> None:
        """The dense metrics too, unless the report has them."""
        report.timeline, report.monitor, report.verdict = deepcopy(self.timeline), self.monitor, self.verdict
        for row in report.layers:
            row.limit = self.limits.get(row.name)
        if report.kept() == report.kept("params") == 1:
            report.dense.metrics = report.dense.metrics or dict(report.pruned.metrics)
        elif not report.dense.metrics and (dense := self.dense_score()):
            report.dense.metrics, report.dense_step = dict(dense.metrics), dense.step

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "History":
        """Format 1 has only the timeline, with learning rates among its metrics."""

        def point(stored: Mapping[str, Any]) -> Point:
            if not math.isfinite(share := float(stored["flops_kept"])):
                raise ValueError("a share of the FLOPs is not finite")
            origin = stored.get("restored_from")
            metrics = scalar_metrics(stored["metrics"], data.get("monitor"))
            return Point(int(stored["step"]), share, metrics, origin and int(origin))

        baseline, limits = data.get("baseline"), dict(data.get("limits", {}))
        verdict = Verdict(**data["verdict"]) if data.get("verdict") else None
        return cls(
            list(map(point, data["timeline"])), baseline and point(baseline), limits, data.get("monitor"), verdict
        )
