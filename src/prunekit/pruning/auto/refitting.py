"""Refitting a model that has been cut, layer by layer, toward the dense model's maps."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from prunekit.pruning.calibration.branches import Activation
from prunekit.pruning.calibration.disk_cache import TensorDiskCache
from prunekit.pruning.calibration.layer_inputs import Consumer
from prunekit.pruning.reconstruction import Reconstruction
from prunekit.pruning.reconstruction.ridge_fit import FitRows, RidgeFit
from prunekit.surgery.tensors import named_tensors
from prunekit.utils.progress import Progress


def refit_in_forward_order(work: Reconstruction, readers: Sequence[Consumer], progress: Progress) -> None:
    """Each layer reads what the refitted layers ahead of it give, and so also makes up for their errors."""
    waiting = list(readers)
    while waiting:
        # Layers that do not feed one another take their turn in the same pass.
        unsettled = {name for reader in waiting for name in reader.layers}
        ready = [reader for reader in waiting if not (reader.depends_on() - {*reader.layers}) & unsettled]
        turn = (ready or waiting)[:1]
        for reader in ready[1:]:
            if work.fits_one_pass([*turn, reader]):
                turn.append(reader)
        with contextlib.closing(TensorDiskCache(memory_bytes=0)) as cache:
            _refit(work, turn, work.keys_that_change(waiting), cache)
        waiting = [reader for reader in waiting if reader not in turn]
        progress.advance(len(turn))


def _refit(work: Reconstruction, readers: Sequence[Consumer], changing: set[str], cache: TensorDiskCache) -> None:
    parts: Counter[str] = Counter()
    device = work.calibration.device

    def keep(reader: Consumer, rows: FitRows) -> None:
        if reader.activations:
            cache.put((reader.name, parts[reader.name]), rows)
            parts[reader.name] += 1

    def rows(name: str) -> Iterator[FitRows]:
        for part in range(parts[name]):
            yield FitRows(*(tensor.to(device) for tensor in cache.get((name, part))))

    regressions = work.measure(readers, against_dense=True, changing=changing, on_rows=keep)
    for reader in (reader for reader in readers if reader.name in regressions):
        fit = RidgeFit(regressions.pop(reader.name), work.analysis.alive)
        if reader.activations and not fit.regression.moments.left_out:
            stored = functools.partial(rows, reader.name)
            fit.match_activations(stored, _Activations(work, reader), work.calibration.ranks)
        work.assign(reader, *fit.result())


class _Activations:
    """Those of a reader's layers, side by side, for the channels that are left. A layer may have none."""

    def __init__(self, work: Reconstruction, reader: Consumer) -> None:
        like, self._parts = named_tensors(work.model)[reader.weights[0]].tensor, []
        for name in reader.layers:
            stays = work.stays(work.analysis.graph.layers[name].outputs)
            activation = reader.activations.get(name) or Activation.identity(len(stays))
            self._parts.append(activation.of_channels(stays, like))
        self.scale = torch.cat([part.scale for part in self._parts])

    def __call__(self, outputs: Tensor) -> Tensor:
        columns = outputs.split([len(part.scale) for part in self._parts], 1)
        return torch.cat([part(own) for part, own in zip(self._parts, columns, strict=True)], 1)
