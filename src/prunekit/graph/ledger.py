"""The tracer's book-keeping: which channels must go together, and which must stay."""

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
    LAYER = 3


class Ledger:
    def __init__(self) -> None:
        self.size = 1
        self.freezes: list[tuple[Labels, FreezeReason]] = []
        self._births = np.zeros(1024, np.int8)
        self._ties: list[tuple[Labels, Labels]] = []

    def fresh(self, count: int, birth: Birth) -> Labels:
        labels = np.arange(self.size, self.size + count)
        self.size += count
        if self.size > len(self._births):
            self._births = np.concatenate([self._births, np.zeros(self.size, np.int8)])
        self._births[labels] = birth
        return labels

    def rank(self, labels: Labels | None) -> int:
        return -1 if labels is None else int(self._births[labels].max(initial=0))

    def mark_produced(self, labels: Labels) -> None:
        self._births[labels[self._births[labels] != Birth.FROZEN]] = Birth.LAYER

    def tie(self, left: Labels, right: Labels) -> None:
        """Position by position; neither side may hold id 0."""
        differ = left != right
        if differ.any():
            self._ties.append((left[differ], right[differ]))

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
