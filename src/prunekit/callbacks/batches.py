"""Reading the training data a second time, without the Trainer's own iterator noticing."""

import copy
import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, IterableDataset

from prunekit.callbacks.base import is_lightning
from prunekit.errors import UnsupportedError
from prunekit.scratch import forked_rng


def check_rereadable(trainer: pl.Trainer, remedy: str) -> None:
    combined = trainer.fit_loop._combined_loader
    for loader in combined.flattened if combined is not None else ():
        source = loader.dataset if isinstance(loader, DataLoader) else loader
        is_stream = source is loader or isinstance(source, IterableDataset)
        holds_iterator = any(isinstance(value, Iterator) for value in getattr(source, "__dict__", {}).values())
        if isinstance(loader, Iterator) or (is_stream and holds_iterator):
            raise UnsupportedError(
                f"Calibration reads the training data a second time, but {type(source).__name__} is or holds an "
                f"iterator, so training would lose those batches. Make the iterator inside `__iter__`, or {remedy}."
            )


@contextmanager
def training_batches(trainer: pl.Trainer, data: Iterable[Any] | None = None) -> Iterator[Iterator[Any]]:
    """At most an epoch of batches, or those of `data`, as `training_step` would get them.

    Their order and augmentation depend on the step alone, so a resumed run gets the same. Every generator is put back.
    """
    seed = trainer.global_step * trainer.world_size + trainer.global_rank
    with forked_rng(seed), ExitStack() as stack:
        if data is not None:
            batches = iter(_detached(data, trainer.global_step, stack))
        else:
            original: Any = trainer.fit_loop._combined_loader
            combined = copy.copy(original)
            combined.flattened = [_detached(loader, trainer.global_step, stack) for loader in original.flattened]
            combined._iterator = None
            stack.callback(setattr, combined, "_iterator", None)  # which ends the workers
            limit = trainer.num_training_batches
            batches = (item[0] for item in itertools.islice(combined, int(limit) if math.isfinite(limit) else None))
        yield (_transferred(trainer, batch) for batch in batches if batch is not None)


def _detached(loader: Any, seed: int, stack: ExitStack) -> Any:
    """A loader of the same data whose position, workers and generators are not the original's."""
    if isinstance(loader, Iterator) or is_lightning(loader, "CombinedLoader"):
        return loader
    clone = copy.copy(loader)
    owners = [clone]
    if isinstance(loader, DataLoader):
        # Past `__setattr__`, which refuses these. A persistent iterator would be reset under the Trainer's feet.
        vars(clone).update(_iterator=None, persistent_workers=False)
        if isinstance(loader.dataset, IterableDataset):
            vars(clone)["dataset"] = copy.copy(loader.dataset)
        else:
            vars(clone).update({name: _own_sampler(vars(loader)[name]) for name in ("sampler", "batch_sampler")})
        owners += [clone.dataset, *_nested_samplers(clone.sampler), *_nested_samplers(clone.batch_sampler)]
    values = [value for owner in owners for value in getattr(owner, "__dict__", {}).values()]
    for generator in {value for value in values if isinstance(value, torch.Generator)}:
        stack.callback(generator.set_state, generator.get_state())
        generator.manual_seed(seed)
    return clone


def _own_sampler(sampler: Any) -> Any:
    """A sampler may count its epochs, or keep its place, in its attributes."""
    clone = copy.copy(sampler)
    if "sampler" in getattr(clone, "__dict__", {}):
        clone.sampler = _own_sampler(clone.sampler)
    return clone


def _nested_samplers(sampler: Any) -> list[Any]:
    return [] if sampler is None else [sampler, *_nested_samplers(getattr(sampler, "sampler", None))]


def _transferred(trainer: pl.Trainer, batch: Any) -> Any:
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)
