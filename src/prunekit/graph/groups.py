"""The result of tracing, as plain data.

A *unit* is the smallest set of channels that can go: one channel of a residual stream in every layer that touches it,
or a whole group of a grouped convolution. Units are numbered from 1; unit 0 stands for whatever can never go.
A *group* is the units that sit in the same tensors, and so are interchangeable in cost.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from prunekit.graph.reasons import FreezeReason
from prunekit.graph.structure import Structure
from prunekit.surgery.cut import Cut, KeptAxes
from prunekit.utils.nested import Address

Units = np.ndarray
UnitsByAxis = dict[int, Units]


@dataclass
class Group:
    """Channels that are pruned together.

    Attributes:
        name: The path of the first layer that produces them.
        width: How many of that layer's output channels they were when traced.
        freeze_reason: Why they cannot be pruned, or None if they can. `frozen_because` is the same in words.
        members: The paths of the modules whose tensors hold them.
        first, size: The number of the first unit, and how many there are.
        fewest: How many units must remain.
        is_cropped: Whether a slice takes all of them, by a bound that may shrink faster than they do.
        narrowest: The greatest common divisor of the channels that a unit has in each layer that reads or writes it.
            It is below `unit_width` where the output is cut into chunks or gates. 0 in format 1.
        heads, head_size: If they are attention heads, how many there were when traced and how wide each is; else 0.
            A unit is one head, or in grouped-query attention the heads that share their keys.
        is_embedding: Whether attention reads them. With `heads`, each head takes its share of the embedding along.
        narrows_attention: Whether they are an embedding that takes the channels within attention heads with it.
        is_exact: Whether cutting them equals zeroing the weights that read them. Not so under a LayerNorm.
        held_by: The paths of the outputs that they reach, if layers read them and the step does not.
    """

    name: str
    width: int
    freeze_reason: FreezeReason | None
    members: list[str] = field(repr=False)
    first: int = field(repr=False)
    size: int = field(repr=False)
    fewest: int = field(default=1, repr=False)
    narrows_attention: bool = field(default=False, repr=False)
    is_cropped: bool = field(default=False, repr=False)
    narrowest: int = field(default=0, repr=False)
    heads: int = field(default=0, repr=False)
    head_size: int = field(default=0, repr=False)
    is_embedding: bool = field(default=False, repr=False)
    is_exact: bool = field(default=False, repr=False)
    held_by: list[str] = field(default_factory=list, repr=False)

    @property
    def frozen_because(self) -> str | None:
        return None if self.freeze_reason is None else str(self.freeze_reason)

    def is_frozen_by(self, kind: str) -> bool:
        return self.freeze_reason is not None and self.freeze_reason.kind == kind

    def stride(self, round_to: int) -> int:
        """The fewest units whose channels are a multiple of `round_to` in every layer. Heads go one at a time."""
        return 1 if self.heads else round_to // math.gcd(round_to, self.unit_width, self.narrowest)

    @property
    def units(self) -> slice:
        return slice(self.first, self.first + self.size)

    @property
    def unit_width(self) -> int:
        return self.width // self.size


@dataclass
class Layer:
    """A convolution or a linear map, with the unit of each of its input and output channels."""

    name: str
    module: str  # the innermost module that was running
    weight: str  # the state_dict key of its weight, or of what its weight is computed from
    kind: str  # "conv", "conv_transpose", "linear" or "matmul"
    groups: int
    rank: int  # how many spatial axes its kernel has
    batch_axis: int
    inputs: Units
    outputs: Units


@dataclass
class Graph:
    """It describes the model as it was traced. A mask over the units, `alive`, says what is left of that."""

    groups: list[Group]
    layers: dict[str, Layer]  # in the order of their first calls
    tensors: dict[str, UnitsByAxis]  # by state_dict key
    boundaries: dict[tuple[str, bool], list[dict[Address, UnitsByAxis]]]  # by module path and "is the input"
    unseen: dict[str, list[int]]  # the modules that never ran, with the widths of their tensors
    attributes: dict[str, Units] = field(default_factory=dict)  # the parents' numbers, each a count of these units
    structure: Structure | None = None  # of the pass that cost is measured on; formats 1 and 2 have none

    @cached_property
    def group_of(self) -> np.ndarray:
        """Each unit's index in `groups`; `len(groups)` for unit 0."""
        return np.repeat([len(self.groups), *range(len(self.groups))], [1, *(group.size for group in self.groups)])

    def all_alive(self) -> np.ndarray:
        return np.ones(len(self.group_of), bool)

    def counts(self, alive: np.ndarray) -> np.ndarray:
        """How many units each group has left."""
        return np.bincount(self.group_of[alive], minlength=len(self.groups) + 1)[:-1]

    def groups_in(self, units: Units) -> list[int]:
        """The indices in `groups` of the prunable groups among `units`."""
        indices = np.unique(self.group_of[units[units > 0]]).tolist()
        return [index for index in indices if self.groups[index].freeze_reason is None]

    def cut(self, before: np.ndarray, after: np.ndarray) -> Cut:
        """The indices that take a model with the units `before` to one with the units `after`."""

        def kept(axes: UnitsByAxis) -> KeptAxes:
            stays = {axis: after[units[before[units]]] for axis, units in axes.items()}
            return {axis: np.flatnonzero(mask).tolist() for axis, mask in stays.items() if not mask.all()}

        def kept_at(path: str, is_input: bool) -> list[dict[Address, KeptAxes]]:
            calls = self.boundaries.get((path, is_input), [])
            return [{address: kept(axes) for address, axes in call.items()} for call in calls]

        tensors = {key: changed for key, axes in self.tensors.items() if (changed := kept(axes))}
        counted = ((key, int(before[units].sum()), int(after[units].sum())) for key, units in self.attributes.items())
        return Cut(tensors, kept_at, {key: new for key, old, new in counted if new != old})
