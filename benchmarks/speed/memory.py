"""The peak memory of tensors, by the allocator's own count. The size of the process would flatter a ratio."""

import contextlib
import gc
from typing import Any

import pytorch_lightning as pl
import torch
from torch.profiler import ProfilerActivity, profile, record_function

from benchmarks.speed.setting import Setting, Training
from benchmarks.speed.training import scorer
from benchmarks.speed.turns import Result, Stop

_MARK = "the first step is over"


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


def _peaks(setting: Setting, model: str, *callbacks: pl.Callback) -> tuple[int, int]:
    """In bytes: up to the end of the first step, and in the two steps after it."""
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
            peaks.append(held)
        else:
            held += event.nbytes()
            peaks[-1] = max(peaks[-1], held)
    first, later = peaks
    return first, later


def peak_memory(setting: Setting, model: str = "resnet50") -> dict[str, Result]:
    plain = max(_peaks(setting, model))
    first, later = _peaks(setting, model, scorer())
    return {
        f"memory/{name}": {"ratio": peak / plain, "note": f"{peak / 1e6:,.0f} over {plain / 1e6:,.0f} MB"}
        for name, peak in (("scoring", later), ("first_step", first))
    }
