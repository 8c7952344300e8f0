"""Where a logged step does not fit the groups: it ties channels that they hold apart, or fixes a prunable width."""

import itertools
from typing import NamedTuple

import numpy as np
from torch import nn

from prunekit.analysis.analysis import Analysis
from prunekit.analysis.wiring.replay import leading_to, replay
from prunekit.analysis.wiring.step_log import StepLog, traced_key
from prunekit.graph import Tracer
from prunekit.graph.groups import UnitsByAxis
from prunekit.graph.layers import KINDS
from prunekit.graph.layouts import apply_layouts
from prunekit.graph.ledger import Axes, Birth, Labels, Ledger
from prunekit.graph.reasons import OP, RISK, FreezeReason
from prunekit.surgery.tensors import named_tensors


class Conflict(NamedTuple):
    """An op that does not fit the groups at these indices. `is_wrong`: the cuts so far have already broken it."""

    groups: list[int]
    what: str
    line: str
    is_wrong: bool


def find_conflicts(step: StepLog, analysis: Analysis, model: nn.Module) -> list[Conflict]:
    """Only the step's new ops are judged. The others have been traced and rehearsed."""
    ledger = _replayed(step, analysis, model)
    # An op that only feeds a log or a plot may see fewer channels.
    into_layers = (v.serial for entry in step.entries if entry.name in KINDS or entry.is_module for v in entry.inputs)
    matters = leading_to(step, [*step.results, *into_layers])
    matters.update(
        position for position in step.new if step.entries[position].name in KINDS or step.entries[position].is_module
    )

    root, judge = ledger.roots(), _Judge(analysis)
    # Ids past the units are those of new tensors, such as `zeros`. Each stands for the unit that it is tied to, if any.
    unit_of = np.where(np.arange(len(root)) < len(analysis.alive), np.arange(len(root)), root)
    conflicts = []
    for position, left, right, reason in ledger.set_aside:
        entry, units = step.entries[position], unit_of[left]
        if right is None:
            is_judged = position in matters
            found = judge.frozen(units if entry is step.failure else judge.but_last_heads(units)) if is_judged else None
        else:
            units, others = np.sort([units, unit_of[right]], axis=0)
            is_free = others >= len(analysis.alive)
            renamed = np.arange(len(root))
            renamed[others[is_free]] = units[is_free]
            unit_of = renamed[unit_of]
            found = judge.tied(units[~is_free], others[~is_free])
        if found and found[0]:
            what = reason.text if reason else f"meets other channels in `{entry.name}`"
            conflicts.append(Conflict(found[0], what, entry.line, found[1]))
    return conflicts


def _replayed(step: StepLog, analysis: Analysis, model: nn.Module) -> "_NewOpsLedger":
    tracer = _tracer_on_units(analysis, model)
    ledger = tracer.ledger = _NewOpsLedger(analysis, step)
    made_by: list[int] = []  # the entry behind each reshape whose ties wait for the end of the pass

    def begin(position: int) -> None:
        made_by.extend([ledger.position] * (len(tracer.factorings) - len(made_by)))
        while tracer.cropped:  # a bound past the end of today's axis may lie within the dense one
            units = tracer.cropped.pop()
            is_known = [
                analysis.groups[at].is_cropped for at in analysis.graph.groups_in(units[units < len(analysis.alive)])
            ]
            if not all(is_known):
                ledger.freeze(units, FreezeReason(OP, "is sliced by a bound that does not follow its width"))
        ledger.position = position

    replay(step, tracer, model, begin)
    factorings = tracer.factorings
    for position in [-1, *sorted(set(made_by) & set(step.new))]:
        own = (maker == position or (position == -1 and maker not in step.new) for maker in made_by)
        tracer.factorings, ledger.position = list(itertools.compress(factorings, own)), position
        apply_layouts(tracer)
        # The first round has dealt with the features.
        tracer.products = [product._replace(features=[]) for product in tracer.products]
    return ledger


def _tracer_on_units(analysis: Analysis, model: nn.Module) -> Tracer:
    """A tracer whose ids are the analysis's units, so that only what the groups do not foresee makes a tie."""

    def labels(axes: UnitsByAxis, ndim: int) -> Axes:
        return [analysis.left(axes[axis]) if axis in axes else None for axis in range(ndim)]

    tracer, graph = Tracer(), analysis.graph
    for key, (_, _, tensor) in named_tensors(model).items():
        axes = labels(graph.tensors.get(traced_key(graph, key), {}), tensor.ndim)
        # Weight norm's lengths have one entry for a whole axis of the weight.
        tracer.tensors[key] = [
            x if x is not None and len(x) == size else None for x, size in zip(axes, tensor.shape, strict=True)
        ]
    for end, calls in graph.boundaries.items():
        tracer.boundaries[end] = [{at: labels(x, max(x, default=0) + 1) for at, x in c.items()} for c in calls[:1]]
    return tracer


class _NewOpsLedger(Ledger):
    """Sets aside what the new ops tie and freeze."""

    def __init__(self, analysis: Analysis, step: StepLog) -> None:
        super().__init__()
        self.fresh(len(analysis.alive) - 1, Birth.LAYER)
        self._is_head = np.array([*(group.heads > 0 for group in analysis.groups), False])[analysis.graph.group_of]
        self.set_aside: list[tuple[int, Labels, Labels | None, FreezeReason | None]] = []
        self.position = -1  # of the entry that is being replayed
        self._new = set(step.new)

    def is_factor(self, labels: Labels) -> bool:
        """A unit that is a head needs no reshape to make it one."""
        return super().is_factor(labels) or bool(self._is_head[labels[labels < len(self._is_head)]].any())

    def tie(self, left: Labels, right: Labels) -> None:
        if self.position not in self._new:
            super().tie(left, right)
        elif (left != right).any():
            self.set_aside.append((self.position, left.ravel(), right.ravel(), None))

    def freeze(self, labels: Labels, reason: FreezeReason) -> None:
        if self.position in self._new:
            self.set_aside.append((self.position, labels.ravel(), None, reason))


class _Judge:
    """Each verdict is the groups that are concerned, and whether their cuts so far are wrong."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis, self.group_of = analysis, analysis.graph.group_of
        self.is_cut = analysis.counts() < [group.size for group in analysis.groups]

    def _groups(self, units: np.ndarray) -> list[int]:
        indices = np.unique(self.group_of[units[(units > 0) & (units < len(self.group_of))]]).tolist()
        groups = self.analysis.groups
        return [i for i in indices if self.is_cut[i] or not groups[i].freeze_reason or groups[i].is_frozen_by(RISK)]

    def but_last_heads(self, units: np.ndarray) -> np.ndarray:
        """A head that is left alone has no axis of its own, so the rules take its channels for fixed ones."""
        left = zip(self.analysis.groups, self.analysis.counts(), strict=True)
        last = [np.arange(group.first, group.units.stop) for group, count in left if group.heads and count == 1]
        return units[~np.isin(units, np.concatenate([units[:0], *last]))]

    def frozen(self, units: np.ndarray) -> tuple[list[int], bool]:
        indices = self._groups(units)
        return indices, bool(self.is_cut[indices].any())

    def tied(self, left: np.ndarray, right: np.ndarray) -> tuple[list[int], bool]:
        left, right = left[left != right], right[left != right]
        indices, is_cut = self.frozen(np.concatenate([left, right]))
        return indices, is_cut and not self._were_cut_alike(left, right)

    def _were_cut_alike(self, left: np.ndarray, right: np.ndarray) -> bool:
        """Whether two groups meet position by position, and happen to have lost the same positions."""
        sides = [np.unique(self.group_of[units]) for units in (left, right)]
        if not left.all() or any(len(side) > 1 for side in sides):
            return False
        first, second = (self.analysis.groups[side[0]] for side in sides)
        is_aligned = np.array_equal(left - first.first, right - second.first)
        return is_aligned and np.array_equal(self.analysis.alive[first.units], self.analysis.alive[second.units])
