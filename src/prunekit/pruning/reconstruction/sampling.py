"""Rounds of passes over the calibration samples, which give sampled rows of what layers read and write."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from prunekit.graph import Graph
from prunekit.pruning.calibration import Calibration
from prunekit.pruning.calibration.layer_inputs import Consumer
from prunekit.pruning.calibration.passes import Executor, SeenCall, choose_path
from prunekit.pruning.calibration.patches import SampledPositions
from prunekit.pruning.calibration.prefix_cache import PrefixCache
from prunekit.pruning.calibration.residuals import Branch, ResidualPass
from prunekit.pruning.calibration.samples import Batch
from prunekit.surgery.tensors import named_tensors
from prunekit.utils.failures import raise_machine_failure


@dataclass
class Rows:
    """One call of a layer, at the sampled positions."""

    spots: SampledPositions
    patches: Tensor | None
    outputs: Tensor
    shortcut: Tensor | float = 0.0  # what its branch is added to, in the units of its outputs


RowsByLayer = dict[str, list[Rows]]


class RowSampler:
    """Runs a model for the rows of some of its layers.

    Attributes:
        last_seen: Each layer's weight and bias in the last round, since they may be computed.
        after_batch: To show progress.
    """

    def __init__(self, calibration: Calibration, graph: Graph, positions: Callable[[str], int]) -> None:
        self.calibration, self.graph, self.positions = calibration, graph, positions
        self.last_seen: dict[str, tuple[Tensor, Tensor | None]] = {}
        self.after_batch: Callable[[], None] | None = None
        self._prefixes = PrefixCache()
        self._can_skip, self._changing = calibration.device.type == "cpu", set[str]()
        calibration.cleanup.callback(self._prefixes.clear)

    def note_change(self, keys: Collection[str]) -> None:
        """Call it when these tensors of the model change."""
        if not self._changing.issuperset(keys):
            self._prefixes.clear()

    def rows(
        self,
        model: nn.Module,
        readers: Sequence[Consumer],
        with_patches: Collection[str],
        *,
        with_shortcuts: bool,
        changing: Collection[str] | None = None,
        take_patches: Callable[[str, Tensor], None] | None = None,
    ) -> Iterator[tuple[Batch, RowsByLayer]]:
        """One round.

        Args:
            changing: The keys of all tensors that may yet change. Later rounds skip what precedes them.
            take_patches: Gets each layer's patches at once, so that a pass over many layers need not hold them all.
                Not with `changing`, which may repeat a pass.
        """
        self.last_seen.clear()
        if changing is not None and self._can_skip:
            tensors = named_tensors(model)
            self._changing = {*changing, *(self.graph.layers[name].weight for r in readers for name in r.layers)}
            self._prefixes.start_round([tensors[key].tensor for key in self._changing & tensors.keys()])
        for training in sorted({reader.training for reader in readers}):
            choose_path(model, training=training)
            own = [reader for reader in readers if reader.training == training]
            run = self._runner(model, own, with_patches, with_shortcuts, take_patches)
            for number, batch in enumerate(self.calibration):
                if self.after_batch:
                    self.after_batch()
                if changing is None or not self._can_skip:
                    yield batch, run(batch, None)
                    continue
                try:
                    found = run(batch, self._prefixes.executor((batch.key, training)))
                except Exception as error:  # if the model is at fault, the plain pass raises it again
                    raise_machine_failure(error)
                    found = None
                # Native code that torch does not announce would read the skipped ops' empty results.
                if found is None or number == 0:
                    plain = run(batch, None)
                    if found is None or not _same(found, plain):
                        self._can_skip, found = False, plain
                        self._prefixes.clear()
                yield batch, found

    def _runner(
        self,
        model: nn.Module,
        readers: Sequence[Consumer],
        with_patches: Collection[str],
        with_shortcuts: bool,
        take_patches: Callable[[str, Tensor], None] | None,
    ) -> Callable[[Batch, Executor | None], RowsByLayer]:
        found: RowsByLayer = defaultdict(list)
        running: list[Batch] = []

        def visit(seen: SeenCall) -> None:
            axis, positions = self.graph.layers[seen.name].batch_axis, self.positions(seen.name)
            spots = SampledPositions(seen.window, seen.output, axis, running[0], positions, seen.number)
            patches = spots.patches(seen.call) if seen.name in with_patches else None
            if take_patches and patches is not None:
                take_patches(seen.name, patches)
                patches = None
            found[seen.name].append(Rows(spots, patches, spots.outputs(seen.output)))
            self.last_seen[seen.name] = seen.call.weight, seen.call.bias

        def visit_add(branch: Branch, shortcut: Tensor) -> None:
            rows = found[branch.layer][branch.number]
            rows.shortcut = rows.spots.outputs(branch.pulled_back(shortcut))

        wanted = {name: reader.calls for reader in readers for name in reader.layers}
        followed = {name for reader in readers if with_shortcuts and reader.follows_dense for name in reader.shortcuts}
        layer_pass = ResidualPass(model, wanted, visit, followed, visit_add)

        def run(batch: Batch, executor: Executor | None) -> RowsByLayer:
            running[:] = [batch]
            found.clear()
            layer_pass.run(batch, executor=executor)
            return found.copy()

        return run


def _same(first: RowsByLayer, second: RowsByLayer) -> bool:
    def values(found: RowsByLayer) -> list[Tensor]:
        return [rows.outputs + rows.shortcut for calls in found.values() for rows in calls]

    ours, theirs = values(first), values(second)
    return len(ours) == len(theirs) and all(
        a.shape == b.shape and torch.allclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True)
        for a, b in zip(ours, theirs, strict=True)
    )
