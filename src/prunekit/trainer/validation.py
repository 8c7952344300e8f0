"""Scoring a module before it trains, and telling what an evaluation logged from what training did."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pytorch_lightning as pl

from prunekit.errors import PrunekitError, warn
from prunekit.trainer.compat import (
    around_loader_end,
    around_sanity_check,
    discard_logged_values,
    is_lightning,
    is_users_method,
)
from prunekit.utils.hooks import wrap_method

_SCORING_HOOKS = (
    *(f"on_validation_{span}_{edge}" for span in ("epoch", "batch") for edge in ("start", "end")),
    "validation_step",
)


class EvaluationMetrics:
    """`callback_metrics` also holds the last training step's values, and a learning rate monitor's.

    Make this as an evaluation starts, and read it as that ends. Do both on every rank: reading metrics may reduce them.
    """

    def __init__(self, trainer: pl.Trainer) -> None:
        self._before = dict(trainer.callback_metrics)

    def logged(self, trainer: pl.Trainer) -> dict[str, Any]:
        return {name: value for name, value in trainer.callback_metrics.items() if self._before.get(name) is not value}


def validate_before_training(
    trainer: pl.Trainer, is_wanted: Callable[[], bool], *, is_required: bool = False
) -> Callable[[], None]:
    """Make this fit's sanity check a whole validation, if `is_wanted()` by then. Returns the function that undoes it.

    Lightning keeps a sanity check from the loggers, checkpoints and random number generators, so training is the same.
    `is_whole_validation` tells it from an ordinary one. If the score `is_required`, the user's code is told that this
    is a real validation, since it may log nothing, or a placeholder, in a sanity check.
    """

    def around(sanity_check: Callable[[], None]) -> None:
        if trainer.fast_dev_run or not trainer.enable_validation or not is_wanted():  # type: ignore[attr-defined]
            sanity_check()
        else:
            with _as_validation(trainer, for_users_code=is_required):
                _run_in_full(trainer, sanity_check)

    return around_sanity_check(trainer, around)


def is_whole_validation(trainer: pl.Trainer) -> bool:
    """False in a sanity check that sees only some of the batches."""
    return not trainer.sanity_checking or trainer.num_sanity_val_batches == trainer.num_val_batches


@contextmanager
def _as_validation(trainer: Any, *, for_users_code: bool) -> Iterator[None]:
    def validating(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        stage, trainer.validating = trainer.state.stage, True
        try:
            return call(*args, **kwargs)
        finally:
            trainer.state.stage = stage

    acting_on_scores = ("Checkpoint", "EarlyStopping", "ProgressBar")
    owners = [
        trainer.lightning_module,
        *(each for each in trainer.callbacks if not is_lightning(each, *acting_on_scores)),
    ]
    with ExitStack() as stack:
        stack.callback(around_loader_end(trainer, validating))
        for owner, name in itertools.product(owners, _SCORING_HOOKS) if for_users_code else ():
            if hasattr(owner, name) and is_users_method(owner, name) and not _is_own_callback(owner, name):
                stack.callback(wrap_method(owner, name, validating))
        yield


def _is_own_callback(owner: object, name: str) -> bool:
    return bool(getattr(owner, name).__module__.startswith("prunekit.callbacks."))


def _run_in_full(trainer: pl.Trainer, sanity_check: Callable[[], None]) -> None:
    loop = trainer.fit_loop.epoch_loop.val_loop
    steps, stage, is_resumed = trainer.num_sanity_val_steps, trainer.state.stage, loop.restarting
    progress = loop.batch_progress.state_dict()
    modes = {module: module.training for module in trainer.lightning_module.modules()}
    # Lightning skips the check in a resumed run, only because it would lose the loop's progress.
    trainer.num_sanity_val_steps, loop.restarting = float("inf"), False
    loop.batch_progress.reset()
    try:
        sanity_check()
    except Exception as error:
        if isinstance(error, PrunekitError) or (steps and not is_resumed):
            raise
        # The user may have turned the check off because validation needs something that training makes.
        warn(f"The model cannot be validated before it trains ({type(error).__name__}: {error}), so it is not scored.")
        discard_logged_values(trainer)
        trainer.state.stage = stage
        for module, mode in modes.items():
            module.training = mode
    finally:
        trainer.num_sanity_val_steps, loop.restarting = steps, is_resumed
        loop.batch_progress.load_state_dict(progress)
