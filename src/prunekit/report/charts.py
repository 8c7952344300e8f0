"""The geometry of the page's line charts."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from prunekit.report.record import Point

LEFT, RIGHT, TOP, BOTTOM = 56, 420, 12, 170


@dataclass
class Chart:
    """In the coordinates of its SVG. A tick or a dot carries its label."""

    title: str
    line: str
    dots: list[tuple[float, float, str]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def charts(timeline: Sequence[Point]) -> list[Chart]:
    """The cost, and then each metric, over the same steps. None if no step was made."""
    if not timeline or timeline[0].step == timeline[-1].step:
        return []
    steps = timeline[0].step, timeline[-1].step
    stairs = [(timeline[0].step, timeline[0].flops_kept)]
    for before, point in pairwise(timeline):
        stairs += [(point.step, before.flops_kept), (point.step, point.flops_kept)]
    found = [_chart("FLOPs, as a share of the dense model's", stairs, steps, (0, 1), ".0%", dotted=False)]
    for name in dict.fromkeys(name for point in timeline for name in point.metrics):
        series = [(point.step, point.metrics[name]) for point in timeline if name in point.metrics]
        low, high = min(value for _, value in series), max(value for _, value in series)
        margin = (high - low) / 10 or abs(high) / 10 or 1
        found.append(_chart(name, series, steps, (low - margin, high + margin), ".3g", dotted=True))
    return found


def _chart(
    title: str,
    series: Sequence[tuple[int, float]],
    steps: tuple[int, int],
    values: tuple[float, float],
    style: str,
    *,
    dotted: bool,
) -> Chart:
    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (step - steps[0]) / ((steps[1] - steps[0]) or 1), 1)

    def y(value: float) -> float:
        return round(BOTTOM + (TOP - BOTTOM) * (value - values[0]) / (values[1] - values[0]), 1)

    def quarters(low: float, high: float) -> list[float]:
        return [low + (high - low) * part / 4 for part in range(5)]

    return Chart(
        title,
        " ".join(f"{x(step)},{y(value)}" for step, value in series),
        [(x(step), y(value), f"step {step}: {value:.4g}") for step, value in series if dotted],
        [(x(step), f"{step:,}") for step in sorted(set(map(round, quarters(*steps))))],
        [(y(value), format(value, style)) for value in quarters(*values)],
    )
