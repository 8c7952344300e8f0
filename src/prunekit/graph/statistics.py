"""Telling a mean or a maximum over channels that normalises or gates them from one that pools them.

A statistic that is applied to its own channels again, as in a hand-written LayerNorm or CBAM's spatial gate, works on
any number of them. Any other is a result of its own, such as a loss or a pooled output, and its channels must stay.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from prunekit.graph.ledger import Axes, Labels, Ledger
from prunekit.graph.reasons import FreezeReason


@dataclass(eq=False)
class _Statistic:
    labels: Labels
    reason: FreezeReason
    is_applied: bool = False
    is_returned: bool = False
    met: list[Labels] = field(default_factory=list)  # other axes of its length, which may prove to be tied to its own


class ChannelStatistics:
    """Follows each statistic of one pass until it meets its channels again."""

    def __init__(self) -> None:
        self._all: list[_Statistic] = []
        # For each tensor: the statistics that it is computed from, and whether a layer lies between.
        self._sources = WeakIdKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._all)

    def channels(self) -> list[Labels]:
        """The channels that any statistic has been taken over."""
        return [statistic.labels for statistic in self._all]

    def add(self, labels: Labels, reason: FreezeReason, results: Sequence[Tensor]) -> None:
        """`results` are reduced over the channels `labels`, which `reason` freezes unless they are applied."""
        self._all.append(_Statistic(labels, reason))
        for result in results:
            self._sources.setdefault(result, {})[self._all[-1]] = False

    def follow(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], meets: Axes, is_layer: bool) -> None:
        """One op. `meets` are the axes to which it applies its inputs, position by position."""
        passed_on: dict[_Statistic, bool] = {}
        for tensor in inputs:
            for statistic, past_layer in self._sources.get(tensor, {}).items():
                as_long = [labels for labels in meets if labels is not None and len(labels) == len(statistic.labels)]
                if any(np.array_equal(labels, statistic.labels) for labels in as_long):
                    statistic.is_applied = True
                else:
                    statistic.met += as_long
                    passed_on[statistic] = (is_layer or past_layer) and passed_on.get(statistic, True)
        for output in outputs:
            if passed_on:
                self._sources[output] = dict(passed_on)
            else:
                self._sources.pop(output, None)

    def note_output(self, tensor: Tensor) -> None:
        """The model returns `tensor`. A gate that a layer has made from a statistic is not that statistic."""
        for statistic, past_layer in self._sources.get(tensor, {}).items():
            statistic.is_returned |= not past_layer

    def freeze_pooled(self, ledger: Ledger) -> None:
        """At the end of the pass."""
        root = ledger.roots() if any(statistic.met for statistic in self._all) else np.zeros(0, int)
        for statistic in self._all:
            is_tied = any(np.array_equal(root[labels], root[statistic.labels]) for labels in statistic.met)
            if statistic.is_returned or not (statistic.is_applied or is_tied):
                ledger.freeze(statistic.labels, statistic.reason)
