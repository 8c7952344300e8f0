"""The generated parts of docs/accuracy.md, from the results' JSON."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.pages import markdown_table, put

Results = Mapping[str, Any]
Row = Mapping[str, Any]

METRICS = {
    "imagenet_resnet18": "top-1",
    "imagenet_vit": "top-1",
    "flowers_resnet18": "accuracy",
    "flowers_dinov2": "accuracy",
    "classifier": "accuracy",
    "detector": "mAP",
}
_TOLERANCE = {  # how far below the dense model each budget may fall
    ("imagenet_vit", 0.7): 4,
    ("flowers_resnet18", 0.5): 0.5,
    ("flowers_resnet18", 0.25): 2,
    ("flowers_dinov2", 0.5): 1.5,
    ("detector", 0.5): 0.5,
    ("detector", 0.25): 1.5,
}
_LEAST = {("imagenet_resnet18", 0.7): 66, ("imagenet_resnet18", 0.5): 45, ("classifier", 0.5): 90.92}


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
                f"{mean(row, 'latency_ms'):.1f}",
            ]
        )
    head = ["budget", "row", "seeds", "FLOPs", "params", f"{metric} after the cut (step)", f"final {metric}", "steps"]
    head += ["CPU s (wall s)", "latency, ms"]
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


def targets(all_results: Iterable[Results]) -> str:
    lines = []
    for results in all_results:
        for keep in sorted({row["keep"] for row in results["rows"]} - {1.0}, reverse=True):
            case = f"{results['problem']}, {keep:.0%}"
            lines += [[case, *cells, "yes" if met else "no"] for *cells, met in _comparisons(results, keep)]
    return markdown_table(["case", "prunekit's row", "against", "difference, points", "target", "met"], lines)


def _comparisons(results: Results, keep: float) -> Iterator[tuple[str, str, str, str, bool]]:
    """prunekit's row is its default, where that was run. Other rows are picked by their mean on validation."""
    rows = [row for row in results["rows"] if row["keep"] == keep]
    own, peers = (
        sorted((row for row in rows if row["side"] == side), key=_preference) for side in ("prunekit", "Torch-Pruning")
    )
    if not own:
        return
    ours, case = own.pop(), (results["problem"], keep)
    label = ours["label"]
    if case in _LEAST:
        lead = round(mean(ours, "test") - _LEAST[case], 6)
        yield label, f"a score of {_LEAST[case]}", f"{lead:+.2f}", "at least 0", lead >= 0
    if case in _TOLERANCE:
        lead = _lead(ours, _dense(results))
        yield label, "dense", f"{lead:+.2f}", f"at least -{_TOLERANCE[case]}", lead >= -_TOLERANCE[case]
    for other in [*peers[-1:], *own[-1:] * (ours["method"]["kind"] == "auto")]:
        lead, noise = _lead(ours, other), max(spread(row, "test") for row in _on_shared_seeds(ours, other))
        if other in peers:
            yield label, other["label"], f"{lead:+.2f}", f"over the spread, {noise:.2f}", lead > noise
        else:
            yield label, other["label"], f"{lead:+.2f}", f"at least -{noise:.2f}, the spread", lead >= -noise


def _on_shared_seeds(row: Row, other: Row) -> list[Row]:
    """Both rows, with the seeds that both have. A single dense model stands for every seed."""
    seeds = len(row["runs"]) if other["method"]["kind"] == "dense" else min(len(row["runs"]), len(other["runs"]))
    return [{"runs": each["runs"][:seeds]} for each in (row, other)]


def _lead(row: Row, other: Row) -> float:
    ours, theirs = (mean(each, "test") for each in _on_shared_seeds(row, other))
    return round(ours - theirs, 6)


def _preference(row: Row) -> tuple[bool, float]:
    return row["method"]["kind"] == "auto", mean(row, "val")


def choices(all_results: Iterable[Results]) -> str:
    lines = []
    for results in all_results:
        for row in results["rows"]:
            if len(row["tried"]) > 1 or row["side"] != "reference":
                method = row["method"]
                settings = [f"{name}={value}" for name, value in method["options"].items()]
                settings += [f"{weight:g} x {name}" for name, weight in method["distill"].items()]
                case = f"{results['problem']}, {row['keep']:.0%}"
                lines.append(
                    [
                        case,
                        row["label"],
                        str(len(row["tried"])),
                        f"{row['lr']:g}" * is_fine_tuned(results),
                        ", ".join(settings),
                    ]
                )
    return markdown_table(["case", "row", "runs tried", "learning rate", "settings"], lines)


def fill(page: Path, all_results: Sequence[Results]) -> None:
    parts = {results["problem"]: scores(results) for results in all_results}
    for name, text in {**parts, "targets": targets(all_results), "choices": choices(all_results)}.items():
        put(page.resolve(), name, text)


def _dense(results: Results) -> Row:
    return next(row for row in results["rows"] if row["method"]["kind"] == "dense")


def _figure(row: Row, key: str) -> str:
    return f"{mean(row, key):.2f}" + f" ± {spread(row, key):.2f}" * (len(row["runs"]) > 1)
