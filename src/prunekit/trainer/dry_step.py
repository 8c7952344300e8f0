"""Running a LightningModule's steps on a scratch copy, where they can neither log nor train."""

import inspect
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import pytorch_lightning as pl
import torch

from prunekit.errors import UnsupportedError
from prunekit.graph import Tracer
from prunekit.graph.recorder import Recorder
from prunekit.program import Program
from prunekit.trainer.compat import attach_trainer, attached_trainer
from prunekit.trainer.hidden_updates import HiddenUpdates
from prunekit.trainer.module_pairs import find_pairs
from prunekit.utils.forwards import StopForward
from prunekit.utils.isolation import eager, forked_rng
from prunekit.utils.model_copies import SharedByCopies, scratch_copy, set_mode
from prunekit.utils.nested import map_nested

_SILENCED = ("log", "log_dict", "print", "toggle_optimizer", "untoggle_optimizer", "toggled_optimizer")


class _Inert(SharedByCopies):
    """Takes any use and does nothing: what the copy gets for an optimizer, a scheduler or a logger."""

    def __getattr__(self, name: str) -> "_Inert":
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "_Inert":
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass


class _TrainerView(SharedByCopies):
    """The Trainer's counters and data, without the parts through which a step could change the run."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._real = trainer
        self.optimizers = [_Inert() for _ in trainer.optimizers]
        self.loggers = [_Inert() for _ in trainer.loggers]
        self.logger = self.loggers[0] if self.loggers else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def inert_copy(module: pl.LightningModule, *, share_parameters: bool = True) -> pl.LightningModule:
    """A scratch copy that can read the Trainer, and logs and steps to no effect."""
    copy, trainer = scratch_copy(module, share_parameters=share_parameters), attached_trainer(module)
    if trainer is not None:
        make_inert(copy, trainer)
    return copy


def make_inert(copy: pl.LightningModule, trainer: pl.Trainer) -> None:
    """Let a copy of the LightningModule read the Trainer, and log and step to no effect."""

    def like_lightning(count: int) -> Any:
        return lambda *args, **kwargs: [_Inert() for _ in range(count)] if count > 1 else _Inert() if count else None

    attach_trainer(copy, _TrainerView(trainer))
    vars(copy).update(
        dict.fromkeys((*_SILENCED, "manual_backward", "clip_gradients"), _Inert()),
        optimizers=like_lightning(len(trainer.optimizers)),
        lr_schedulers=like_lightning(len(trainer.lr_scheduler_configs)),
    )


def dry_run(
    module: pl.LightningModule,
    method: str,
    args: Any,
    kwargs: Any,
    observer: Callable[[Any], AbstractContextManager[Any]],
) -> Any:
    """Call a step method of an inert copy, uncompiled and without gradients, inside `observer(copy)`."""
    copy = inert_copy(module, share_parameters=False)
    args, kwargs = map_nested(lambda tensor: tensor.detach().clone(), (args, kwargs))
    with forked_rng(), warnings.catch_warnings(), torch.no_grad(), eager(), observer(copy):
        warnings.simplefilter("ignore")
        return getattr(copy, method)(*args, **kwargs)


class _RecorderUntil(Recorder):
    """Stops the step as it is about to make the last call of `known`."""

    def __init__(self, known: Program | None) -> None:
        super().__init__()
        targets: list[Any] = [step.target for step in known.steps] if known else [None]
        self._last, self._calls_left = targets[-1], targets.count(targets[-1])

    def begin(self, target: str | Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        super().begin(target, *args, **kwargs)
        self._calls_left -= target == self._last
        if not self._calls_left:
            self.mark_needed()
            raise StopForward


class StepRecorder:
    """Records on a copy what `training_step` makes of a batch, as far as the real step `known` or else the loss."""

    def __init__(self, trainer: pl.Trainer, known: Program | None) -> None:
        self.trainer, self.known = trainer, known
        self.module = inert_copy(trainer.lightning_module, share_parameters=False)
        set_mode(self.module, training=True)
        self._pairs = find_pairs(self.module, ())

        def stop(*args: Any, **kwargs: Any) -> None:
            raise StopForward

        if known is None:
            vars(self.module)["manual_backward"] = stop

    def record(self, batch: Any, index: int) -> Program | None:
        """None if the step skips this batch."""
        recorder, step = _RecorderUntil(self.known), self.module.training_step
        arguments = (batch, index)[: max(1, len(inspect.signature(step).parameters))]
        try:
            with warnings.catch_warnings(), torch.enable_grad(), eager():
                warnings.simplefilter("ignore")
                tracing = Tracer().watch(self.module, recorder=recorder)
                with (
                    self.trainer.precision_plugin.train_step_context(),
                    tracing as watch,
                    HiddenUpdates(watch, self._pairs),
                ):
                    step(*arguments)
        except StopForward:
            pass
        except Exception as error:
            raise UnsupportedError(
                "training_step changes the batch before the network gets it, so calibration ran it on a copy of the "
                f"module, where it failed ({type(error).__name__}: {error}). Move that work to "
                "`on_after_batch_transfer`. Nothing was changed."
            ) from error
        return recorder.program()
