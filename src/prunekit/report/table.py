"""A report as plain text, and the wording that the page shares with it."""

from collections.abc import Sequence

from prunekit.report.record import LayerFigures, Report

_COUNTS = {"MACs": "macs", "FLOPs (2 x MACs)": "flops", "Parameters": "params", "Activations (elements)": "activations"}
_ABSENT = "-"
LAYER_HEADINGS = ("Layer", "Output channels", "MACs", "FLOPs", "Parameters", "Activations")


def table(report: Report) -> str:
    """Every layer that computes, dense -> pruned, and then the totals."""
    return aligned([LAYER_HEADINGS, *layer_rows(report, "->")]) + "\n\n" + totals(report)


def totals(report: Report) -> str:
    return aligned([("", "dense", "pruned", "pruned / dense"), *total_rows(report)]) + "\n\n" + method(report)


def total_rows(report: Report) -> list[tuple[str, str, str, str]]:
    dense, pruned = report.dense, report.pruned
    rows = []
    for name in {**dense.metrics, **pruned.metrics}:
        before, after = (f"{side.metrics[name]:.4f}" if name in side.metrics else _ABSENT for side in (dense, pruned))
        rows.append((name, before, after, ""))
    for label, figure in _COUNTS.items():
        before, after = (short(getattr(side, figure)) for side in (dense, pruned))
        rows.append((label, before, after, f"{report.kept(figure):.1%}"))
    before, after = (short(side.weight_bytes, "B") for side in (dense, pruned))
    rows.append(("File size (weights)", before, after, f"{report.kept('weight_bytes'):.1%}"))
    if dense.latency_ms and pruned.latency_ms:
        before, after = ("{:.2f} ms ({:.2f} to {:.2f})".format(*ms) for ms in (dense.latency_ms, pruned.latency_ms))
        rows.append(("Latency", before, after, f"{pruned.latency_ms[0] / dense.latency_ms[0]:.1%}"))
    return rows


def layer_rows(report: Report, arrow: str) -> list[tuple[str, ...]]:
    def cells(name: str, dense: LayerFigures, pruned: LayerFigures) -> tuple[str, ...]:
        pairs = [(str(dense.width or _ABSENT), str(pruned.width or _ABSENT))]
        pairs += [(short(getattr(dense, figure)), short(getattr(pruned, figure))) for figure in _COUNTS.values()]
        return name, *(before if before == after else f"{before} {arrow} {after}" for before, after in pairs)

    rows = [cells(row.name or "(the model itself)", row.dense, row.pruned) for row in report.layers if row.dense.macs]
    if idle := [row for row in report.layers if not row.dense.macs]:
        dense = LayerFigures(params=sum(row.dense.params for row in idle))
        rows.append(cells("(layers without MACs)", dense, LayerFigures(params=sum(row.pruned.params for row in idle))))
    return rows


def method(report: Report) -> str:
    text = f"Figures are for one sample of shape {shapes(report.input_shapes)}. A MAC is one multiply-add."
    if report.timed_on:
        text += f" Latency is the median, with quartiles, in eager torch on: {report.timed_on}."
    return text


def shapes(input_shapes: Sequence[Sequence[object]], between: str = "x") -> str:
    return ", ".join(between.join(map(str, shape)) for shape in input_shapes)


def short(number: float, unit: str = "") -> str:
    """With a decimal prefix from ten thousand up: 9,408 and 4.089 G."""
    for size, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= max(size, 1e4):
            return f"{number / size:#.4g}".rstrip(".") + f" {prefix}{unit}"
    return f"{number:,.0f} {unit}".rstrip()


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Columns under a ruled heading; the first is flush left."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "  ".join((str.ljust if at == 0 else str.rjust)(cell, widths[at]) for at, cell in enumerate(row)).rstrip()
        for row in cells
    )


def printable(text: str) -> str:
    """Control characters in a name must not reach the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
