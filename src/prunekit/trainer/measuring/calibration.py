"""Calibration inputs, recorded from dry training steps: what the network really gets, after every hook."""

import functools
import inspect
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from prunekit.errors import ConfigError, UnsupportedError
from prunekit.program import Program
from prunekit.pruning.calibration import Calibration
from prunekit.surgery.edits import Edits, edits_of, set_edits
from prunekit.trainer.compat import batches_ahead, combined_as_in_training, count_optimizer_step, training_loaders
from prunekit.trainer.distributed import ranks_of
from prunekit.trainer.dry_run import TRAINING_HOOKS, DryRun, take_on_attributes
from prunekit.trainer.run import batches_left
from prunekit.trainer.tracking.steps import MOST_TRACED_STEPS
from prunekit.trainer.tracking.tracker import ModelTracker
from prunekit.utils.batches import bytes_in, copy_batch, is_indexed, samples_in, spread
from prunekit.utils.failures import raise_machine_failure, suppress_model_errors
from prunekit.utils.hooks import Hook, wrap_method
from prunekit.utils.isolation import forked_rng
from prunekit.utils.model_copies import scratch_copy
from prunekit.utils.nested import addressed, items_of, map_nested

_RECENT_BYTES, _RECENT_BATCHES = 2**28, 512  # of a stream, kept for a cut near the end of its epoch


class TrainingData:
    """The training batches as their loaders give them, to be read at any time without training noticing."""

    def __init__(self, trainer: pl.Trainer) -> None:
        if "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters:
            raise UnsupportedError(
                "A training_step that takes `dataloader_iter` shows no batch to calibrate on. Let it take a batch."
            )
        self.trainer = trainer
        self._is_stream = not all(map(is_indexed, training_loaders(trainer)))
        self._recent: deque[Any] = deque(maxlen=_RECENT_BATCHES)

    def fetched(self, batch: Any) -> None:
        """Call it with each batch of the fit, ahead of every hook."""
        if self._is_stream:
            self._recent.appendleft(copy_batch(batch))
            while len(self._recent) > max(1, _RECENT_BYTES // (bytes_in(batch) or 1)):
                self._recent.pop()

    @property
    def seed(self) -> int:
        """It depends on the step alone, so that a resumed run draws the same."""
        return self.trainer.global_step * self.trainer.world_size + self.trainer.global_rank

    @contextmanager
    def batches(self, samples: int | None) -> Iterator[Iterator[Any]]:
        """At most an epoch, whose first `samples` on this rank come from all over it."""
        trainer = self.trainer
        if self._is_stream:
            # A stream may give each batch only once, so training's own is read ahead, with its own random numbers.
            latest, *earlier = self._recent or [None]
            ahead = spread(itertools.chain([latest], batches_ahead(trainer)), samples, limit=batches_left(trainer))
            yield (batch for batch in itertools.chain(ahead, earlier) if batch is not None)
            return
        limit = int(trainer.num_training_batches) if math.isfinite(trainer.num_training_batches) else None
        with forked_rng(self.seed):
            step = trainer.global_step
            loaders = [spread(loader, samples, limit=limit, seed=step) for loader in training_loaders(trainer)]
            batches = itertools.islice(combined_as_in_training(trainer, loaders), limit)
            yield (batch for batch in batches if batch is not None)


class _CountedPositions:
    """Finds the positions of the last layer's output that a dry step's loss has a gradient at.

    Attributes:
        counted: Those of the last step. None if it returned no loss.
    """

    def __init__(self) -> None:
        self.counted: Tensor | None = None
        self._last: tuple[Tensor, int] | None = None  # with its axis of channels

    def watch(self, dry: DryRun) -> None:
        for module in dry.module.modules():
            if isinstance(module, nn.Linear | nn.Conv1d):
                module.register_forward_hook(Hook(self._note))
        wrap_method(dry.trainer.strategy, "training_step", self._around_step, order=1)

    def _note(self, layer: nn.Module, args: Any, output: Tensor) -> None:
        self._last = output, -1 if isinstance(layer, nn.Linear) else -2

    def _around_step(self, step: Callable[..., Any], *args: Any) -> Any:
        self.counted = None
        try:
            result = step(*args)
            loss = result.get("loss") if isinstance(result, Mapping) else result
            if self._last and isinstance(loss, Tensor) and self._last[0].ndim < 4:
                with suppress_model_errors(RuntimeError):  # it may not depend on that layer
                    (gradient,) = torch.autograd.grad(loss.sum(), self._last[0])
                    self.counted = gradient.ne(0).any(self._last[1])
            return result
        finally:
            self._last = None


class Calibrator:
    """Runs batches dry, and hands what the network got to a `Calibration`. Call it on every rank, between two steps.

    Until the first cut the tracker follows those steps, so that the groups are right for the paths of all of them.

    Args:
        given: The user's `calibration_data`.
    """

    def __init__(self, trainer: pl.Trainer, tracker: ModelTracker, given: Iterable[Any] | None) -> None:
        self.trainer, self.tracker, self.given = trainer, tracker, given
        self.data = TrainingData(trainer)
        self._prepared: Calibration | None = None
        self._loss = _CountedPositions()
        self._weights: set[str] | None = None  # those that a step is known to run, if it runs to its end
        self._batch: Any = None  # of the last dry step. No other is held, since each adds to a step's memory
        self._has_run = False  # whether that step ran to its end

    @contextmanager
    def prepared(self, samples: int) -> Iterator[Calibration]:
        """Read the samples now, ahead of the analysis. Inside the block, `collect` gives them."""
        with self.collect(samples=samples) as self._prepared:
            try:
                yield self._prepared
            finally:
                self._prepared = None

    def collect(self, *, samples: int | None = None, batches: int | None = None) -> Calibration:
        if self._prepared is not None:
            return self._prepared
        dry, ranks = DryRun(self.trainer, TRAINING_HOOKS), ranks_of(self.trainer)
        own_samples = samples and math.ceil(samples / ranks.size)
        seeds = itertools.count(self.data.seed * MOST_TRACED_STEPS)
        with ExitStack() as stack:
            stack.enter_context(self.tracker.following(dry))
            self._loss.watch(dry)
            training = stack.enter_context(self.data.batches(own_samples if self.given is None else 1))
            source: Iterable[Any] = training
            if self.given is not None and (like := next(training, None)) is not None:
                self._record(dry, like, next(seeds))
                stack.enter_context(forked_rng(self.data.seed))
                source = (_completed(batch, like) for batch in self._own_share(own_samples))
            recorded = filter(None, (self._record(dry, batch, next(seeds)) for batch in source))
            programs = itertools.islice(recorded, batches)
            start = list(itertools.islice(programs, 1))
            model = scratch_copy(self.trainer.lightning_module, share_parameters=True)
            take_on_attributes(model, dry.module)
            calibration = Calibration(model, itertools.chain(start, programs), samples, ranks)
            while self.tracker.awaits_layers():  # a few large batches may not have taken every path
                self._record(dry, self._batch, next(seeds))
        return calibration

    def runs_with(self, edits: Edits) -> bool:
        """Whether the steps still run. They may read what no trace shows, such as an attribute of a layer."""
        if self._has_run and not self._runs(DryRun.training_batch, edits):
            return False
        # On a training batch, since the validation data may be a stream that can be read only once.
        validates = functools.partial(self._runs, DryRun.validation_batch)
        return not self.trainer.enable_validation or validates(edits) or not validates({})

    def _runs(self, step: Callable[[DryRun, Any, int], Any], edits: Edits) -> bool:
        dry = DryRun(self.trainer, TRAINING_HOOKS)
        set_edits(dry.module, edits_of(dry.module) | edits)
        with suppress_model_errors():
            step(dry, self._batch, self.data.seed)
            return True
        return False

    def _own_share(self, samples: int | None) -> Iterable[Any]:
        trainer, given = self.trainer, self.given
        assert given is not None
        if isinstance(getattr(given, "sampler", None), DistributedSampler):
            return spread(given, samples, seed=trainer.global_step)
        batches = spread(given, samples and samples * trainer.world_size, seed=trainer.global_step)
        return itertools.islice(batches, trainer.global_rank, None, trainer.world_size)

    def _record(self, dry: DryRun, batch: Any, seed: int) -> Program | None:
        """None if the step skips this batch."""
        self.tracker.program, self._batch, self._has_run = None, batch, False
        try:
            dry.training_batch(batch, seed)
        except Exception as error:
            raise_machine_failure(error)
            # What follows the last layer is not needed, and may want gradients or labels that a dry step lacks.
            needed = self._weights or {
                key for key, p in dry.module.named_parameters() if p.requires_grad and p.ndim > 1
            }
            if not (self.tracker.has_reached_loss or needed <= _weights_of(self.tracker.program)):
                raise UnsupportedError(
                    f"Calibration runs training_step on a copy of the module, where it failed ({type(error).__name__}: "
                    f"{error}). Nothing was changed. If the step runs without the callback, keep what it needs of the "
                    "real run, such as gradients or an open connection, until after its last call of the network."
                ) from error
        else:
            self._weights = self._weights or _weights_of(self.tracker.program)
            self._has_run = True
        count_optimizer_step(dry.trainer)
        return self.tracker.program and replace(self.tracker.program, counted=self._loss.counted)


def _weights_of(program: Program | None) -> set[str]:
    return {key for step in program.steps for key in step.weights} if program else set()


def _completed(batch: Any, like: Any) -> Any:
    """A batch of `calibration_data`, with what it lacks of the training batch `like`, such as the labels."""
    parts, size, new_size = items_of(like), samples_in(like), samples_in(batch)
    first = next(addressed(like), None)
    if isinstance(batch, Tensor) and not isinstance(like, Tensor):
        alike = [(at, tensor) for at, tensor in addressed(like) if tensor.ndim == batch.ndim and len(at) == 1]
        given = {at[0]: batch for at, _ in sorted(alike, key=lambda found: found[1].dtype != batch.dtype)[:1]}
    else:
        given = items_of(batch)
        if first and (first[0], first[1].ndim) not in [(at, tensor.ndim) for at, tensor in addressed(batch)]:
            given = {}
        elif parts.keys() <= given.keys():
            return batch
    if not given or not isinstance(like, Mapping | list | tuple):
        at, tensor = first or ((), torch.zeros(()))
        index = "".join(f"[{key!r}]" for key in at)
        raise ConfigError(
            f"calibration_data must give batches like the training ones, in which batch{index} is a tensor with "
            f"{tensor.ndim} axes. Give it that form, or leave it out to calibrate on the training data."
        )
    rows = [row % size for row in range(new_size)]

    def resized(part: Any) -> Any:
        if isinstance(part, list | tuple) and len(part) == size:
            return [part[row] for row in rows]
        return map_nested(lambda tensor: tensor[rows] if tensor.shape[:1] == (size,) else tensor, part)

    whole = {key: resized(part) for key, part in parts.items()} | given
    if isinstance(like, Mapping):
        return whole
    return type(like)(*whole.values()) if hasattr(like, "_fields") else type(like)(whole.values())
