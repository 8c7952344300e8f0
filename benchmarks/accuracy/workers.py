"""Processes that train one run each at a time, on one thread."""

import logging
import multiprocessing
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch


def prepare_process() -> None:
    torch.set_num_threads(1)  # so that results and times do not depend on the number of jobs
    for package in ("pytorch_lightning", "lightning.pytorch"):
        logging.getLogger(f"{package}.utilities.rank_zero").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*(does not have many workers|LeafSpec|but have no `val_dataloader`)")


@contextmanager
def mapping_over(jobs: int) -> Iterator[Callable[..., Iterable[Any]]]:
    """A `map` that keeps so many processes busy."""
    if jobs == 1:
        yield map
        return
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), prepare_process) as pool:
        yield pool.map
