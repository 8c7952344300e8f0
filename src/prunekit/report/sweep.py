"""The report of a sweep: one model at several sizes, as a table, as JSON and as a page."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from prunekit.checkpoint.versions import VERSION
from prunekit.report import charts
from prunekit.report.numbers import aligned, score, shapes, short
from prunekit.report.page import render, write_page
from prunekit.utils.files import PathLike

FORMAT = "prunekit-sweep"
_MOST_METRICS = 3  # in the table and the charts; the JSON has them all


@dataclass
class Size:
    """The model at one budget, straight after the cut. The costs and the time are those of one sample.

    Attributes:
        metrics: What validation logged; empty if it could not run.
        checkpoint: The name of the file that holds this model, if it was saved.
    """

    keep: float
    flops: int
    params: int
    latency_ms: float
    agreement: float | None
    moved: float | None
    metrics: dict[str, float]
    checkpoint: str | None = None


@dataclass
class SweepReport:
    """A model as it was given, and at each budget.

    Attributes:
        resource: What the budgets count, in words.
        is_dense: Whether the given model had never been pruned.
        samples: The size of the validation set.
    """

    model: str
    resource: str
    input_shapes: list[list[int]]
    timed_on: str
    is_dense: bool
    samples: int
    given: Size
    pruned: list[Size]

    def __str__(self) -> str:
        return "\n".join([aligned(self.rows()), "", *self.notes()])

    def _by_label(self) -> dict[str, Size]:
        return {"dense" if self.is_dense else "given": self.given} | {f"{size.keep:g}": size for size in self.pruned}

    def _metrics(self) -> list[str]:
        """Losses last."""
        names = dict.fromkeys(name for size in (self.given, *self.pruned) for name in size.metrics)
        return sorted(names, key=lambda name: "loss" in name.lower())[:_MOST_METRICS]

    def rows(self) -> list[list[str]]:
        names = self._metrics()
        rows = [["keep", "FLOPs", "parameters", "time", "speed-up", "agreement", *names]]
        for label, size in self._by_label().items():
            cost = [short(size.flops), short(size.params)]
            time = [f"{size.latency_ms:,.2f} ms", f"{self.given.latency_ms / size.latency_ms:.2f}x"]
            agreement = "-" if size.agreement is None else f"{size.agreement:.1%}"
            metrics = [score(size.metrics[name]) if name in size.metrics else "-" for name in names]
            rows.append([label, *cost, *time, agreement, *metrics])
        return rows

    def notes(self) -> list[str]:
        notes = [
            f"keep is a share of the {self.resource}. The time is the median for one sample "
            f"({shapes(self.input_shapes)}), in eager torch on: {self.timed_on}."
        ]
        if not self.given.metrics:
            return [*notes, "To see your own metric, log it in validation_step and give the recipe a validation set."]
        notes.append(f"The metrics are those of {self.samples:,} validation samples, with no fine-tuning.")
        if not all(size.metrics for size in self.pruned):
            notes.append("A model is not scored if validation runs an average of it, which follows only in training.")
        return notes

    def time_charts(self) -> list[charts.Chart]:
        """One for each metric that is known at two sizes; without any, one for the agreement."""
        sizes = self._by_label().items()
        dots = {
            name: [(size.latency_ms, size.metrics[name], label) for label, size in sizes if name in size.metrics]
            for name in self._metrics()
        }
        dots = {name: own for name, own in dots.items() if len(own) > 1}
        if not dots and all(size.agreement is not None for size in self.pruned):
            dots["agreement"] = [
                (size.latency_ms, 1.0 if size.agreement is None else size.agreement, label) for label, size in sizes
            ]
        return [charts.metric_against_time(own, name) for name, own in dots.items()]

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, **asdict(self)}

    def save(self, path: PathLike, *, replaces: bool) -> str:
        """Write the page, and the JSON beside it, whose path is returned. With `replaces`, over an earlier sweep's."""
        html = render("sweep.html", sweep=self, time_charts=self.time_charts())
        return write_page(path, html, self.to_dict(), _is_sweep if replaces else None)


def _is_sweep(content: bytes) -> bool:
    try:
        return bool(json.loads(content)["format"] == FORMAT)
    except (LookupError, RecursionError, TypeError, ValueError):
        return False
