"""Keeping the Trainer's other parts right while the model shrinks."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import pytorch_lightning as pl
import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from prunekit.surgery.tensors import named_tensors
from prunekit.trainer.compat import around_early_stopping, average_of, is_lightning, offer_checkpoint
from prunekit.utils.files import free_path, join
from prunekit.utils.hooks import wrap_method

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


def start_averages(trainer: pl.Trainer) -> None:
    """An average that has had no update holds the weights of `setup`, which a later hook may have replaced."""
    for average in map(average_of, _callbacks(trainer, "WeightAveraging")):
        if average is not None and not average.n_averaged:
            own = named_tensors(average.module)
            for key, slot in named_tensors(trainer.lightning_module).items():
                if key in own and own[key].tensor.shape == slot.tensor.shape:
                    own[key].tensor.detach().copy_(slot.tensor)


def _worst(mode: str) -> torch.Tensor:
    return torch.tensor(math.inf if mode == "min" else -math.inf)


def leave_earlier_checkpoints(trainer: pl.Trainer) -> None:
    """ModelCheckpoint deletes the files that it has outdone, and those of another run hold the only dense model."""
    for saver in _callbacks(trainer, "ModelCheckpoint"):
        saver.best_k_models, saver.best_model_path, saver.kth_best_model_path = {}, "", ""
        saver.kth_value, saver.best_model_score = _worst(saver.mode), None


def forget_best_scores(trainer: pl.Trainer) -> None:
    """Scores of the larger model must not outrank those of the smaller one."""
    for saver in _callbacks(trainer, "ModelCheckpoint"):
        if saver.monitor is not None:
            # The entries stay, so that ModelCheckpoint replaces this run's files as it would any others.
            saver.best_k_models = dict.fromkeys(saver.best_k_models, _worst(saver.mode))
            saver.kth_value, saver.best_model_score, saver.best_model_path = _worst(saver.mode), None, ""
    for stopper in _callbacks(trainer, "EarlyStopping"):
        stopper.best_score, stopper.wait_count = _worst(stopper.mode), 0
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


@contextmanager
def sparsity_waits(trainer: pl.Trainer, until: Callable[[], bool]) -> Iterator[None]:
    """ModelPruning renames the weights that it masks, and rewinds them to a copy. It starts once the cuts are over."""
    started = set()

    def prune_if_ready(sparsifier: Any, hook: Callable[..., None], trainer: pl.Trainer, module: Any) -> None:
        if not until() or trainer.sanity_checking:
            return
        if sparsifier not in started:
            started.add(sparsifier)
            sparsifier.setup(trainer, module, "fit")  # takes the copy again, at today's widths
        hook(trainer, module)

    with ExitStack() as stack:
        for sparsifier in _callbacks(trainer, "ModelPruning"):
            for name in ("on_train_epoch_end", "on_validation_epoch_end"):
                stack.callback(wrap_method(sparsifier, name, functools.partial(prune_if_ready, sparsifier)))
        yield


def update_finetuning_state(trainer: pl.Trainer, checkpoint: Mapping[str, Any]) -> None:
    """BaseFinetuning rebuilds the optimizers' groups from names that it noted earlier, perhaps of removed modules."""
    names = {parameter: name for name, parameter in trainer.lightning_module.named_parameters()}
    for callback in _callbacks(trainer, "BaseFinetuning"):
        state = checkpoint.get("callbacks", {}).get(callback.state_key, {})
        for noted, optimizer in zip(
            state.get("internal_optimizer_metadata", {}).values(), trainer.optimizers, strict=False
        ):
            for group, note in zip(optimizer.param_groups, noted, strict=False):
                note["params"] = [names[parameter] for parameter in group["params"]]


def checkpoint_folder(trainer: pl.Trainer) -> str:
    return str(getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir)


def unused_path(trainer: pl.Trainer, folder: str, name: str) -> str:
    """A path that replaces no file. Call it on every rank."""
    return trainer.strategy.broadcast(free_path(join(folder, name)))


def model_checkpoints(trainer: pl.Trainer) -> list[Any]:
    """The callbacks that save a best model."""
    return (
        []
        if getattr(trainer, "fast_dev_run", False)
        else [s for s in _callbacks(trainer, "ModelCheckpoint") if s.save_top_k]
    )


def compete_for_best(trainer: pl.Trainer, metrics: Mapping[str, float]) -> None:
    """Offer today's model to each ModelCheckpoint that monitors one of these metrics. Call it on every rank."""
    device = trainer.lightning_module.device
    for saver in model_checkpoints(trainer):
        if saver.monitor in metrics:
            offer_checkpoint(trainer, saver, {name: torch.tensor(x, device=device) for name, x in metrics.items()})


def monitored(trainer: pl.Trainer) -> dict[str, str]:
    """The mode of each metric that a pruner, the checkpoints or early stopping go by, in that order."""
    own = [callback for callback in trainer.callbacks if hasattr(callback, "on_cut")]  # type: ignore[attr-defined]
    modes: dict[str, str] = {}
    for callback in (*own, *trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks):
        if name := getattr(callback, "monitor", None):
            modes.setdefault(name, getattr(callback, "mode", "min"))
    return modes
