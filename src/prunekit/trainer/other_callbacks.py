"""Keeping the Trainer's other parts right while the model shrinks."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import pytorch_lightning as pl
import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from prunekit.trainer.compat import around_early_stopping, average_of, is_lightning

T = TypeVar("T")


def callbacks_of(trainer: Any, kind: type[T]) -> list[T]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]


def _callbacks(trainer: Any, *class_names: str) -> list[Any]:
    return [callback for callback in trainer.callbacks if is_lightning(callback, *class_names)]


def averaged_copies(trainer: pl.Trainer) -> list[nn.Module]:
    """The copies of the module that weight averaging keeps."""
    copies = [average_of(each) for each in _callbacks(trainer, "WeightAveraging", "StochasticWeightAveraging")]
    averaged = torch.optim.swa_utils.AveragedModel
    return [copy.module if isinstance(copy, averaged) else copy for copy in copies if copy is not None]


def forget_best_scores(trainer: pl.Trainer) -> None:
    """Scores of the larger model must not outrank those of the smaller one."""

    def worst(mode: str) -> torch.Tensor:
        return torch.tensor(math.inf if mode == "min" else -math.inf)

    for saver in _callbacks(trainer, "ModelCheckpoint"):
        if saver.monitor is not None:
            # The entries stay, so that ModelCheckpoint replaces their files as it would any others.
            saver.best_k_models = dict.fromkeys(saver.best_k_models, worst(saver.mode))
            saver.kth_value, saver.best_model_score, saver.best_model_path = worst(saver.mode), None, ""
    for stopper in _callbacks(trainer, "EarlyStopping"):
        stopper.best_score, stopper.wait_count = worst(stopper.mode), 0
    for config in trainer.lr_scheduler_configs:
        if isinstance(config.scheduler, ReduceLROnPlateau):
            config.scheduler.best, config.scheduler.num_bad_epochs = config.scheduler.mode_worse, 0


@contextmanager
def early_stopping_waits(trainer: pl.Trainer, until: Callable[[], bool]) -> Iterator[None]:
    def check_if_ready(check: Callable[..., None], trainer: pl.Trainer) -> None:
        if until():
            check(trainer)

    with ExitStack() as stack:
        for stopper in _callbacks(trainer, "EarlyStopping"):
            stack.callback(around_early_stopping(stopper, check_if_ready))
        yield


def checkpoint_folder(trainer: pl.Trainer) -> str:
    return str(getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir)
