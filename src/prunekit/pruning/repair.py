"""Repairing a cut that any method has chosen: a least-squares refit, then BatchNorm recalibration."""

from torch import nn

from prunekit.analysis import Analysis
from prunekit.graph.groups import Units
from prunekit.pruning.calibration import Calibration, Repair
from prunekit.pruning.calibration.batch_norm import recalibrate_norms
from prunekit.pruning.calibration.readers import readers_of, survey
from prunekit.pruning.calibration.reconstruction import Reconstruction
from prunekit.pruning.calibration.regressions import Gatherer, check_memory
from prunekit.utils.isolation import isolated

_PATCHES = 4096  # for each call of a layer, where its maps have that many positions


def repair(model: nn.Module, analysis: Analysis, units: Units, calibration: Calibration) -> Repair:
    """What `model`'s tensors should be once `units` are cut. Neither the model nor the analysis is changed.

    Every reader is fitted to its own outputs before the cut, so that one pass serves many layers. LASSO's order,
    in which each layer also makes up for those ahead of it, takes a round a layer: too much for every event.
    """
    alive = analysis.alive.copy()
    alive[units] = False
    with isolated():
        found = survey(calibration, readers_of(analysis.graph, analysis.graph.groups_in(units)))
        check_memory(analysis, found.readers, calibration.device)
        gatherer = Gatherer(calibration, analysis, lambda _: max(1, _PATCHES // calibration.samples))
        work = Reconstruction(gatherer, analysis, found)
        work.refit_to_own_outputs(work.readers, alive, follows_noise=False)
        work.cut(alive)
        recalibrate_norms(work, model, calibration.whole())
    return work.result()
