"""Dry runs: Lightning's own loops, on copies of the module, its callbacks and the Trainer, with no effect outside."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.profilers import PassThroughProfiler
from torch import nn

from prunekit.errors import ConfigError
from prunekit.trainer import compat
from prunekit.trainer.compat import is_lightning, is_users_method
from prunekit.utils.batches import copy_batch, detached
from prunekit.utils.effects import Inert, Sandbox, is_sink
from prunekit.utils.failures import raise_machine_failure
from prunekit.utils.hooks import unwrapped
from prunekit.utils.isolation import eager, forked_rng
from prunekit.utils.model_copies import SharedByCopies, copy_model, scratch_copy, set_mode
from prunekit.utils.ranks import alone

TRAINING_HOOKS = ("on_train_batch_start",)
# Not `on_validation_end`, which can log nothing, and is where callbacks act on the scores.
VALIDATION_HOOKS = (
    "on_validation_start",
    *(f"on_validation_{span}_{edge}" for span in ("epoch", "batch") for edge in ("start", "end")),
)
_ALL_HOOKS = [name for name in vars(pl.Callback) if name.startswith("on_")]
_NEED_A_TRAINER = (
    *("log", "log_dict", "print", "manual_backward", "clip_gradients"),
    *("toggle_optimizer", "untoggle_optimizer", "toggled_optimizer"),
)
_ONLY_WATCH = ("Checkpoint", "EarlyStopping", "ProgressBar", "ModelSummary", "Timer")


class DryRun:
    """A copy of a run as it stands. What the user's code does in it reaches no file, logger, optimizer or variable.

    Args:
        hooks: Those that the user's callbacks get, on copies of their own.

    Attributes:
        copies: The copy of each of the run's objects, by its id.
    """

    def __init__(self, trainer: Any, hooks: tuple[str, ...] = (), *, share_parameters: bool = False) -> None:
        real = trainer.lightning_module
        kind: Any = type(type(trainer).__name__, (type(trainer), SharedByCopies), {})
        self.trainer: Any = kind.__new__(kind)
        self.copies: dict[int, Any] = {id(trainer): self.trainer, id(trainer.profiler): PassThroughProfiler()}
        copies = self.copies
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        for part in (*trainer.loggers, *trainer.optimizers, *compat.lightning_optimizers(trainer), *schedulers):
            copies[id(part)] = Inert(part, copies)
        if share_parameters:
            copies.update({id(parameter): parameter for parameter in real.parameters()})
        acting = [callback for callback in trainer.callbacks if _acts_in(callback, hooks)]
        for callback in trainer.callbacks:
            if callback not in acting:
                copies[id(callback)] = object.__new__(type(callback))
                vars(copies[id(callback)]).update(unwrapped(callback))
        owners = [real, *acting]
        if hooks and trainer.datamodule is not None:
            copies[id(trainer.datamodule)] = data = detached(trainer.datamodule)
            data.trainer = self.trainer if data is not trainer.datamodule else trainer
            owners.append(data)
        self.module = copy_model(real, copies, acting, lambda value: Inert(value) if is_sink(value) else None)
        copies[id(trainer.strategy.model)] = self.module  # in place of DDP's wrapper too
        compat.copy_trainer(trainer, self.trainer, copies)
        compat.attach_trainer(self.module, self.trainer)
        for callback in trainer.callbacks:
            skipped = [name for name in _ALL_HOOKS if callback not in acting or name not in hooks]
            vars(copies[id(callback)]).update(dict.fromkeys(skipped, Inert()))
        self.trainer.save_checkpoint = Inert()
        vars(self.module).update(manual_backward=Inert(), on_validation_end=Inert(), print=Inert())
        self.sandbox = Sandbox(owners)

    @contextmanager
    def running(self, seed: int | None = None) -> Iterator[None]:
        with forked_rng(seed), eager(), self.sandbox.entered():
            yield

    def training_batch(self, batch: Any, seed: int) -> Any:
        """What `training_step` returns for a batch as the loader gives it. Each rank runs its own, alone."""
        with self.running(seed), alone(), torch.enable_grad():
            return compat.run_training_batch(self.trainer, copy_batch(batch))

    def validation_batch(self, batch: Any, seed: int) -> Any:
        """The same for `validation_step`, outside its loop: no callback sees it, and it logs nothing."""
        vars(self.module).update(log=Inert(), log_dict=Inert())
        set_mode(self.module, training=False)
        step = self.module.validation_step
        with self.running(seed), alone(), torch.no_grad():
            return step(self.trainer.strategy.batch_to_device(copy_batch(batch)), *step_indices(step))


def step_indices(step: Callable[..., Any]) -> list[int]:
    """A zero for each index that a step method takes after its batch."""
    parameters = inspect.signature(step).parameters.values()
    return [0 for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD][1:]


def _acts_in(callback: Any, hooks: tuple[str, ...]) -> bool:
    if is_lightning(callback, "WeightAveraging"):
        return "on_validation_epoch_start" in hooks  # where it swaps its average in
    if is_lightning(callback, *_ONLY_WATCH) or hasattr(callback, "on_cut"):
        return False
    return any(is_users_method(callback, name) for name in hooks)


def inert_copy(module: pl.LightningModule, *, share_parameters: bool = True) -> pl.LightningModule:
    """A scratch copy that can read the Trainer, and whose methods can be called outside its loops."""
    trainer = compat.attached_trainer(module)
    if trainer is None or trainer.lightning_module is not module:
        return scratch_copy(module, share_parameters=share_parameters)
    copy = DryRun(trainer, share_parameters=share_parameters).module
    vars(copy).update(log=Inert(), log_dict=Inert())
    return copy


def take_on_attributes(copy: nn.Module, stepped: nn.Module) -> None:
    """Give a copy of the module the attributes that only a step or its hooks set, from one that has had a step."""
    modules = dict(stepped.named_modules())
    for path, module in copy.named_modules():
        if path in modules:
            gained = {name: value for name, value in unwrapped(modules[path]).items() if name not in vars(module)}
            unset = [name for name, value in vars(module).items() if value is None and not name.startswith("_")]
            vars(module).update(gained, **{name: vars(modules[path]).get(name) for name in unset})


def dry_run(
    module: pl.LightningModule,
    method: str,
    args: Any,
    kwargs: Any,
    observer: Callable[[Any], AbstractContextManager[Any]],
) -> Any:
    """Call a step method of an inert copy, uncompiled and without gradients, inside `observer(copy)`."""
    copy = inert_copy(module, share_parameters=False)
    args, kwargs = copy_batch((args, kwargs))
    with forked_rng(), Sandbox([module]).entered(), torch.no_grad(), eager(), observer(copy):
        return getattr(copy, method)(*args, **kwargs)


class TeacherStep:
    """A `teacher_forward` that runs `training_step` on a copy of the module, where its calls cannot be replayed."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer

    def __call__(self, teacher: pl.LightningModule, batch: Any) -> None:
        trainer: Any = self._trainer
        stand_ins: dict[str, Any] = dict.fromkeys(_NEED_A_TRAINER, Inert())
        stand_ins |= {name: Inert(value) for name, value in vars(teacher).items() if is_sink(value)}
        for name in ("optimizers", "lr_schedulers"):
            real = getattr(trainer.lightning_module, name)
            stand_ins[name] = Inert(real, name=f"get_{name}")
        vars(teacher).update(stand_ins)
        compat.attach_trainer(teacher, Inert(trainer))
        step = teacher.training_step
        arguments = (copy_batch(batch), trainer.fit_loop.epoch_loop.batch_idx)
        try:
            with forked_rng(), Sandbox([teacher]).entered():
                step(*arguments[: max(1, len(inspect.signature(step).parameters))])
        except Exception as error:
            raise_machine_failure(error)
            raise ConfigError(
                f"The teacher failed in training_step ({type(error).__name__}: {error}). "
                "Pass teacher_forward=lambda teacher, batch: ... to run the teacher yourself."
            ) from error
