"""What a method hands back: a cut, and the weights that make up for it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from prunekit.graph.groups import Units
from prunekit.surgery.tensors import named_tensors


@dataclass
class Repair:
    """The units that go, and the values that tensors take once they have gone, by state_dict key.

    `moved` is how far the model's outputs move by it, relative to their spread, if the method has measured that.
    """

    units: Units
    values: dict[str, Tensor]
    moved: float | None = None
    agreement: float | None = None

    @torch.no_grad()
    def write(self, model: nn.Module, averages: Sequence[nn.Module] = ()) -> None:
        """Into a model that has been cut. Averages of its weights move by as much, so they stay averages."""
        own, others = named_tensors(model), [named_tensors(average) for average in averages]
        for key, value in self.values.items():
            tensor = own[key].tensor
            for average in (places[key].tensor for places in others):
                moved = value + (average.to(value) - tensor) if isinstance(tensor, nn.Parameter) else value
                average.copy_(moved)
            tensor.copy_(value)
