"""Timing things against each other. They take turns, so that a drift in the machine's speed falls on all alike."""

import math
import platform
import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from prunekit.utils.devices import synchronize

_FEWEST_ROUNDS, _MOST_ROUNDS = 12, 200


class Spread(NamedTuple):
    """A median, between its lower and upper quartile."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(*np.quantile(values, (0.5, 0.25, 0.75)).tolist())


def clock(device: torch.device) -> float:
    """Seconds, read once the device has finished its work."""
    synchronize(device)
    return time.perf_counter()


def time_in_turns(
    runs: Mapping[str, Callable[[], object]], device: torch.device, *, rounds: int, warmup: int = 2
) -> dict[str, list[float]]:
    """The seconds that each run took in each round. Every other round goes in the opposite order."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for turn in range(warmup + rounds):
        for name in list(runs)[:: -1 if turn % 2 else 1]:
            start = clock(device)
            runs[name]()
            seconds[name].append(clock(device) - start)
    return {name: values[warmup:] for name, values in seconds.items()}


class Ratio(NamedTuple):
    """One run's time over another's.

    Attributes:
        spread: Of the ratio, over the rounds.
        error: The standard error of its median.
        seconds: The median time of the other run.
    """

    spread: Spread
    error: float
    seconds: float


def time_ratio(
    run: Callable[[], object], reference: Callable[[], object], device: torch.device, *, error: float, seconds: float
) -> Ratio:
    """Time the two in turns until their ratio is known to within `error`, or for about `seconds`."""
    runs = {"run": run, "reference": reference}
    found = time_in_turns(runs, device, rounds=_FEWEST_ROUNDS, warmup=3)
    while True:
        # In pairs of rounds, since whichever goes first follows itself, and finds its weights in the cache.
        ours, theirs = (np.reshape(found[name], (-1, 2)).sum(axis=1) for name in runs)
        spread = Spread.of((ours / theirs).tolist())
        # For a normal distribution, the median's standard error is 0.93 of the quartiles' distance over root n.
        reached = 0.93 * (spread.high - spread.low) / math.sqrt(len(ours))
        spent = ours.sum() + theirs.sum()
        if (reached <= error and spent >= seconds / 5) or spent >= seconds or 2 * len(ours) >= _MOST_ROUNDS:
            return Ratio(spread, reached, float(np.median(found["reference"])))
        for name, more in time_in_turns(runs, device, rounds=4, warmup=0).items():
            found[name] += more


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.is_file() else None
    return named[1] if named else platform.processor() or platform.machine()


def describe(device: torch.device) -> str:
    if device.type == "cpu":
        threads = torch.get_num_threads()
        return f"CPU, {threads} thread{'s' * (threads > 1)}"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
