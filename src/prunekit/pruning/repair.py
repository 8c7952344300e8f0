"""Repairing a cut that any method has chosen: a least-squares refit, then BatchNorm recalibration."""

from torch import nn

from prunekit.analysis import Analysis
from prunekit.graph.groups import Units
from prunekit.pruning.calibration import Calibration
from prunekit.pruning.calibration.batch_norm import learning_norms, recalibrate
from prunekit.pruning.calibration.layer_inputs import layer_inputs
from prunekit.pruning.reconstruction import Reconstruction, Repair
from prunekit.pruning.reconstruction.refitting import consumers_of
from prunekit.utils.isolation import isolated

_PATCHES = 4096  # for each call of a layer, where its maps have that many positions


def repair(model: nn.Module, analysis: Analysis, units: Units, calibration: Calibration) -> Repair:
    """What `model`'s tensors should be once `units` are cut. Neither the model nor the analysis is changed.

    Every consumer is fitted to its own outputs before the cut, so that one pass serves many layers. LASSO's order,
    in which each layer also makes up for those ahead of it, takes a pass a layer: too much for every event.
    """
    places = set(analysis.graph.groups_in(units))
    slices = calibration.subset()
    readers = layer_inputs(slices, consumers_of(analysis, places))
    work = Reconstruction(slices, analysis, readers, positions=max(1, _PATCHES // calibration.samples))
    alive = analysis.alive.copy()
    alive[units] = False
    with isolated():
        work.refit_to_own_outputs(work.readers, alive)
    work.cut(alive)
    return work.result(also=recalibrate(work.model, learning_norms(model), calibration))
