"""Timing things against each other. They take turns, so that a drift in the machine's speed falls on all alike."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch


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
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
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


def describe(device: torch.device) -> str:
    if device.type == "cpu":
        threads = torch.get_num_threads()
        return f"CPU, {threads} thread{'s' * (threads > 1)}"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
