"""Handing a Trainer's validations to a pruner that goes in stages."""

import statistics

import pytorch_lightning as pl
from torch import Tensor

from prunekit.checkpoint.plan import Plan
from prunekit.errors import ConfigError
from prunekit.pruning.auto.stages import StagedPruner
from prunekit.surgery.tensors import named_tensors
from prunekit.trainer.distributed import ranks_of
from prunekit.trainer.run import validations_left
from prunekit.trainer.validation import is_whole_validation
from prunekit.utils.names import listing


class StageScores:
    """Call each method on every rank."""

    def __init__(self, pruner: StagedPruner) -> None:
        self.pruner = pruner
        self._weights: dict[str, Tensor] | None = None

    def check_run(self, trainer: pl.Trainer) -> None:
        self.pruner.validations_left = validations_left(trainer)
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        if self.pruner.dense_score is None:
            raise ConfigError(
                f"max_drop needs the dense model's {self.pruner.monitor!r}, and no validation has run. "
                "Give the module a validation_step, and the fit a validation loader."
            )
        if self.pruner.validations_left == 0 and not trainer.global_step:
            raise ConfigError("The run ends before its first validation, so max_drop can accept no cut. Train longer.")

    def keep_weights(self, trainer: pl.Trainer) -> None:
        """Call it during a validation: weight averaging swaps the validated weights out again before that ends."""
        if self._weights is None and is_whole_validation(trainer):
            tensors = named_tensors(trainer.lightning_module)
            self._weights = {key: slot.tensor.detach().to("cpu", copy=True) for key, slot in tensors.items()}

    def read(self, trainer: pl.Trainer) -> None:
        weights, self._weights = self._weights, None
        logged = {name: float(value) for name, value in trainer.callback_metrics.items() if value.numel() == 1}
        # Without sync_dist each rank has scored its own share, and all must decide alike.
        by_rank = ranks_of(trainer).gathered(logged)
        names = dict.fromkeys(name for own in by_rank for name in own)
        metrics = {name: statistics.fmean(own[name] for own in by_rank if name in own) for name in names}
        if self.pruner.monitor not in metrics:
            raise ConfigError(
                f"monitor={self.pruner.monitor!r} is not logged during validation. "
                f"The metrics that are: {listing(list(map(repr, metrics)), 20) or 'none'}."
            )
        if weights is None or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        self.pruner.validated(trainer.global_step, metrics, weights, Plan.of(trainer.lightning_module))
