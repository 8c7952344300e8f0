"""Writing a report: one HTML page that needs no other file and runs no script, and the same figures as JSON."""

import json
from importlib.resources import files
from pathlib import Path

from prunekit.report import charts
from prunekit.report.record import Report
from prunekit.report.table import LAYER_HEADINGS, layer_rows, method, printable, total_rows
from prunekit.utils.files import PathLike, write_text


def save(report: Report, path: PathLike) -> None:
    """Write the page at `path`, and the JSON beside it under the same stem."""
    html = page(report)
    write_text(Path(path).with_suffix(".json"), json.dumps(report.to_dict(), indent=1, allow_nan=False) + "\n")
    write_text(path, html)


def page(report: Report) -> str:
    import jinja2

    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    widths = [row for row in report.layers if row.dense.width and row.pruned.width]
    return environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8")).render(
        report=report,
        totals=total_rows(report),
        method=method(report),
        widths=widths,
        widest=max((row.dense.width or 1 for row in widths), default=1),
        charts=charts.charts(report.timeline),
        frame=charts,
        layer_headings=LAYER_HEADINGS,
        layers=layer_rows(report, "\N{RIGHTWARDS ARROW}"),
    )
