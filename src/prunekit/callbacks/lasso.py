"""LASSO pruning with reconstruction during `fit`."""

from collections.abc import Sequence
from typing import Any

from prunekit.callbacks.pruning import PruningCallback
from prunekit.pruning.lasso import LassoPruner
from prunekit.pruning.resources import Resource


class LassoPruningCallback(PruningCallback):
    """Chooses channels by LASSO and refits the next layers by least squares, in one cut; the rest of `fit` fine-tunes.

    >>> import pytorch_lightning as pl
    >>> trainer = pl.Trainer(max_epochs=9, callbacks=[LassoPruningCallback(prune_ratio=0.3)], logger=False)

    Args:
        prune_ratio: The share of its channels that every prunable group loses. Give this or `keep`.
        keep: The share of the cost that remains.
        resource: What `keep` counts: "flops", "params", "activations", "latency", or a `Resource`.
        samples: Training samples to calibrate on, over all ranks; an epoch if that has fewer.
        positions: Output positions that each layer takes from each sample.
        refine: After LASSO, swap kept and dropped channels while the refit improves. False is the paper's method.
        start_step: How many updates the weights have had when they are cut. 0 cuts those that you gave.
        round_to: Pruned widths are rounded down to multiples of this, which hardware runs faster.
        exclude: Globs on module paths. These modules keep their input and output widths.
        example_input: The input on which cost is measured; by default the first sample of the first batch.
        calibration_data: Batches like the training ones, to calibrate on in their place.
        min_group_keep: The least share of its width that each group keeps.
        ignore_outputs: Globs on the paths of the model's outputs, for those that may change width.
    """

    def __init__(
        self,
        *,
        prune_ratio: float | None = None,
        keep: float | None = None,
        resource: str | Resource = "flops",
        samples: int = 5000,
        positions: int = 10,
        refine: bool = True,
        start_step: int = 0,
        round_to: int = 8,
        exclude: Sequence[str] = (),
        example_input: Any = None,
        calibration_data: Any = None,
        min_group_keep: float = 0.0,
        ignore_outputs: Sequence[str] = (),
    ) -> None:
        pruner = LassoPruner(
            prune_ratio=prune_ratio,
            keep=keep,
            resource=resource,
            samples=samples,
            positions=positions,
            refine=refine,
            start_step=start_step,
            round_to=round_to,
            exclude=exclude,
            calibration_data=calibration_data,
            min_group_keep=min_group_keep,
            ignore_outputs=ignore_outputs,
        )
        super().__init__(pruner, example_input=example_input)
