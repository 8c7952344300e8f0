"""Every private Lightning name that prunekit uses, each with the reason that no public one serves.

The few that code below trainer/ needs are at the end of utils/torch_compat.py.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from prunekit.utils.hooks import wrap_method

_PACKAGES = ("lightning.", "pytorch_lightning.")


def is_lightning(value: object, *class_names: str) -> bool:
    """`isinstance` by name, for a class that exists in both Lightning packages."""
    return any(base.__name__ in class_names and base.__module__.startswith(_PACKAGES) for base in type(value).__mro__)


def is_users_method(module: object, name: str) -> bool:
    """Lightning's `is_overridden` is not public, and knows one of the two packages."""
    return not getattr(module, name).__module__.startswith(_PACKAGES)


# Modules and the command line.


def attached_trainer(module: Any) -> Any:
    """The module's Trainer, or None. The public property raises, or under Fabric returns a stand-in."""
    return module._trainer


def attach_trainer(module: Any, trainer: Any) -> None:
    """The public setter would also replace the Trainer of every LightningModule inside `module`."""
    vars(module)["_trainer"] = trainer


def set_hyperparameters(module: Any, options: Mapping[str, Any]) -> None:
    """`save_hyperparameters()` reads the call stack, where under LightningCLI a teacher finds the student's."""
    module._set_hparams(options)
    module._hparams_initial = dict(module.hparams)


def add_configured_optimizers(cli: Any) -> None:
    """The part of `LightningCLI.instantiate_classes` that has no public name, for a CLI that builds its own model."""
    cli._add_configure_optimizers_method_to_model(None)


# Training data.


def training_loaders(trainer: Any) -> list[Any]:
    """The public `train_dataloader` keeps the user's nesting, in which a list of batches looks like one of loaders."""
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


@contextmanager
def combined_as_in_training(trainer: Any, loaders: Sequence[Any]) -> Iterator[Iterator[Any]]:
    """The batches of stand-ins for `training_loaders`. The mode in which they are combined is not public."""
    combined = copy.copy(trainer.fit_loop._combined_loader)
    combined.flattened, combined._iterator = list(loaders), None
    try:
        yield (batch for batch, *_ in combined)
    finally:
        combined._iterator = None  # which ends the workers


def forget_iterator(loader: Any) -> None:
    """Part a copy of a DataLoader from the original's persistent workers, which it would otherwise reset."""
    vars(loader).update(_iterator=None, persistent_workers=False)  # past `__setattr__`, which refuses this


def before_batch_transfer(module: Any, batch: Any) -> Any:
    """The hook of the module or of the data module: Lightning's choice between them is not public."""
    return module._on_before_batch_transfer(batch, dataloader_idx=0)


# The loops and the other callbacks.


def around_sanity_check(trainer: Any, around: Callable[..., None]) -> Callable[[], None]:
    """Its hooks run only if it does, and too late to set its length. Returns the function that undoes the wrapping."""
    return wrap_method(trainer, "_run_sanity_check", around)


def around_loader_end(trainer: Any, around: Callable[..., Any]) -> Callable[[], None]:
    """No hook runs as one of several loaders ends, and a sanity check drops its metrics there. Returns the undoing."""
    return wrap_method(trainer._logger_connector, "update_eval_epoch_metrics", around)


def discard_logged_values(trainer: Any) -> None:
    """What the sanity check does at its end, for one that has failed. Nothing public clears the running reductions."""
    trainer._logger_connector.reset_results()
    trainer._logger_connector.reset_metrics()


def around_early_stopping(stopper: Any, around: Callable[..., None]) -> Callable[[], None]:
    """EarlyStopping cannot be paused, and checks from several hooks. Returns the function that undoes the wrapping."""
    return wrap_method(stopper, "_run_early_stopping_check", around)


def average_of(callback: Any) -> Any:
    """The copy that a weight averaging callback keeps, or None. Only its values are public, through checkpoints."""
    return callback._average_model


# DDP.


def restart_static_graph(strategy: Any) -> None:
    """Under manual optimization Lightning averages a static graph's first gradients itself, but only once a fit."""
    strategy._pl_static_graph_delay_done = False


def is_spawning(launcher: Any) -> bool:
    """Whether the ranks are children that send their weights back. No launcher's class is public."""
    return is_lightning(launcher, "_MultiProcessingLauncher")


def trainer_on_the_stack() -> Any:
    """The Trainer whose launcher is unpickling rank 0's results.

    The parent process runs no hook between starting its children and loading their weights, so no callback can be
    handed the Trainer in time to resize the module.
    """
    frame: Any = inspect.currentframe()
    while not is_lightning(frame.f_locals.get("trainer"), "Trainer"):
        frame = frame.f_back
    return frame.f_locals["trainer"]
