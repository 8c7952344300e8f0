"""Accuracy against latency, one panel a problem."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.accuracy.tables import METRICS, Results, mean, spread
from prunekit.utils.files import atomic_path

_COLOURS = {"reference": "#666666", "Torch-Pruning": "#d55e00", "prunekit": "#0072b2"}
_MARKERS = "os^DvP"


def draw(all_results: Sequence[Results], path: Path) -> None:
    figure = Figure(figsize=(6 * len(all_results), 5.5), layout="constrained")
    for axes, results in zip(figure.subplots(1, len(all_results), squeeze=False)[0], all_results, strict=True):
        for side, colour in _COLOURS.items():
            labels = dict.fromkeys(row["label"] for row in results["rows"] if row["side"] == side)
            for index, label in enumerate(labels):
                rows = [row for row in results["rows"] if row["label"] == label]
                axes.errorbar(
                    [mean(row, "latency_ms") for row in rows],
                    [mean(row, "test") for row in rows],
                    [spread(row, "test") for row in rows],
                    label=label,
                    color=colour,
                    marker=_MARKERS[index % len(_MARKERS)],
                    linestyle=":",
                    linewidth=0.8,
                )
        problem = results["problem"]
        axes.set(title=problem, xlabel="latency, ms", ylabel=f"test {METRICS[problem]}, %")
        axes.grid(alpha=0.3)
        axes.legend(fontsize=8, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.12), frameon=False)
    with atomic_path(path) as draft:
        figure.savefig(draft, dpi=100)
