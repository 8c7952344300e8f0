"""The base of the pruners that cut once."""

from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer

from prunekit.checkpoint.plan import Plan
from prunekit.pruning.pruner import Pruner


class OneShotPruner(Pruner):
    """Base of the methods that calibrate on unlabelled data, and meet the budget in one cut."""

    needs_data = True

    def prune(self, inputs: Iterable[Any], *optimizers: Optimizer, progress: bool = True) -> Plan:
        """Shrink the model in place, and these optimizers' state. After an error they are untouched.

        Args:
            inputs: Batches in the form of `example_input`, without labels. They are read once, up to `samples`.
            optimizers: Any that already hold the model's parameters.
            progress: Show a progress bar.
        """
        if not self.done:
            given, self.calibration_data = self.calibration_data, inputs
            self.run.progress = progress and self.run.ranks.rank == 0
            try:
                self._cut_now(optimizers)
            finally:
                self.calibration_data = given
        return self.plan
