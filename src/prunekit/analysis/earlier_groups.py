"""Carrying what an earlier analysis of the same, uncut model knew into a new one.

A wiring that depends on the step can be traced and rehearsed only while it lasts.
"""

import numpy as np

from prunekit.graph import Graph, Tracer
from prunekit.graph.reasons import REHEARSAL, RISK


def tie_as_before(tracer: Tracer, earlier: Graph) -> None:
    """Enter the ties and freezes behind `earlier` into a tracer that has not seen the passes which showed them."""
    first_label = np.zeros(len(earlier.group_of), int)
    for key in earlier.tensors.keys() & tracer.tensors.keys():
        for axis, units in earlier.tensors[key].items():
            labels = tracer.tensors[key][axis]
            if labels is not None:
                labels, units = labels[units > 0], units[units > 0]
                first_label[units] = np.where(first_label[units] > 0, first_label[units], labels)
                tracer.ledger.tie(labels, first_label[units])
    for name in earlier.layers.keys() & tracer.layers.keys():
        group_indices = earlier.group_of[earlier.layers[name].outputs]
        for group_index in np.unique(group_indices[group_indices < len(earlier.groups)]):
            if (reason := earlier.groups[group_index].freeze_reason) and reason.kind != RISK:
                tracer.ledger.freeze(tracer.layers[name].outputs[group_indices == group_index], reason)


def keep_rehearsed_limits(graph: Graph, earlier: Graph) -> None:
    before = {(group.name, group.size): group for group in earlier.groups}
    for group in graph.groups:
        if old := before.get((group.name, group.size)):
            group.fewest = max(group.fewest, old.fewest)
            if old.is_frozen_by(REHEARSAL) and not group.freeze_reason:
                group.freeze_reason = old.freeze_reason
