"""Every private Lightning name that prunekit uses, each with the reason that no public one serves.

The few that code below trainer/ needs are at the end of utils/torch_compat.py.
"""

import copy
import inspect
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from prunekit.utils.batches import copy_batch, rest_of
from prunekit.utils.forwards import StopForward
from prunekit.utils.hooks import unwrapped, wrap_method

_PACKAGES = ("lightning.", "pytorch_lightning.")


def is_lightning(value: object, *class_names: str) -> bool:
    """`isinstance` by name, for a class that exists in both Lightning packages."""
    return any(base.__name__ in class_names and base.__module__.startswith(_PACKAGES) for base in type(value).__mro__)


def is_users_method(module: object, name: str) -> bool:
    """Lightning's `is_overridden` is not public, and knows one of the two packages."""
    return not (getattr(getattr(module, name), "__module__", None) or "").startswith(_PACKAGES)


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


def combined_as_in_training(trainer: Any, loaders: Sequence[Any]) -> Iterator[Any]:
    """The batches of stand-ins for `training_loaders`. The mode in which they are combined is not public."""
    for batch, *_ in _with_loaders(trainer.fit_loop._combined_loader, loaders):
        yield batch


def _with_loaders(combined: Any, loaders: Sequence[Any]) -> Any:
    clone = copy.copy(combined)
    clone.flattened, clone._iterator = list(loaders), None
    return clone


def batches_ahead(trainer: Any) -> Iterator[Any]:
    """Copies of the batches that training will get next, and still gets. No hook shows one before its step."""
    fetcher = trainer.fit_loop._data_fetcher
    held: deque[Any] = deque()
    source = fetcher.iterator

    def held_first() -> Iterator[Any]:
        while held:
            yield held.popleft()
        yield from rest

    rest = rest_of(source)
    fetcher.iterator = held_first()
    for batch, *_ in list(fetcher.batches):
        yield copy_batch(batch)
    for batch, *indices in rest:
        held.append((copy_batch(batch), *indices))  # a stream may fill the same tensor again
        yield copy_batch(batch)


# A Trainer for dry runs. Lightning can run its loops for one module only, and with every effect.

_PLUMBING = (
    *("_Loop", "_DataConnector", "_LoggerConnector", "_AcceleratorConnector", "_DataHookSelector"),
    *("Strategy", "Precision", "LRSchedulerConfig"),
)


def copy_trainer(trainer: Any, twin: Any, copies: dict[int, Any]) -> None:
    """Give `twin` its own loops, counters and logged values. `copies` has what stands for the user's objects, by id."""

    def own(part: Any) -> Any:
        if id(part) in copies:
            return copies[id(part)]
        if type(part) in (list, dict):
            return {key: own(item) for key, item in part.items()} if type(part) is dict else list(map(own, part))
        if is_lightning(part, "_BaseProgress", "TrainerState"):
            return copy.deepcopy(part)
        if is_lightning(part, "_ResultCollection"):
            return type(part)(part.training)
        if is_lightning(part, *_PLUMBING):
            return fill(part, copies.setdefault(id(part), object.__new__(type(part))))
        return part

    def fill(part: Any, clone: Any) -> Any:
        vars(clone).update({name: own(value) for name, value in unwrapped(part).items()})
        return clone

    fill(trainer, twin)
    twin.fit_loop.restarting = False
    twin.lightning_module._metric_attributes = None  # which knows the original's torchmetrics by their ids


def lightning_optimizers(trainer: Any) -> list[Any]:
    """The wrappers that `LightningModule.optimizers` returns, which it does not give as a list if there is one."""
    return list(trainer.strategy._lightning_optimizers)


class _OneBatch:
    done = False

    def __init__(self, batch: Any) -> None:
        self.batch = batch

    def __next__(self) -> tuple[Any, int, int]:
        return self.batch, 0, 0


def run_training_batch(twin: Any, batch: Any) -> Any:
    """Take a batch through Lightning's own hooks to the end of `training_step`, and return that step's result."""
    loop = twin.fit_loop.epoch_loop

    def step_only(*args: Any) -> None:
        twin.lightning_module._current_fx_name = "training_step"
        raise StopForward(twin.strategy.training_step(*args[-1].values()))

    loop.automatic_optimization.run = loop.manual_optimization.run = step_only
    try:
        loop.advance(_OneBatch(batch))
    except StopForward as end:
        return end.args[0]
    except StopIteration:  # a hook has ended the epoch
        pass
    return None


def count_optimizer_step(twin: Any) -> None:
    """Move `global_step` on, as the batch that has just run would have."""
    loop = twin.fit_loop.epoch_loop
    if not loop._should_accumulate():
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed += 1
        loop.manual_optimization.optim_step_progress.total.completed += len(twin.optimizers)


def validation_loaders(twin: Any) -> list[Any]:
    """Asks the user's code for them, if no validation has done so yet."""
    loop = twin.fit_loop.epoch_loop.val_loop
    twin.validating = True
    loop.setup_data()
    return [] if loop._combined_loader is None else loop._combined_loader.flattened


def run_validation(twin: Any, loaders: Sequence[Any]) -> None:
    """Validate, on stand-ins for `validation_loaders`. The public `validate` would start a run of its own."""
    loop = twin.fit_loop.epoch_loop.val_loop
    loop._combined_loader, loop._last_val_dl_reload_epoch = _with_loaders(loop._combined_loader, loaders), math.inf
    loop.run()


# The other callbacks.


def offer_checkpoint(trainer: Any, saver: Any, metrics: Mapping[str, Any]) -> None:
    """Let today's model compete for a ModelCheckpoint's best, between batches. Its hooks take no metrics."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    before = progress.is_last_batch, saver._last_checkpoint_saved, saver._last_global_step_saved
    progress.is_last_batch = False  # that batch has been fetched and not run, so a resumed run must not skip it
    try:
        saver._save_topk_checkpoint(trainer, saver._monitor_candidates(trainer) | metrics)
    finally:
        progress.is_last_batch, saver._last_checkpoint_saved, saver._last_global_step_saved = before


def link_checkpoint(trainer: Any, saver: Any, path: str, link: str) -> None:
    """As `save_last="link"` does, which has no public call."""
    saver._link_checkpoint(trainer, path, link)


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
