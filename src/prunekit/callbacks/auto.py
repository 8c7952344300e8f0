"""The recommended pruner, during `fit`."""

from collections.abc import Sequence
from typing import Any

from prunekit.callbacks.pruning import PruningCallback
from prunekit.pruning.auto.pruner import AutoPruner
from prunekit.pruning.resources import Resource


class AutoPruningCallback(PruningCallback):
    """Measures what each group is worth, chooses the widths and refits, in one cut; the rest of `fit` fine-tunes.

    >>> import pytorch_lightning as pl
    >>> trainer = pl.Trainer(max_epochs=9, callbacks=[AutoPruningCallback(keep=0.5)], logger=False)

    Args:
        keep: The share of the cost that remains; by default half.
        resource: What `keep` counts: "flops", "params", "activations", or a `Resource`.
        samples: Training samples to calibrate on, over all ranks; an epoch if that has fewer.
        calibration_data: Batches like the training ones, to calibrate on in their place.
        start_step: The cut follows this optimizer step, counted from 0.
        round_to: Pruned widths are multiples of this, which hardware runs faster.
        exclude: Globs on module paths. These modules keep their input and output widths.
        min_group_keep: The least share of its width that each group keeps.
        ignore_outputs: Globs on the paths of the model's outputs, for those that may change width.
        example_input: The input on which cost is measured; by default the first sample of the first batch.
    """

    _pruner_attributes = ("samples", "moved")

    def __init__(
        self,
        keep: float | None = None,
        *,
        resource: str | Resource = "flops",
        samples: int = 512,
        calibration_data: Any = None,
        start_step: int = 0,
        round_to: int = 8,
        exclude: Sequence[str] = (),
        min_group_keep: float = 0.0,
        ignore_outputs: Sequence[str] = (),
        example_input: Any = None,
    ) -> None:
        pruner = AutoPruner(
            keep=keep,
            resource=resource,
            samples=samples,
            calibration_data=calibration_data,
            start_step=start_step,
            round_to=round_to,
            exclude=exclude,
            min_group_keep=min_group_keep,
            ignore_outputs=ignore_outputs,
        )
        super().__init__(pruner, example_input=example_input)
