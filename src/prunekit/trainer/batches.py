"""Reading the training data a second time, without the Trainer's own iterator noticing."""

import copy
import itertools
import math
import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler

from prunekit.errors import UnsupportedError
from prunekit.trainer.compat import before_batch_transfer, combined_as_in_training, forget_iterator, training_loaders
from prunekit.utils.isolation import forked_rng


def check_rereadable(trainer: pl.Trainer, remedy: str) -> None:
    for loader in training_loaders(trainer):
        if (source := _one_shot_part(loader)) is not None:
            raise UnsupportedError(
                f"Calibration reads the training data a second time, but {type(source).__name__} is or holds an "
                f"iterator, so training would lose those batches. Make the iterator inside `__iter__`, or {remedy}."
            )


def _one_shot_part(loader: Any) -> Any:
    if isinstance(loader, Iterator):
        return loader
    if isinstance(loader, DataLoader):
        if not isinstance(loader.dataset, IterableDataset):
            return next((part for part in (loader.sampler, loader.batch_sampler) if isinstance(part, Iterator)), None)
        if loader.num_workers:  # each has a copy of its own
            return None
        loader = loader.dataset
    held = {name: value for name, value in _attributes(loader).items() if isinstance(value, Iterator)}
    if not held:
        return None
    with forked_rng():
        clone = _detached(loader, 0)
        if clone is not loader:
            iter(clone)  # which may replace what it holds
    return loader if any(vars(clone).get(name) is value for name, value in held.items()) else None


def _attributes(owner: Any) -> dict[str, Any]:
    return getattr(owner, "__dict__", {})


@contextmanager
def training_batches(trainer: pl.Trainer, data: Iterable[Any] | None = None) -> Iterator[Iterator[Any]]:
    """At most an epoch of batches, or those of `data`, as `training_step` would get them.

    Their order and augmentation depend on the step alone, so a resumed run gets the same. Every generator is put back.
    """
    seed = trainer.global_step * trainer.world_size + trainer.global_rank
    with forked_rng(seed), ExitStack() as stack:
        if data is not None:
            batches = iter(data if isinstance(data, Iterator) else _detached(data, trainer.global_step))
            if not isinstance(getattr(data, "sampler", None), DistributedSampler):  # else each rank has its share
                batches = itertools.islice(batches, trainer.global_rank, None, trainer.world_size)
        else:
            loaders = [_detached(loader, trainer.global_step) for loader in training_loaders(trainer)]
            combined = stack.enter_context(combined_as_in_training(trainer, loaders))
            limit = trainer.num_training_batches
            batches = itertools.islice(combined, int(limit) if math.isfinite(limit) else None)
        yield (_transferred(trainer, batch) for batch in batches if batch is not None)


def _detached(source: Any, seed: int, copies: dict[int, Any] | None = None) -> Any:
    """A shallow copy of a loader, a sampler or a stream, whose position, workers and generators are its own."""
    copies = {} if copies is None else copies
    if id(source) in copies:
        return copies[id(source)]
    if hasattr(type(source), "__del__"):  # the copy's end would close the original's files
        return source
    try:
        clone = copies[id(source)] = copy.copy(source)
    except Exception:  # it refuses to be pickled, and so to be copied
        return source
    if _attributes(clone) is _attributes(source):  # its `__setstate__` has adopted the original's dict
        return source
    attributes = _attributes(clone)  # past DataLoader's `__setattr__`, which refuses these
    if isinstance(source, DataLoader):
        forget_iterator(clone)
    for name, value in attributes.items():
        if isinstance(value, DataLoader | Sampler | Dataset) or name in ("sampler", "batch_sampler"):
            attributes[name] = _detached(value, seed, copies)
        elif isinstance(value, torch.Generator):
            attributes[name] = torch.Generator(value.device).manual_seed(seed)
        elif isinstance(value, np.random.Generator):
            attributes[name] = np.random.default_rng(seed)
        elif type(value) in (random.Random, np.random.RandomState):
            attributes[name] = type(value)(seed)
    return clone


def _transferred(trainer: pl.Trainer, batch: Any) -> Any:
    batch = trainer.precision_plugin.convert_input(batch)
    batch = before_batch_transfer(trainer.lightning_module, batch)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)
