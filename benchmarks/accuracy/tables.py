"""The generated parts of docs/accuracy.md, from the results' JSON."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.pages import markdown_table, put

Results = Mapping[str, Any]
Row = Mapping[str, Any]

METRICS = {"classifier": "accuracy", "detector": "mAP"}
_TOLERANCE = {"classifier": 0.1, "detector": 0.5}  # how far below the dense model half the FLOPs may fall


def mean(row: Row, key: str) -> float:
    return statistics.fmean(run[key] for run in row["runs"] if run[key] is not None)


def spread(row: Row, key: str) -> float:
    """The sample standard deviation over seeds."""
    return statistics.stdev(run[key] for run in row["runs"])


def scores(results: Results) -> str:
    metric, dense = METRICS[results["problem"]], _dense(results)
    lines = []
    for row in results["rows"]:
        was_cut = all(run["test_after_cut"] is not None for run in row["runs"])
        lines.append(
            [
                f"{row['keep']:.0%}",
                row["label"],
                f"{mean(row, 'flops') / mean(dense, 'flops'):.1%}",
                f"{mean(row, 'params') / 1000:,.0f}k",
                f"{_figure(row, 'test_after_cut')} ({mean(row, 'cut_step'):.0f})" if was_cut else "",
                _figure(row, "test"),
                f"{mean(row, 'steps'):.0f}",
                f"{mean(row, 'cpu_s'):.0f} ({mean(row, 'wall_s'):.0f})",
                f"{mean(row, 'latency_ms'):.1f}",
            ]
        )
    head = ["budget", "row", "FLOPs", "params", f"{metric} after the cut (step)", f"final {metric}", "steps"]
    machine = results["machine"]
    return (
        f"{markdown_table([*head, 'CPU s (wall s)', 'latency, ms'], lines)}\n\n"
        f"{len(dense['runs'])} seeds. {machine['cpu']} ({machine['vectors']}), threads a run: {machine['threads']}; "
        f"torch {machine['torch']}, Torch-Pruning {machine['torch-pruning']}."
    )


def targets(all_results: Iterable[Results]) -> str:
    """Each side's best row has the best mean on the validation split."""
    lines = []
    for results in all_results:
        problem = results["problem"]
        for keep in sorted({row["keep"] for row in results["rows"]} - {1.0}, reverse=True):
            ours, peer = (_best(results, side, keep) for side in ("prunekit", "Torch-Pruning"))
            case = f"{problem}, {keep:.0%}"
            if keep == 0.5:
                gap, allowed = mean(ours, "test") - mean(_dense(results), "test"), _TOLERANCE[problem]
                wanted, met = f"at least -{allowed}", round(gap, 6) >= -allowed
                lines.append([case, ours["label"], "dense", f"{gap:+.2f}", wanted, "yes" if met else "no"])
            lead, noise = mean(ours, "test") - mean(peer, "test"), max(spread(ours, "test"), spread(peer, "test"))
            wanted, met = f"over the spread, {noise:.2f}", lead > noise
            lines.append([case, ours["label"], peer["label"], f"{lead:+.2f}", wanted, "yes" if met else "no"])
    return markdown_table(["case", "prunekit's best row", "against", "difference, points", "target", "met"], lines)


def choices(all_results: Iterable[Results]) -> str:
    lines = []
    for results in all_results:
        for row in results["rows"]:
            if len(row["tried"]) > 1 or row["side"] != "reference":
                method = row["method"]
                settings = [f"{name}={value}" for name, value in method["options"].items()]
                settings += [f"{weight:g} x {name}" for name, weight in method["distill"].items()]
                case = f"{results['problem']}, {row['keep']:.0%}"
                lines.append([case, row["label"], str(len(row["tried"])), f"{row['lr']:g}", ", ".join(settings)])
    return markdown_table(["case", "row", "runs tried", "learning rate", "settings"], lines)


def fill(page: Path, all_results: Sequence[Results]) -> None:
    parts = {results["problem"]: scores(results) for results in all_results}
    for name, text in {**parts, "targets": targets(all_results), "choices": choices(all_results)}.items():
        put(page.resolve(), name, text)


def _dense(results: Results) -> Row:
    return next(row for row in results["rows"] if row["method"]["kind"] == "dense")


def _best(results: Results, side: str, keep: float) -> Row:
    rows = [row for row in results["rows"] if (row["side"], row["keep"]) == (side, keep)]
    return max(rows, key=lambda row: mean(row, "val"))


def _figure(row: Row, key: str) -> str:
    return f"{mean(row, key):.2f} ± {spread(row, key):.2f}"
