"""The optimizers and learning-rate schedules of the ready tasks."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR

from prunekit.utils.torch_compat import ONE_CYCLE_PHASES

OptimizerName = Literal["adamw", "sgd"]
ScheduleName = Literal["one_cycle", "cosine", "step", "constant"]


class _OneCycle(OneCycleLR):
    """A run that is resumed with more epochs follows the longer cycle, where OneCycleLR would stop with an error."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        length = ("total_steps", ONE_CYCLE_PHASES)
        super().load_state_dict({key: value for key, value in state_dict.items() if key not in length})


def make_optimizer(parameters: Iterable[torch.nn.Parameter], options: Mapping[str, Any]) -> torch.optim.Optimizer:
    shared = {"lr": options["lr"], "weight_decay": options["weight_decay"]}
    if options["optimizer"] == "sgd":
        return torch.optim.SGD(parameters, momentum=options["momentum"], **shared)
    return torch.optim.AdamW(parameters, betas=(options["momentum"], 0.999), **shared)


def make_schedule(optimizer: torch.optim.Optimizer, options: Mapping[str, Any], steps: int) -> LRScheduler:
    """A schedule that advances once an optimizer step, over a run of `steps`."""
    name, warmup = options["schedule"], options["warmup_steps"]
    if name == "one_cycle":
        # OneCycleLR divides by zero when a phase is a single step.
        steps = max(steps, 4)
        rise = min(max(warmup or 0.3 * steps, 2), steps - 1)
        return _OneCycle(optimizer, options["lr"], total_steps=steps, pct_start=rise / steps, cycle_momentum=False)

    def factor(step: int) -> float:
        ramp = min(1.0, (step + 1) / warmup) if warmup else 1.0
        if name == "cosine":
            return ramp * (1 + math.cos(math.pi * min(step / max(steps, 1), 1))) / 2
        if name == "step":
            return ramp * 0.1 ** sum(step >= share * steps for share in options["milestones"])
        return ramp

    return LambdaLR(optimizer, factor)
