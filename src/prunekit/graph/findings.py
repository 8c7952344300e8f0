"""What the traced passes have shown so far, in terms of the ledger's ids."""

from collections import defaultdict
from collections.abc import Collection
from enum import Enum
from typing import NamedTuple

import numpy as np

from prunekit.graph.groups import Layer
from prunekit.graph.ledger import Axes, Labels, Ledger
from prunekit.graph.outputs import OutputFilter
from prunekit.graph.reasons import FreezeReason
from prunekit.utils.nested import Address

_MOST_PARTS = 32  # for each module; later passes mostly repeat the first


class Factoring(NamedTuple):
    """A reshape between one axis of channels and several, such as (heads, head size), of which only one can shrink.

    Which one is decided when the groups are resolved, since only a later op shows that an axis holds heads.
    """

    table: np.ndarray  # the ids of the whole axis, in the shape of the factors
    factors: list[Labels]
    default: int  # the factor that shrinks unless attention says otherwise
    reason: FreezeReason  # for the others


class Product(NamedTuple):
    """A matrix product of two activations, as attention has two of."""

    heads: Labels | None  # an axis that both operands have, and that was split off a layer's channels
    features: list[Labels]  # the axes that are multiplied
    can_narrow: bool  # whether it would run with fewer channels in each head
    reason: FreezeReason
    mixes_values: bool  # whether channels pass through it. In a table of similarities they are all summed.


class Layout(Enum):
    """What an attention module loses."""

    HEADS = "whole heads, on their own"
    HEADS_WITH_EMBEDDING = "whole heads, each with as many channels of the embedding"
    HEAD_SIZE_WITH_EMBEDDING = "the same channels of every head, with those of the embedding"


class Findings:
    """The ties, freezes and layers of all passes so far.

    Attributes:
        tensors: The labels of the parameters and saved buffers, by state_dict key.
        buffers: Those of the constant buffers that are not saved.
        parts: By module path, the axes that its own code made by dividing channels, each with "split" or "reshape".
        cropped: Axes that a slice takes whole, by a bound that may shrink faster than they do.
        normalised: Axes that a statistic is taken over, as by a LayerNorm.
        layouts: By module path, where it is not `Layout.HEADS`. The rehearsal fills it in.
    """

    def __init__(self, excluded: Collection[str] = (), ignore_outputs: Collection[str] = ()) -> None:
        self.excluded, self.outputs = set(excluded), OutputFilter(ignore_outputs)
        self.ledger = Ledger()
        self.tensors: dict[str, Axes] = {}
        self.buffers: dict[str, Labels] = {}
        self.layers: dict[str, Layer] = {}
        self.factorings: list[Factoring] = []
        self.products: list[Product] = []
        self.layouts: dict[str, Layout] = {}
        self.parts: dict[str, list[tuple[str, Labels]]] = defaultdict(list)
        self.cropped: list[Labels] = []
        self.normalised: list[Labels] = []
        self.used: set[str] = set()
        self.called: set[str] = set()
        self.boundaries: dict[tuple[str, bool], list[dict[Address, Axes]]] = {}

    def add_part(self, path: str, made_by: str, labels: Labels) -> None:
        if len(self.parts[path]) < _MOST_PARTS:
            self.parts[path].append((made_by, labels))
