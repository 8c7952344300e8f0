"""The model's scores: from the fit's own validations, and from dry ones between two steps."""

import itertools
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
from torch import Tensor, nn

from prunekit.surgery.tensors import named_tensors
from prunekit.trainer.compat import run_validation, validation_loaders
from prunekit.trainer.distributed import ranks_of
from prunekit.trainer.dry_run import VALIDATION_HOOKS, DryRun
from prunekit.trainer.run import shows_progress
from prunekit.trainer.tracking.tracker import ModelTracker
from prunekit.utils.batches import detached, holds_iterator, samples_in
from prunekit.utils.hooks import wrap_method
from prunekit.utils.progress import Progress


@dataclass
class Scores:
    """One whole validation, the same on every rank.

    Attributes:
        weights: Those that were validated, on the CPU, if they were asked for. An average may have been swapped in.
    """

    step: int
    metrics: dict[str, float]
    samples: int
    weights: dict[str, Tensor] | None = None


class Evaluation:
    """Follows one evaluation loop. Make it as that starts, and call it on every rank."""

    def __init__(self, trainer: pl.Trainer, *, keeps_weights: bool = False) -> None:
        self.trainer, self.keeps_weights = trainer, keeps_weights
        # `callback_metrics` also holds the last training step's values, and a learning rate monitor's.
        self._before = dict(trainer.callback_metrics)
        self._samples = 0
        self._weights: dict[str, Tensor] | None = None

    def before_batch(self, batch: Any) -> None:
        self._samples += samples_in(batch)
        if self.keeps_weights and self._weights is None:
            tensors = named_tensors(self.trainer.lightning_module)
            self._weights = {key: slot.tensor.detach().to("cpu", copy=True) for key, slot in tensors.items()}

    def scores(self) -> Scores:
        logged = {
            name: float(value)
            for name, value in self.trainer.callback_metrics.items()
            if self._before.get(name) is not value and value.numel() == 1
        }
        # Without sync_dist each rank has scored its own share, and all must decide alike.
        by_rank = ranks_of(self.trainer).gathered((logged, self._samples))
        names = dict.fromkeys(name for own, _ in by_rank for name in own)
        metrics = {name: statistics.fmean(own[name] for own, _ in by_rank if name in own) for name in names}
        return Scores(self.trainer.global_step, metrics, sum(samples for _, samples in by_rank), self._weights)


def validate_dry(trainer: pl.Trainer, tracker: ModelTracker, *, keeps_weights: bool = False) -> Scores | None:
    """Validate a copy of the run, whose code takes this for a real validation. Call it on every rank, between steps.

    Returns:
        None if there is no validation, if its data can be read only once, or if it runs a copy of the network that has
        not followed the cut, and so would score the dense model.
    """
    if not trainer.enable_validation:
        return None
    dry = DryRun(trainer, VALIDATION_HOOKS)
    loaders = validation_loaders(dry.trainer)
    if not loaders or any(map(holds_iterator, loaders)):
        return None
    evaluation = Evaluation(dry.trainer, keeps_weights=keeps_weights)
    stale_calls: list[nn.Module] = []
    for module in itertools.chain.from_iterable(copy.modules() for copy in tracker.copies.stale()):
        if id(module) in dry.copies:
            dry.copies[id(module)].register_forward_pre_hook(lambda called, _: stale_calls.append(called))

    def counted(step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        evaluation.before_batch(batch)
        progress.advance()
        return step(batch, *args)

    with ExitStack() as stack:
        progress = stack.enter_context(
            Progress(shows_progress(trainer), "Validating", sum(dry.trainer.num_val_batches))
        )
        stack.enter_context(tracker.following(dry))
        stack.callback(wrap_method(dry.trainer.strategy, "validation_step", counted))
        copies = list(map(detached, loaders))
        with dry.running():
            run_validation(dry.trainer, copies)
    scores = evaluation.scores()
    return None if any(ranks_of(trainer).gathered(bool(stale_calls))) else scores
