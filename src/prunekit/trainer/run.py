"""A Trainer's run: what a pruner needs to know of it, and where prunekit wraps it."""

import bisect
import math
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl

from prunekit.pruning.driver import Run
from prunekit.trainer.distributed import ranks_of
from prunekit.utils.hooks import wrap_method

# How the wrappers of a LightningModule's methods nest (see `wrap_method`): the highest is outermost.
# Around a step. The tracer and the wiring check see the user's step and no added loss.
WIRING_ORDER = -1
TRACE_ORDER = 0
LOSS_ORDER = 10

# Around `manual_backward`, where the loss travels inwards. Both end their pass before any loss is added.
TRACE_BACKWARD_ORDER = LOSS_ORDER + 1
WIRING_BACKWARD_ORDER = LOSS_ORDER + 2


def run_of(trainer: pl.Trainer) -> Run:
    return Run(
        first_step=trainer.global_step,
        total_steps=total_steps(trainer),
        ranks=ranks_of(trainer),
        is_trial=bool(getattr(trainer, "fast_dev_run", False) or getattr(trainer, "overfit_batches", 0)),
        may_scale_loss=grad_scaler(trainer) is not None,
        progress=shows_progress(trainer),
    )


def before_each_batch(trainer: pl.Trainer, call: Callable[[Any], None]) -> Callable[[], None]:
    """Call `call(batch)` as each training batch comes from its loader, ahead of every hook. Returns the undoing."""

    def around(convert: Callable[[Any], Any], batch: Any) -> Any:
        if trainer.training and batch is not None:
            call(batch)
        return convert(batch)

    return wrap_method(trainer.precision_plugin, "convert_input", around)


def shows_progress(trainer: pl.Trainer) -> bool:
    return trainer.is_global_zero and trainer.progress_bar_callback is not None


def grad_scaler(trainer: pl.Trainer) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)


def total_steps(trainer: pl.Trainer) -> int | None:
    """The `global_step` at which the run ends, if that is known. Each optimizer's step counts as one."""
    steps = trainer.estimated_stepping_batches * max(1, len(trainer.optimizers))
    if steps < 0 or not math.isfinite(steps):
        return None
    return int(min(steps, trainer.max_steps) if trainer.max_steps > 0 else steps)


def batches_left(trainer: pl.Trainer) -> int | None:
    """How many batches training will still take, if that is known."""
    total = total_steps(trainer)
    return None if total is None else (total - trainer.global_step) * trainer.accumulate_grad_batches


def validations_after(trainer: pl.Trainer, step: int) -> int | None:
    """How many validations follow later steps than this one. None if that is not known."""
    total, batches = total_steps(trainer), trainer.val_check_batch
    if total is None or batches is None or not math.isfinite(batches):
        return None
    optimizers, epoch_batches = max(1, len(trainer.optimizers)), trainer.num_training_batches

    def steps(batches: float) -> int:
        return math.ceil(batches / trainer.accumulate_grad_batches) * optimizers

    def validations_by(step: int) -> int:
        if trainer.check_val_every_n_epoch is None or not math.isfinite(epoch_batches):
            return step // steps(batches)
        # The interval starts again with each epoch.
        ends = range(int(batches), int(epoch_batches) + 1, int(batches))
        epochs, rest = divmod(step, steps(epoch_batches))
        is_validated = (epochs + 1) % trainer.check_val_every_n_epoch == 0
        in_this_epoch = is_validated * bisect.bisect(ends, rest, key=steps)
        return epochs // trainer.check_val_every_n_epoch * len(ends) + in_this_epoch

    return max(0, validations_by(total) - validations_by(step))
