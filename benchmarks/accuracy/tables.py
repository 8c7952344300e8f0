"""The accuracy tables of docs/results.md, from the results' JSON."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.pages import markdown_table, put

Results = Mapping[str, Any]
Row = Mapping[str, Any]

METRICS = {
    "imagenet_resnet18": "top-1",
    "imagenet_deit": "top-1",
    "imagenet_vit": "top-1",
    "flowers_resnet18": "accuracy",
    "flowers_dinov2": "accuracy",
    "detector": "mAP",
}


def mean(row: Row, key: str) -> float:
    return statistics.fmean(run[key] for run in row["runs"] if run[key] is not None)


def spread(row: Row, key: str) -> float:
    """The sample standard deviation over seeds."""
    return statistics.stdev(run[key] for run in row["runs"]) if len(row["runs"]) > 1 else 0.0


def is_fine_tuned(results: Results) -> bool:
    return "test_kl" not in _dense(results)["runs"][0]


def scores(results: Results) -> str:
    metric, dense = METRICS[results["problem"]], _dense(results)
    lines = []
    for row in results["rows"]:
        was_cut = all(run["test_after_cut"] is not None for run in row["runs"])
        lines.append(
            [
                f"{row['keep']:.0%}",
                row["label"],
                str(len(row["runs"])),
                f"{mean(row, 'flops') / mean(dense, 'flops'):.1%}",
                f"{mean(row, 'params') / 1000:,.0f}k",
                f"{_figure(row, 'test_after_cut')} ({mean(row, 'cut_step'):.0f})" if was_cut else "",
                _figure(row, "test"),
                f"{mean(row, 'steps'):.0f}",
                f"{mean(row, 'cpu_s'):.0f} ({mean(row, 'wall_s'):.0f})",
                f"{mean(row, 'latency_ms'):.1f} ({mean(row, 'latency_ms') / mean(dense, 'latency_ms'):.0%})",
            ]
        )
    head = ["budget", "row", "seeds", "FLOPs", "params", f"{metric} after the cut (step)", f"final {metric}", "steps"]
    head += ["CPU s (wall s)", "latency, ms (of dense)"]
    if not is_fine_tuned(results):
        head[5:8] = [metric, "KL from dense"]
        for line, row in zip(lines, results["rows"], strict=True):
            line[5:8] = [f"{mean(row, 'test'):.1f}", f"{mean(row, 'test_kl'):.2f}"]
    machine = results["machine"]
    return (
        f"{markdown_table(head, lines)}\n\n"
        f"{machine['cpu']} ({machine['vectors']}), threads a run: {machine['threads']}; "
        f"torch {machine['torch']}, Torch-Pruning {machine['torch-pruning']}."
    )


def fill(page: Path, all_results: Sequence[Results]) -> None:
    for results in all_results:
        put(results["problem"], scores(results), page)


def _dense(results: Results) -> Row:
    return next(row for row in results["rows"] if row["method"]["kind"] == "dense")


def _figure(row: Row, key: str) -> str:
    if len(row["runs"]) == 1:
        return f"{mean(row, key):.2f}"
    return f"{mean(row, key):.2f} ± {spread(row, key):.2f}"
