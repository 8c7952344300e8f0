"""The peak memory of tensors, by the allocator's own count. The size of the process would flatter a ratio."""

import contextlib
import gc
from collections.abc import Container
from dataclasses import replace
from typing import Any

import pytorch_lightning as pl
import torch
from torch.profiler import ProfilerActivity, profile, record_function

from benchmarks.speed.setting import Setting, Training
from benchmarks.speed.training import scorer
from benchmarks.speed.turns import Result, Stop
from prunekit import GroupFisherPruningCallback, LassoPruningCallback

_MARK = "the first step is over"
_WIDE = 1100  # columns. A narrower layer's X'X could be mistaken for a weight or an activation of that size.


class _TwoMoreSteps(pl.Callback):
    first_peak = 0

    def on_train_batch_start(self, trainer: pl.Trainer, module: pl.LightningModule, batch: Any, index: int) -> None:
        if index == 1 and module.device.type == "cuda":
            self.first_peak = torch.cuda.max_memory_allocated()
            torch.cuda.reset_peak_memory_stats()
        elif index == 1:
            with record_function(_MARK):
                pass
        elif index == 3:
            raise Stop


def _peaks(setting: Setting, model: str, *callbacks: pl.Callback, apart: Container[int] = ()) -> tuple[int, int]:
    """In bytes: up to the end of the first step, and in the two steps after it. Sizes `apart` do not count."""
    steps = _TwoMoreSteps()

    def fit() -> None:
        with contextlib.suppress(Stop):
            setting.trainer(steps, *callbacks).fit(Training(setting.network(model)), setting.loader(model))

    gc.collect()
    if setting.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        fit()
        return steps.first_peak - before, torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        fit()
        gc.collect()
    held, peaks = 0, [0]
    events = [event for event in profiled.profiler.kineto_results.events() if event.name() in ("[memory]", _MARK)]
    for event in sorted(events, key=lambda event: event.start_ns()):
        if event.name() == _MARK:
            if len(peaks) == 1:  # the dry steps of a calibration repeat the mark
                peaks.append(held)
        elif abs(event.nbytes()) not in apart:
            held += event.nbytes()
            peaks[-1] = max(peaks[-1], held)
    first, later = peaks
    return first, later


def _over(peak: int, plain: int, more: str = "") -> Result:
    return {"ratio": peak / plain, "note": f"{peak / 1e6:,.0f} over {plain / 1e6:,.0f} MB{more}"}


def peak_memory(setting: Setting, model: str = "resnet50") -> dict[str, Result]:
    plain = max(_peaks(setting, model))
    first, later = _peaks(setting, model, scorer())
    return {"memory/scoring": _over(later, plain), "memory/first_step": _over(first, plain)}


def hard_first_steps(setting: Setting, model: str = "resnet50") -> dict[str, Result]:
    """Where a plain step needs little, so that tracing and rehearsal weigh most."""
    cases = {
        "batch_1": (replace(setting, batch=1), model, scorer()),
        "bf16_true": (replace(setting, batch=1, precision="bf16-true"), model, scorer()),
        "frozen_backbone": (setting, "frozen_backbone", scorer(keep=0.9999, exclude=["net.0"])),
    }
    return {
        f"memory/{name}": _over(_peaks(case, net, pruner)[0], max(_peaks(case, net)))
        for name, (case, net, pruner) in cases.items()
    }


def calibration(setting: Setting, model: str = "resnet50") -> dict[str, Result]:
    """Each cuts within the first three steps. X'X is told apart by its size, which only the CPU's profiler shows."""
    if setting.device != "cpu":
        return {}
    columns = {weight[0].numel() for weight in setting.network(model).parameters() if weight.ndim > 1}
    # A layer is measured once those ahead of it are cut, so its X'X may have any smaller size too.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        setting.network(model)(setting.images()).sum().backward()
    in_training = {event.nbytes() for event in profiled.profiler.kineto_results.events()}
    grams = {8 * count**2 for count in range(_WIDE + 1, max(columns) + 1)} - in_training
    pruners = {
        "lasso": LassoPruningCallback(keep=0.5, samples=4 * setting.batch, start_step=1),
        "repair": GroupFisherPruningCallback(keep=0.5, interval=2, end_step=2, repair=True),
    }
    plain, more = max(_peaks(setting, model)), f"; the largest X'X takes {max(grams, default=0) / 1e6:,.0f} MB"
    return {
        f"memory/{name}": _over(max(_peaks(setting, model, pruner, apart=grams)), plain, more)
        for name, pruner in pruners.items()
    }
