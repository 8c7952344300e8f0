"""Real Trainers that take turns, step by step. Each has a thread of its own, and only one runs at a time."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import pytorch_lightning as pl
import torch

from benchmarks.speed.setting import Setting
from prunekit.cost.timing import Spread, time_in_turns

Result = dict[str, Any]
_FEWEST_ROUNDS = 4


class Stop(Exception):
    """Ends a fit that has been measured."""


class PausedFit(pl.Callback):
    """Each call makes one turn of optimizer steps, with all that the Trainer does around them."""

    def __init__(self, setting: Setting, module: pl.LightningModule, model: str, *callbacks: Any) -> None:
        self.steps = setting.steps_per_turn
        self._go, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._error: BaseException | None = None
        self._is_over = False
        trainer, loader = setting.trainer(self, *callbacks), setting.loader(model)
        self._thread = threading.Thread(target=self._fit, args=(trainer, module, loader), daemon=True)

    def _fit(self, trainer: pl.Trainer, module: pl.LightningModule, loader: Any) -> None:
        try:
            self._go.acquire()
            if not self._is_over:
                trainer.fit(module, loader)
        except BaseException as error:
            self._error = error
        self._is_over = True
        self._paused.release()

    def on_train_batch_start(self, trainer: pl.Trainer, module: pl.LightningModule, batch: Any, index: int) -> None:
        if index and index % self.steps == 0:
            self._paused.release()
            self._go.acquire()
            if self._is_over:
                raise Stop

    def __call__(self) -> None:
        self._go.release()
        self._paused.acquire()
        if self._is_over:
            raise RuntimeError("The fit ended before it was measured.") from self._error

    def __enter__(self) -> "PausedFit":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over = True
        self._go.release()
        self._thread.join()


def times(setting: Setting, runs: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, list[float]]:
    """As many rounds as fit into about `seconds`, after two to warm up."""
    device = torch.device(setting.device)
    found = time_in_turns(runs, device, rounds=0, warmup=2)
    deadline = time.perf_counter() + seconds * setting.patience
    while time.perf_counter() < deadline or len(next(iter(found.values()))) < _FEWEST_ROUNDS:
        for name, more in time_in_turns(runs, device, rounds=2, warmup=0).items():
            found[name] += more
    return found


def pooled(
    measure: Callable[[Setting, str, float], dict[str, Result]], model: str, seconds: float, setting: Setting
) -> dict[str, Result]:
    """The rounds of several new pairs of fits, since where its tensors happen to lie makes a fit faster or slower."""
    runs = [measure(setting, model, seconds / setting.pairs) for _ in range(setting.pairs)]

    def side(name: str, index: int) -> list[float]:
        return [taken for run in runs for taken in run[name]["seconds"][index]]

    return {name: compared(side(name, 0), side(name, 1)) for name in runs[0]}


def compared(above: list[float], below: list[float], **details: Any) -> Result:
    return result(
        Spread.of([a / b for a, b in zip(above, below, strict=True)]),
        rounds=len(above),
        seconds=[above, below],
        **details,
    )


def result(spread: Spread, **details: Any) -> Result:
    return {"ratio": spread.median, "low": spread.low, "high": spread.high, **details}
