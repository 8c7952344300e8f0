"""The method of `AutoPruner`: measure each group, choose the widths, cut, and refit in forward order."""

import math
from collections.abc import Mapping

import numpy as np

from prunekit.analysis import Analysis
from prunekit.pruning.auto.norms import align_norms
from prunekit.pruning.auto.outputs import OutputError
from prunekit.pruning.auto.refitting import refit_in_forward_order
from prunekit.pruning.auto.sensitivity import Curve, Sensitivity
from prunekit.pruning.calibration import Calibration
from prunekit.pruning.calibration.layer_inputs import Consumer, layer_inputs
from prunekit.pruning.reconstruction import Reconstruction, Repair
from prunekit.pruning.reconstruction.refitting import KINDS
from prunekit.utils.progress import Progress

HELD_OUT = 16  # samples on which cuts are tried, and which no refit sees
GRADIENT_SAMPLES, NORM_SAMPLES = 32, 64
ROWS_PER_COLUMN, FEWEST_ROWS = 10, 8192  # of the patches that a layer's statistics aim at


class AutoMethod:
    """The steps, in order: `measure`, then `refit` to the widths that were chosen from that. All work is on copies."""

    def __init__(self, analysis: Analysis, calibration: Calibration, progress: Progress) -> None:
        self.analysis, self.progress, graph = analysis, progress, analysis.graph
        held_out = min(HELD_OUT, calibration.samples // 8)
        held_out = 0 if held_out < calibration.ranks.size else held_out
        self.fitting, self._has_held_out = calibration.subset(held_out), held_out > 0
        layers = layer_inputs(
            self.fitting, [name for name, layer in graph.layers.items() if layer.kind in KINDS], follow_outputs=True
        )
        self.error = OutputError(calibration.subset(0, held_out or None), graph, layers)
        # A layer with no prunable side is left as it is: it may be excluded, or a teacher's.
        readers = [
            reader
            for reader in layers
            if (first := graph.layers[reader.name]).groups == 1
            and (graph.groups_in(first.inputs) or all(graph.groups_in(graph.layers[n].outputs) for n in reader.layers))
        ]
        positions = {name: self._positions(reader) for reader in readers for name in reader.layers}
        self.work = Reconstruction(self.fitting, analysis, readers, positions.__getitem__)

    def _positions(self, reader: Consumer) -> int:
        columns = len(self.analysis.left(self.analysis.graph.layers[reader.name].inputs)) * reader.taps
        return math.ceil(max(FEWEST_ROWS, ROWS_PER_COLUMN * columns) / self.fitting.samples)

    def measure(self, floors: np.ndarray) -> dict[int, Curve]:
        """The curve of each group that is wider than its floor, by its place."""
        analysis, work = self.analysis, self.work
        spare = {place: int(units) for place, units in enumerate(analysis.counts() - floors) if units > 0}
        widths = {
            name: len(analysis.left(analysis.graph.layers[name].outputs))
            for reader in work.readers
            for name in reader.layers
        }
        weights = self.error.output_weights(self.fitting.subset(0, GRADIENT_SAMPLES, size=1), widths)
        remember = [reader for reader in work.readers if reader.follows_dense and reader.weights]
        return dict(Sensitivity(work, self.error, weights).curves(spare, remember, self.progress))

    def _gains(self, reader: Consumer, losing: set[str]) -> bool:
        """A layer that keeps its inputs can only undo earlier errors, which takes several rows for each weight."""
        has_rows = self.work.rows_seen.get(reader.name, math.inf) >= 3 * len(self.work.units(reader))
        return reader.name in losing or (has_rows and bool(losing & reader.depends_on()))

    def refit(self, curves: Mapping[int, Curve], counts: np.ndarray) -> Repair:
        """Cut the groups down to `counts`, and bring each layer back toward the dense model's, in forward order."""
        work, graph = self.work, self.analysis.graph
        was_alive, alive = work.analysis.alive, work.analysis.alive.copy()
        for place, gone in enumerate(self.analysis.counts() - counts):
            if gone:
                alive[curves[place].units[:gone]] = False
        work.sampler.after_batch = None
        losing = {n for n, layer in graph.layers.items() if (was_alive & ~alive)[layer.inputs].any()}
        unmatched = [r for r in work.readers if not r.follows_dense or work.folding(r) is not None]
        work.refit_to_own_outputs([reader for reader in unmatched if reader.name in losing], alive)
        work.cut(alive)
        matched = [
            reader
            for reader in work.readers
            if reader.weights and reader not in unmatched and self._gains(reader, losing)
        ]
        self.progress.stage("Refitting layers", 0.45, len(matched))
        refit_in_forward_order(work, matched, self.progress)
        align_norms(work, self.fitting.subset(0, NORM_SAMPLES))
        result = work.result()
        if self.error.has_outputs and self._has_held_out:  # on the refit's own samples it would flatter
            result.moved = math.sqrt(self.error.squared(work.model))
        return result
