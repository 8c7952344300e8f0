"""What a report holds, and its JSON form."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from prunekit.checkpoint.versions import VERSION
from prunekit.graph import Group

FORMAT = "prunekit-report"
UNITS = {
    "macs": "multiply-adds for one sample",
    "flops": "floating-point operations for one sample: 2 x macs",
    "params": "elements",
    "activations": "output elements of convolutions and linear layers for one sample",
    "weight_bytes": "bytes of the tensors in the state_dict",
    "latency_ms": "milliseconds for one sample: median, lower quartile, upper quartile",
    "width": "output channels",
}


@dataclass
class Figures:
    macs: int = 0
    flops: int = 0
    params: int = 0
    activations: int = 0


@dataclass
class LayerFigures(Figures):
    width: int | None = None


@dataclass
class ModelFigures(Figures):
    weight_bytes: int = 0
    latency_ms: list[float] | None = None
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass
class LayerRow:
    name: str
    dense: LayerFigures
    pruned: LayerFigures


@dataclass
class Point:
    """The model after an optimizer step, with the metrics of an evaluation at that step."""

    step: int
    flops_kept: float
    metrics: dict[str, float] = field(default_factory=dict)


def mark(timeline: list[Point], step: int, flops_kept: float, metrics: Mapping[str, float] = {}) -> None:
    """Add a point, or add the metrics to the last one if the model has not changed since."""
    last = timeline[-1] if timeline else None
    if last and last.step >= step and math.isclose(last.flops_kept, flops_kept, rel_tol=1e-6):
        last.metrics.update(metrics)
    else:
        timeline.append(Point(max(step, last.step if last else 0), flops_kept, dict(metrics)))


def scalar_metrics(logged: Mapping[str, Any]) -> dict[str, float]:
    """The finite numbers among what a module logged, less those named for training."""
    numbers = {name: float(value) for name, value in logged.items() if torch.as_tensor(value).numel() == 1}
    return {name: value for name, value in numbers.items() if math.isfinite(value) and not name.startswith("train")}


@dataclass
class Frozen:
    name: str
    width: int
    because: str


def frozen_among(groups: Iterable[Group]) -> list[Frozen]:
    return [Frozen(group.name, group.width, group.frozen_because) for group in groups if group.frozen_because]


@dataclass
class Report:
    """A model against the dense one that it was cut from. For a model that was never pruned the two are equal.

    Attributes:
        input_shapes: Of the sample on which both were measured.
        timed_on: The device, if latency was measured.
        frozen: The groups that cannot be pruned; None if the model was not traced.
    """

    model: str
    input_shapes: list[list[int]]
    dense: ModelFigures
    pruned: ModelFigures
    layers: list[LayerRow] = field(repr=False)
    timed_on: str | None = None
    timeline: list[Point] = field(default_factory=list, repr=False)
    frozen: list[Frozen] | None = field(default=None, repr=False)

    def kept(self, figure: str = "flops") -> float:
        """Pruned over dense, for "macs", "flops", "params", "activations" or "weight_bytes"."""
        dense = getattr(self.dense, figure)
        return getattr(self.pruned, figure) / dense if dense else 1.0

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, "units": dict(UNITS), **asdict(self)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Report":
        return cls(
            data["model"],
            data["input_shapes"],
            ModelFigures(**data["dense"]),
            ModelFigures(**data["pruned"]),
            [LayerRow(r["name"], LayerFigures(**r["dense"]), LayerFigures(**r["pruned"])) for r in data["layers"]],
            data["timed_on"],
            [Point(**point) for point in data["timeline"]],
            None if data["frozen"] is None else [Frozen(**group) for group in data["frozen"]],
        )
