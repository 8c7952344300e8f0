"""How much work each step of the automatic method is, in FLOPs, so that the time left is known from the start."""

import math
from collections.abc import Mapping, Sequence

from prunekit.analysis import Analysis
from prunekit.pruning.calibration.readers import Reader
from prunekit.pruning.calibration.regressions import Gatherer, columns_of, widths_of

_PER_CALL = 2e7  # the Python and the small ops around one call of a layer
_PER_UNIT = 2e7  # and around the going of one unit
_PER_VALUE = 300  # sampling, storing and loading one value of a row


class Effort:
    """Estimates for one model and its samples.

    Args:
        readers: Those of each group that is measured.
        held_out, probed: How many samples are held out, and how many of them a probe runs.
    """

    def __init__(
        self, analysis: Analysis, gatherer: Gatherer, readers: Mapping[int, list[Reader]], held_out: int, probed: int
    ) -> None:
        self.analysis, self.gatherer, self.readers = analysis, gatherer, readers
        self.held_out, self.probed = held_out, min(probed, held_out)
        self._samples = gatherer.calibration.samples / gatherer.calibration.ranks.size
        self._slice = self._samples / max(len(gatherer.calibration), 1)

    def _forward(self, samples: float, analysis: Analysis | None = None) -> float:
        flops = (analysis or self.analysis).cost("flops")
        return samples * (flops + _PER_CALL * len(self.analysis.graph.layers) / max(self._slice, 1))

    def _rows(self, reader: Reader) -> float:
        return self.gatherer.rows(reader) / self.gatherer.calibration.ranks.size

    def of_preparing(self, gradient_samples: int) -> float:
        """The dense outputs of the held-out samples, and the gradients, which are taken one sample at a time."""
        return self._forward(self.held_out + self.probed + 6 * gradient_samples) if self.held_out else 0.0

    def of_pass(self, readers: Sequence[Reader]) -> float:
        columns = {reader: columns_of(self.analysis, reader, to_order=True) for reader in readers}
        return self._forward(self._samples) + sum(self._rows(r) * n * (n + _PER_VALUE) for r, n in columns.items())

    def of_curve(self, group_index: int) -> float:
        """Its two probes run the half of the model that follows it, or all where it has to be cut for them."""
        group, total = self.analysis.groups[group_index], 0.0
        for reader in self.readers[group_index]:
            columns, outputs = columns_of(self.analysis, reader, to_order=True), sum(widths_of(self.analysis, reader))
            total += columns**2 * (6 * columns + 24 * outputs * reader.taps**0.5) + _PER_UNIT * group.size
        return total + self._forward(self.probed) * (1 if group.is_exact else 2)

    def of_probes(self, sites: int) -> float:
        return sites * self._forward(self.probed)

    def of_measuring(self, gradient_samples: int) -> float:
        readers = list(dict.fromkeys(reader for own in self.readers.values() for reader in own))
        return self.of_preparing(gradient_samples) + self.of_pass(readers) + sum(map(self.of_curve, self.readers))

    def of_refit(self, readers: Sequence[Reader], share: float) -> float:
        """Before the widths are known."""
        kept = math.sqrt(share)
        solves = (
            self._of_solve(r, kept * columns_of(self.analysis, r), kept * sum(widths_of(self.analysis, r)))
            for r in readers
        )
        return share * self._forward(self._samples) + sum(solves)

    def of_turns(self, cut: Analysis, readers: Sequence[Reader]) -> dict[Reader, float]:
        forward = self._forward(self._samples, cut) / max(len(readers), 1)
        return {r: forward + self._of_solve(r, columns_of(cut, r), sum(widths_of(cut, r))) for r in readers}

    def _of_solve(self, reader: Reader, columns: float, outputs: float) -> float:
        products = 14 if reader.activations else 2
        return self._rows(reader) * columns * (columns + products * outputs + _PER_VALUE) + columns**3
