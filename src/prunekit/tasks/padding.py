"""Leaving out of a metric the samples that a distributed sampler repeats to even out the ranks."""

import pytorch_lightning as pl
from torch.utils.data import DistributedSampler


class SamplerPadding:
    """Follows one rank's batches through a validation or test epoch. The repeated samples are a rank's last."""

    def __init__(self) -> None:
        self.seen = 0

    def real_samples(self, trainer: pl.Trainer, batch_idx: int, size: int) -> int:
        """How many of this batch's `size` samples, from the first, no other rank has."""
        before = self.seen if batch_idx else 0
        self.seen = before + size
        loader = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        loader = loader[0] if isinstance(loader, list | tuple) else loader
        for holder in (loader, getattr(loader, "batch_sampler", None)):
            if isinstance(sampler := getattr(holder, "sampler", None), DistributedSampler):
                total = len(sampler.dataset)  # type: ignore[arg-type]
                return max(0, min(size, len(range(sampler.rank, total, sampler.num_replicas)) - before))
        return size
