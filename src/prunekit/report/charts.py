"""The geometry of the page's charts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from prunekit.report.numbers import score
from prunekit.report.record import Point, Stage

LEFT, RIGHT, TOP, BOTTOM = 48, 340, 12, 170

Dot = tuple[float, float, str]  # with its label


@dataclass
class Chart:
    """In the coordinates of its SVG. A tick or a dot carries its label."""

    title: str
    x_title: str
    line: str
    dots: list[Dot]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def metric_against_cost(stages: Sequence[Stage], name: str) -> Chart:
    dots = [(stage.flops_kept, stage.metrics[name], stage.name) for stage in stages if name in stage.metrics]
    y_ticks = _round_ticks([value for _, value, _ in dots])
    title = f"{name} against cost"
    return _chart(title, "FLOPs, as a share of the dense model's", dots, dots, _SHARES, y_ticks)


def metric_against_time(dots: Sequence[Dot], name: str) -> Chart:
    """Each dot is a model's milliseconds, its metric and its label."""
    x_ticks, y_ticks = _round_ticks([time for time, _, _ in dots]), _round_ticks([value for _, value, _ in dots])
    return _chart(f"{name} against time", "milliseconds for one sample", dots, dots, x_ticks, y_ticks)


def over_the_run(timeline: Sequence[Point]) -> list[Chart]:
    """The cost, and then each metric, over the same steps. None if no step was made."""
    if not timeline or timeline[0].step == timeline[-1].step:
        return []
    first, last = timeline[0].step, timeline[-1].step
    steps = [(step, f"{step:,}") for step in sorted({round(first + (last - first) * part / 4) for part in range(5)})]
    stairs = [(first, timeline[0].flops_kept, "")]
    for before, point in pairwise(timeline):
        stairs += [(point.step, before.flops_kept, ""), (point.step, point.flops_kept, "")]
    found = [_chart("FLOPs, as a share of the dense model's", "optimizer step", stairs, [], steps, _SHARES)]
    for name in dict.fromkeys(name for point in timeline for name in point.metrics):
        dots = [
            (point.step, point.metrics[name], f"step {point.step:,}") for point in timeline if name in point.metrics
        ]
        found.append(_chart(name, "optimizer step", dots, dots, steps, _round_ticks([value for _, value, _ in dots])))
    return found


_SHARES = [(part / 4, f"{part / 4:.0%}") for part in range(5)]


def _round_ticks(values: Sequence[float]) -> list[tuple[float, str]]:
    """At most seven multiples of 1, 2 or 5 times a power of ten, which enclose the values."""
    low, high = min(values), max(values)
    span = max(high - low, abs(high) / 100) or 1
    power = 10 ** math.floor(math.log10(span / 5))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= span / 5)
    first = math.floor(low / step)
    return [(step * at, f"{step * at:.4g}") for at in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def _chart(
    title: str,
    x_title: str,
    line: Sequence[Dot],
    dots: Sequence[Dot],
    x_ticks: Sequence[tuple[float, str]],
    y_ticks: Sequence[tuple[float, str]],
) -> Chart:
    x, y = _scale(x_ticks, LEFT, RIGHT), _scale(y_ticks, BOTTOM, TOP)
    return Chart(
        title,
        x_title,
        " ".join(f"{x(across)},{y(value)}" for across, value, _ in line),
        [(x(across), y(value), f"{label}: {score(value)}") for across, value, label in dots],
        [(x(at), label) for at, label in x_ticks],
        [(y(at), label) for at, label in y_ticks],
    )


def _scale(ticks: Sequence[tuple[float, str]], start: float, end: float) -> Callable[[float], float]:
    low, high = ticks[0][0], ticks[-1][0]
    return lambda value: round(start + (end - start) * (value - low) / ((high - low) or 1), 1)
