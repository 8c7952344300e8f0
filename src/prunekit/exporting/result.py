"""What `export` says about the file that it wrote."""

from dataclasses import dataclass, field

Shape = list[int | str]


@dataclass
class Quantized:
    """How far an INT8 file is from the float one, on the first of its calibration samples.

    Attributes:
        samples: How many samples set the ranges.
        layers: How many convolutions and linear layers have INT8 weights.
        error: The root mean square of the difference, over the float output's standard deviation; for the worst
            output. For a detector, that of the scores of the objects that both files find.
        agreement: The share of samples that get the same top class, if the first output is one row for each sample.
            For a detector, the share of the float file's confident objects that the INT8 file finds too.
        float_layers: The layers that were left in float, since INT8 hurt them most.
        speedup: The float file's time over the INT8 file's, on the example and on this processor.
    """

    samples: int
    layers: int
    error: float
    agreement: float | None = None
    float_layers: list[str] = field(default_factory=list)
    speedup: float = 1.0


@dataclass
class Exported:
    """What `export` wrote.

    Attributes:
        inputs: The shape of each input, with a name in place of each size that is free.
        outputs: The names of the results, in order.
        checked: On how many inputs the reloaded file, before any quantisation, was compared with the model, beside
            those at the sizes where an assumption of the exporter ends.
        difference: The largest difference seen, as a share of that output's largest value.
        int8: What quantisation changed, if it was asked for.
        limits: For a free axis, the size above which the file refuses an input that the model might take.
    """

    inputs: dict[str, Shape] = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)
    checked: int = 0
    difference: float = 0.0
    int8: Quantized | None = None
    limits: dict[str, int] = field(default_factory=dict)
