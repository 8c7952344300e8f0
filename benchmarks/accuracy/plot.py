"""Accuracy against measured time, one panel a problem."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.accuracy.tables import METRICS, Results, mean
from prunekit.utils.files import atomic_path

TITLES = {
    "imagenet_resnet18": "ResNet-18, no fine-tuning",
    "imagenet_deit": "DeiT-Tiny, no fine-tuning",
    "flowers_resnet18": "ResNet-18 on flowers, fine-tuned",
}
_COLOURS = {"reference": "#666666", "Torch-Pruning": "#d55e00", "prunekit": "#0072b2"}
_MARKERS = "os^DvP"


def draw(all_results: Sequence[Results], path: Path) -> None:
    """Each method's line starts at the dense model."""
    figure = Figure(figsize=(4.6 * len(all_results), 4.8), layout="constrained")
    for axes, results in zip(figure.subplots(1, len(all_results), squeeze=False)[0], all_results, strict=True):
        dense, *others = results["rows"]
        for side, colour in _COLOURS.items():
            labels = dict.fromkeys(row["label"] for row in others if row["side"] == side and row["keep"] < 1)
            for label, marker in zip(labels, _MARKERS, strict=False):
                rows = [dense, *(row for row in others if row["label"] == label)]
                times = [mean(row, "latency_ms") / mean(dense, "latency_ms") for row in rows]
                style = {"color": colour, "marker": marker, "markevery": slice(1, None), "linewidth": 0.8}
                axes.plot(times, [mean(row, "test") for row in rows], label=label, **style)
        axes.plot(1, mean(dense, "test"), "k*", markersize=11, label="dense")
        problem = results["problem"]
        axes.set(title=TITLES.get(problem, problem), xlabel="measured time", ylabel=f"test {METRICS[problem]}, %")
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.grid(alpha=0.3)
        axes.legend(fontsize=8, loc="lower right")
    with atomic_path(path) as draft:
        figure.savefig(draft, dpi=100)
