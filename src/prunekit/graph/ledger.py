"""The tracer's book-keeping: which channels must go together, and which must stay."""

import copy
from enum import IntEnum

import numpy as np

from prunekit.graph.reasons import FreezeReason

Labels = np.ndarray
"""One id for each position along an axis. Id 0 is a position that can never be removed."""

Axes = list[Labels | None]
"""The labels of each axis of a tensor; None for an axis that pruning does not change."""


class Birth(IntEnum):
    """Where an id came from. Where two labelled axes compete, the higher one is taken for the channels."""

    FROZEN = 0
    FACTORY = 1
    PARAMETER = 2
    FACTOR = 3  # an axis that a reshape split off a layer's channels, and that is not the likeliest to shrink
    LAYER = 4


class Ledger:
    def __init__(self) -> None:
        self.size = 1
        self.freezes: list[tuple[Labels, FreezeReason]] = []
        self._births = np.zeros(1024, np.int8)
        self._parents = np.zeros(1024, int)
        self._ties: list[tuple[Labels, Labels]] = []

    def copy(self) -> "Ledger":
        clone = copy.copy(self)
        vars(clone).update({name: copy.copy(value) for name, value in vars(self).items()})
        return clone

    def fresh(self, count: int, birth: Birth, parents: Labels | int = 0) -> Labels:
        """New ids. Those that a reshape makes have `parents`: for each, one of the ids that it stands for."""
        labels = np.arange(self.size, self.size + count)
        self.size += count
        if self.size > len(self._births):
            self._births = np.concatenate([self._births, np.zeros(self.size, np.int8)])
            self._parents = np.concatenate([self._parents, np.zeros(self.size, int)])
        self._births[labels], self._parents[labels] = birth, parents
        return labels

    def is_factor(self, labels: Labels) -> bool:
        return bool(self._parents[labels].any())

    def origin(self, label: int) -> int:
        """An id that this one stands for, from before any reshape."""
        while self._parents[label]:
            label = self._parents[label]
        return label

    def rank(self, labels: Labels | None) -> int:
        return -1 if labels is None else int(self._births[labels].max(initial=0))

    def mark_produced(self, labels: Labels) -> None:
        self._births[labels[self._births[labels] != Birth.FROZEN]] = Birth.LAYER

    def tie(self, left: Labels, right: Labels) -> None:
        """Position by position; neither side may hold id 0."""
        differ = left != right
        if differ.any():
            self._ties.append((left[differ], right[differ]))

    def tie_rows(self, table: np.ndarray) -> Labels:
        """Tie all the ids in each row. Returns those that share a row with id 0, for the caller to freeze."""
        real = table != 0
        self.tie(np.broadcast_to(table.max(axis=1, keepdims=True), table.shape)[real], table[real])
        return table[~real.all(axis=1)].ravel()

    def freeze(self, labels: Labels, reason: FreezeReason) -> None:
        self.freezes.append((np.unique(labels), reason))
        self._births[labels] = Birth.FROZEN

    def roots(self) -> np.ndarray:
        """For each id, the smallest id that it is tied to, however indirectly."""
        root = np.arange(self.size)
        left, right = (np.concatenate([tie[side] for tie in self._ties] or [root[:0]]) for side in (0, 1))
        while len(left):
            np.minimum.at(root, np.maximum(left, right), np.minimum(left, right))
            while not np.array_equal(above := root[root], root):
                root = above
            left, right = root[left], root[right]
            apart = left != right
            left, right = left[apart], right[apart]
        return root
