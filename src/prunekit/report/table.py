"""A report as plain text, and the wording that the page shares with it."""

import math

from prunekit.report.numbers import aligned, printable, score, shapes, short
from prunekit.report.record import LayerFigures, Report
from prunekit.report.summary import headlines, run_notes

_COUNTS = {"FLOPs (2 x MACs)": "flops", "Parameters": "params", "Activations (elements)": "activations"}
_ABSENT = "-"
LAYER_HEADINGS = ("Layer", "Output channels", "FLOPs", "Parameters", "Activations")


def table(report: Report) -> str:
    """Every layer that computes, dense -> pruned, and then the totals, which stay in view on a terminal."""
    return aligned([LAYER_HEADINGS, *layer_rows(report, "->")]) + "\n\n" + totals(report)


def totals(report: Report) -> str:
    summary = [printable(f"{label}: {figure} ({detail})") for label, figure, detail in headlines(report, "->")]
    parts = ["\n".join(summary), aligned([("", "dense", "pruned", "pruned / dense"), *total_rows(report)])]
    return "\n\n".join([*parts, f"{method(report)} {run_notes(report)}".rstrip()])


def total_rows(report: Report) -> list[tuple[str, str, str, str]]:
    dense, pruned = report.dense, report.pruned
    rows = []
    if dense.latency_ms and pruned.latency_ms:
        before, after = ("{:.2f} ms ({:.2f} to {:.2f})".format(*ms) for ms in (dense.latency_ms, pruned.latency_ms))
        rows.append(("Latency", before, after, f"{pruned.latency_ms[0] / dense.latency_ms[0]:.1%}"))
    for name in {**dense.metrics, **pruned.metrics}:
        before, after = (score(side.metrics[name]) if name in side.metrics else _ABSENT for side in (dense, pruned))
        rows.append((name, before, after, ""))
    for label, figure in _COUNTS.items():
        before, after = (short(getattr(side, figure)) for side in (dense, pruned))
        rows.append((label, before, after, f"{report.kept(figure):.1%}"))
    before, after = (short(side.weight_bytes, "B") for side in (dense, pruned))
    return [*rows, ("File size (weights)", before, after, f"{report.kept('weight_bytes'):.1%}")]


def layer_rows(report: Report, arrow: str) -> list[tuple[str, ...]]:
    def cells(name: str, dense: LayerFigures, pruned: LayerFigures, limit: str | None = None) -> tuple[str, ...]:
        pairs = [(str(dense.width or _ABSENT), str(pruned.width or _ABSENT))]
        pairs += [(short(getattr(dense, figure)), short(getattr(pruned, figure))) for figure in _COUNTS.values()]
        width, *counts = (before if before == after else f"{before} {arrow} {after}" for before, after in pairs)
        return name, f"({limit}) {width}" if limit else width, *counts

    computing = [row for row in report.layers if row.dense.macs]
    rows = [cells(row.name or "(the model itself)", row.dense, row.pruned, row.limit) for row in computing]
    if idle := [row for row in report.layers if not row.dense.macs]:
        dense = LayerFigures(params=sum(row.dense.params for row in idle))
        rows.append(cells("(layers without FLOPs)", dense, LayerFigures(params=sum(row.pruned.params for row in idle))))
    return rows


def method(report: Report) -> str:
    text = f"Figures are for one sample{_of_shape(report)}, on which the dense model does {short(report.dense.macs)} "
    text += "multiply-adds (MACs)."
    if report.timed_on:
        text += f" Latency is the median, with quartiles, in eager torch on: {report.timed_on}."
    return text


def _of_shape(report: Report) -> str:
    """The main input alone, since a module that computes its own loss also takes the labels."""
    shape = list(max(report.input_shapes, key=math.prod, default=[]))
    is_list_of_images = [len(each) for each in report.input_shapes].count(3) == report.samples
    if shape[:1] == [report.samples] and not is_list_of_images:  # the model takes only whole batches
        shape[0] = 1
    return f" of shape {shapes([shape])}" if shape else ""
