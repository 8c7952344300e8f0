"""Group Fisher pruning during `fit`."""

from collections.abc import Sequence
from typing import Any

import pytorch_lightning as pl

from prunekit.callbacks.pruning import PruningCallback
from prunekit.errors import ConfigError
from prunekit.pruning.fisher import GroupFisherPruner
from prunekit.pruning.resources import Resource
from prunekit.trainer.other_callbacks import checkpoint_folder, unused_path
from prunekit.utils.options import check_fraction


class GroupFisherPruningCallback(PruningCallback):
    """Removes the channels with the least Fisher information during the first part of `fit`; the rest fine-tunes.

    >>> trainer = pl.Trainer(max_epochs=9, callbacks=[GroupFisherPruningCallback(keep=0.5)], logger=False)

    Args:
        keep: The share of the cost that remains.
        resource: What the budget counts: "flops", "params", "activations", "latency", or a `Resource`.
        normalize: What a score is divided by: what the channel costs in "activations", "flops" or "params"; or "none".
        interval: Optimizer steps between pruning events.
        start_step: The step from which channels are scored.
        end_step: The step by which the budget is met; by default a third of the run. `channels_per_event` overrides it.
        channels_per_event: Channels to remove at each event; the paper takes 1. By default, as many as it takes.
        round_to: Pruned widths are multiples of this, which hardware runs faster.
        exclude: Globs on module paths. These modules keep their input and output widths.
        repair: After each event, refit the layers that lost inputs by least squares, and recalibrate BatchNorm.
        snapshots: Shares of the cost. On crossing each, a checkpoint `pruned-<percent>.ckpt` is written.
        stop_at_target: End the fit once the budget is met.
        example_input: The input on which cost is measured; by default the first sample of the first batch.
        min_group_keep: The least share of its width that each group keeps.
        ignore_outputs: Globs on the paths of the model's outputs, for those that may change width.
    """

    def __init__(
        self,
        *,
        keep: float = 0.5,
        resource: str | Resource = "flops",
        normalize: str = "activations",
        interval: int = 10,
        start_step: int = 0,
        end_step: int | None = None,
        channels_per_event: int | None = None,
        round_to: int = 8,
        exclude: Sequence[str] = (),
        repair: bool = False,
        snapshots: Sequence[float] = (),
        stop_at_target: bool = False,
        example_input: Any = None,
        min_group_keep: float = 0.0,
        ignore_outputs: Sequence[str] = (),
    ) -> None:
        pruner = GroupFisherPruner(
            keep=keep,
            resource=resource,
            normalize=normalize,
            interval=interval,
            start_step=start_step,
            end_step=end_step,
            channels_per_event=channels_per_event,
            round_to=round_to,
            exclude=exclude,
            repair=repair,
            min_group_keep=min_group_keep,
            ignore_outputs=ignore_outputs,
        )
        if not isinstance(snapshots, Sequence):
            raise ConfigError(f"snapshots takes a list of shares, such as (0.75, 0.5), not {snapshots!r}.")
        for share in snapshots:
            check_fraction("snapshots", share)
            if not keep <= share < 1:
                raise ConfigError(
                    f"The snapshot {share:g} would never be crossed. Give shares from keep={keep:g} to 1."
                )
        self.snapshots, self.stop_at_target = tuple(snapshots), stop_at_target
        super().__init__(pruner, example_input=example_input)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        trainer.should_stop |= self.done and self.stop_at_target

    def _after_cut(self, trainer: pl.Trainer, share_before: float) -> None:
        for share in self.snapshots:
            if self.pruner.share() <= share + 1e-12 < share_before:
                trainer.save_checkpoint(
                    unused_path(trainer, checkpoint_folder(trainer), f"pruned-{share * 100:g}.ckpt")
                )
        trainer.should_stop |= self.done and self.stop_at_target
