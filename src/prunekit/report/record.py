"""What a report holds, and its JSON form."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from prunekit.checkpoint.versions import VERSION
from prunekit.report.verdict import Verdict

FORMAT = "prunekit-report"
FROZEN, AT_FLOOR = "frozen", "floor"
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
    limit: str | None = None  # why the layer cannot be cut further: FROZEN or AT_FLOOR


@dataclass
class Point:
    """The model after an optimizer step, with the metrics of an evaluation at that step."""

    step: int
    flops_kept: float
    metrics: dict[str, float] = field(default_factory=dict)
    restored_from: int | None = None  # the step whose weights were put back here


@dataclass
class Stage:
    """A model on the way from the dense to the final one, such as a snapshot."""

    name: str
    flops_kept: float
    metrics: dict[str, float]


@dataclass
class Frozen:
    name: str
    width: int
    because: str


@dataclass
class Report:
    """A model against the dense one that it was cut from. For a model that was never pruned the two are equal.

    Attributes:
        input_shapes: Of the input on which both were measured.
        timed_on: The device, if latency was measured.
        frozen: The groups that cannot be pruned; None if the model was not traced.
        samples: How many that input holds. It is 1 unless the model takes only whole batches; figures are for one.
        dense_step: When the dense metrics were scored, if that was during the run.
        monitor: The metric that the run selects models by.
        snapshots: Other checkpoints of the run, scored as the final one is.
        verdict: What the pruning run said as it ended.
    """

    model: str
    input_shapes: list[list[int]]
    dense: ModelFigures
    pruned: ModelFigures
    layers: list[LayerRow] = field(repr=False)
    timed_on: str | None = None
    timeline: list[Point] = field(default_factory=list, repr=False)
    frozen: list[Frozen] | None = field(default=None, repr=False)
    samples: int = field(default=1, repr=False)
    dense_step: int | None = field(default=None, repr=False)
    monitor: str | None = field(default=None, repr=False)
    snapshots: list[Stage] = field(default_factory=list, repr=False)
    verdict: Verdict | None = field(default=None, repr=False)

    def kept(self, figure: str = "flops") -> float:
        """Pruned over dense, for "macs", "flops", "params", "activations" or "weight_bytes"."""
        dense = getattr(self.dense, figure)
        return getattr(self.pruned, figure) / dense if dense else 1.0

    def logged(self) -> dict[str, float]:
        """The totals, under their keys in a Trainer's loggers."""
        values = {}
        for name in asdict(Figures()):
            values[name], values[f"dense_{name}"] = getattr(self.pruned, name), getattr(self.dense, name)
            values[f"{name}_kept"] = self.kept(name)
        if self.dense.latency_ms and self.pruned.latency_ms:
            values |= {"latency_ms": self.pruned.latency_ms[0], "dense_latency_ms": self.dense.latency_ms[0]}
        return {f"cost/{name}": float(value) for name, value in values.items()}

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, "units": dict(UNITS), **asdict(self)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Report":
        def row(stored: Mapping[str, Any]) -> LayerRow:
            dense, pruned = LayerFigures(**stored["dense"]), LayerFigures(**stored["pruned"])
            return LayerRow(stored["name"], dense, pruned, stored.get("limit"))

        return cls(
            data["model"],
            data["input_shapes"],
            ModelFigures(**data["dense"]),
            ModelFigures(**data["pruned"]),
            list(map(row, data["layers"])),
            data["timed_on"],
            [Point(**point) for point in data["timeline"]],
            None if data["frozen"] is None else [Frozen(**group) for group in data["frozen"]],
            data.get("samples", 1),
            data.get("dense_step"),
            data.get("monitor"),
            [Stage(**stage) for stage in data.get("snapshots", ())],
            Verdict(**data["verdict"]) if data.get("verdict") else None,
        )
