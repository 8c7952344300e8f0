"""Writing a report: one HTML page that needs no other file and runs no script, and the same figures as JSON."""

import json
import os
from collections.abc import Callable
from typing import Any

from prunekit.report import charts
from prunekit.report.numbers import score
from prunekit.report.record import Point, Report
from prunekit.report.summary import headlines, main_metric, run_notes, stages
from prunekit.report.table import LAYER_HEADINGS, layer_rows, method, printable, total_rows
from prunekit.utils.files import PathLike, atomic_path, free_path, write_text

_ARROW = "\N{RIGHTWARDS ARROW}"


def save(report: Report, path: PathLike) -> str:
    """Write the page at `path`, and the JSON beside it. If the disk cannot hold both, neither is replaced.

    Returns the JSON's path. It has the page's name, unless a file of that name is anything but an earlier report.
    """
    return write_page(path, page(report), report.to_dict(), may_replace=_is_report)


def write_page(path: PathLike, html: str, figures: dict[str, Any], may_replace: Callable[[bytes], bool] | None) -> str:
    """Write a page, and its figures beside it. Returns their path, which is new unless `may_replace` allows."""
    json_path = free_path(os.path.splitext(path)[0] + ".json", may_replace)
    with atomic_path(path) as draft:
        draft.write_text(html, encoding="utf-8")
        write_text(json_path, json.dumps(figures, indent=1, allow_nan=False) + "\n")
    return json_path


def _is_report(content: bytes) -> bool:
    try:
        Report.from_dict(json.loads(content))
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return False
    return True


def render(template: str, **values: Any) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return environment.get_template(template).render(frame=charts, **values)


def page(report: Report) -> str:
    widths = [row for row in report.layers if row.dense.width and row.pruned.width]
    scored = stages(report)
    metrics = _compared_metrics(report)
    timeline = list(report.timeline)
    if timeline and timeline[0].step == report.dense_step and not timeline[0].metrics:
        timeline[0] = Point(timeline[0].step, timeline[0].flops_kept, report.dense.metrics)
    return render(
        "report.html",
        report=report,
        headlines=headlines(report, _ARROW),
        notes=run_notes(report),
        stages=scored,
        stage_charts={name: charts.metric_against_cost(scored, name) for name in metrics},
        score=score,
        totals=total_rows(report),
        method=method(report),
        widths=widths,
        widest=max((row.dense.width or 1 for row in widths), default=1),
        run_charts=charts.over_the_run(timeline),
        layer_headings=LAYER_HEADINGS,
        layers=layer_rows(report, _ARROW),
    )


def _compared_metrics(report: Report) -> list[str]:
    """The final model's main metric, and the run's if that is another, where they are known at two costs or more."""
    scored = stages(report)
    known = [name for stage in scored for name in stage.metrics]
    sources = (report.pruned.metrics, [name for point in report.timeline for name in point.metrics], known)
    chosen = [main_metric(report, [name for name in names if known.count(name) > 1]) for names in sources]
    return list(dict.fromkeys(filter(None, chosen[:2] if any(chosen[:2]) else chosen)))
