"""Dividing the time of a forward pass among the model's layers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

PROFILED_RUNS = 4  # after one to warm up


class TimedOp(NamedTuple):
    weight: str | None  # the key of the layer's weight, if it reads one
    is_product: bool  # a convolution or a matrix product
    seconds: float

    @property
    def is_layer(self) -> bool:
        return self.is_product or self.weight is not None


class Profile(NamedTuple):
    """Seconds.

    Attributes:
        layers: By the key of a layer's weight: the layer, and the norms, activations, pooling or attention that follow
            it and so have its width. What comes before the first layer is under "".
        postprocessing: All that follows the last layer, such as box decoding and NMS.
    """

    layers: dict[str, float]
    postprocessing: float

    @property
    def postprocessing_share(self) -> float:
        total = self.postprocessing + sum(self.layers.values())
        return self.postprocessing / total if total else 0.0


def profile_of(runs: Iterable[Sequence[TimedOp]]) -> Profile:
    """From each op's shortest time, since whatever else the machine does can only add to it."""
    *others, ops = runs
    seconds = np.min([[op.seconds for op in run] for run in (*others, ops) if len(run) == len(ops)], axis=0).tolist()
    end = max((index + 1 for index, op in enumerate(ops) if op.is_layer), default=len(ops))
    layers: dict[str, float] = defaultdict(float)
    layer = ""
    for op, taken in zip(ops[:end], seconds, strict=False):
        layer = op.weight or layer
        layers[layer] += taken
    return Profile(dict(layers), sum(seconds[end:]))
