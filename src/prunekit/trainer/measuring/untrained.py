"""Noticing a model that has yet to learn its task, such as a pretrained backbone with a new head.

Freshly drawn weights are as good in any order. So the head that the loss pulls on hardest is shuffled, and zeroed, in
dry steps: if the loss is no worse for it, that head knows nothing. This needs no labels' meaning and no kind of loss.
"""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from prunekit.graph.network import network_of
from prunekit.trainer.dry_run import TRAINING_HOOKS, DryRun
from prunekit.trainer.tracking.steps import StepTracer
from prunekit.utils.batches import samples_in
from prunekit.utils.failures import suppress_model_errors
from prunekit.utils.forwards import StopForward

SAMPLES, _MOST_BATCHES = 32, 4
_SHUFFLES = 7
_CLEAR_GAIN, _GAIN, _DEVIATIONS = 0.5, 0.15, 3  # over the best of the spoilt heads: as shares of its loss, or in noise


def first_batches(data: Iterable[Any]) -> list[Any]:
    """As many as `is_untrained` needs."""
    batches: list[Any] = []
    for batch in data:
        batches.append(batch)
        if len(batches) == _MOST_BATCHES or sum(map(samples_in, batches)) >= SAMPLES:
            break
    return batches


def is_untrained(trainer: pl.Trainer, batches: list[Any]) -> bool:
    """False where the steps give no loss to tell by."""
    dry = DryRun(trainer, TRAINING_HOOKS)

    def stop_at(loss: Tensor, *args: Any, **kwargs: Any) -> None:
        raise StopForward(loss)

    vars(dry.module)["manual_backward"] = stop_at
    with suppress_model_errors():  # calibration, or the first real step, reports what is wrong with the step
        head = _main_head(dry, batches[0])
        if head is not None:
            return _knows_nothing(head, lambda: sum(_loss(dry, *each).item() for each in enumerate(batches)))
    return False


def _loss(dry: DryRun, seed: int, batch: Any) -> Tensor:
    progress = dry.trainer.fit_loop.epoch_loop.batch_progress
    before = progress.state_dict()  # so that each trial takes the same path
    result = dry.training_batch(batch, seed)
    progress.load_state_dict(before)
    return result["loss"] if isinstance(result, Mapping) else result


def _main_head(dry: DryRun, batch: Any) -> nn.Parameter | None:
    """The weight with the largest gradient, among the last ones before the loss."""
    tracer = StepTracer(dry.module)
    with tracer.watching("training_step", batch):
        loss = _loss(dry, 0, batch)
    if tracer.program is None:
        return None
    others = network_of(tracer.program)[1]  # a frozen loss network's, or a teacher's
    weights = [p for key, p in dry.module.named_parameters() if p.ndim > 1 and key not in others]
    if frozen := [weight for weight in weights if not weight.requires_grad and weight.is_floating_point()]:
        for weight in frozen:  # under adapters, the head that counts may be frozen
            weight.requires_grad_()
        loss = _loss(dry, 0, batch)
    heads = _last_weights(loss, set(weights))
    if not heads:
        return None
    norms = [float(gradient.norm()) for gradient in torch.autograd.grad(loss, heads)]
    return heads[norms.index(max(norms))]


def _last_weights(loss: Tensor, weights: set[nn.Parameter]) -> list[nn.Parameter]:
    def weight_of(node: Any) -> nn.Parameter | None:
        """Through a transpose, a cast or weight norm, whose direction is its largest input."""
        for _ in range(4):
            inputs = [each for each, _ in node.next_functions if each is not None]
            if node.name().startswith("WeightNorm"):
                inputs = inputs[:1]
            if len(inputs) != 1:
                break
            node = inputs[0]
        return node.variable if getattr(node, "variable", None) in weights else None

    found: dict[nn.Parameter, None] = {}
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        inputs = [each for each, _ in node.next_functions if each is not None]
        is_layer = any(word in node.name().lower() for word in ("mm", "conv", "linear", "mv"))
        own = [weight for weight in map(weight_of, inputs) if weight is not None] if is_layer else []
        found.update(dict.fromkeys(own))
        if not own:
            waiting += inputs
    return list(found)


def _knows_nothing(head: nn.Parameter, loss: Callable[[], float]) -> bool:
    actual, values = loss(), head.detach().flatten().clone()
    generator = torch.Generator().manual_seed(0)

    def loss_with(spoilt: Tensor) -> float:
        head.detach().copy_(spoilt.view(head.shape))
        with contextlib.suppress(ValueError, AssertionError):  # a step may check that its loss is finite
            return found if math.isfinite(found := loss()) else math.inf
        return math.inf

    best, shuffled = loss_with(torch.zeros_like(values)), []
    for _ in range(_SHUFFLES):
        shuffled.append(loss_with(values[torch.randperm(len(values), generator=generator)]))
        best = min(best, shuffled[-1])
        if not math.isfinite(actual) or actual >= best:
            return math.isfinite(actual)
        if len(shuffled) > 1 and best - actual > _CLEAR_GAIN * abs(best):
            return False
    noise = statistics.pstdev(each for each in [best, *shuffled] if math.isfinite(each))
    return best - actual <= min(_GAIN * abs(best), _DEVIATIONS * noise)
