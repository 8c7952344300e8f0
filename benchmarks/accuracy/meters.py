"""FLOPs and latency, measured with neither pruning library."""

import statistics
import time
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.accuracy.problems import Problem


@torch.no_grad()
def flops(problem: Problem, net: nn.Module) -> int:
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # it misses fused attention
        problem.raw_outputs(net.eval(), problem.example())
    return counter.get_total_flops()


@torch.no_grad()
def latencies_ms(problem: Problem, nets: Sequence[nn.Module], rounds: int = 15) -> list[float]:
    """Each network's median CPU time for a batch. They take turns, so that a busy spell slows them alike."""
    images = problem.example(problem.timing_batch)
    times: list[list[float]] = [[] for _ in nets]
    for _ in range(rounds):
        for net, taken in zip(nets, times, strict=True):
            problem.raw_outputs(net.eval(), images)  # the previous network has emptied the caches
            start = time.process_time()
            problem.raw_outputs(net, images)
            taken.append(time.process_time() - start)
    return [1000 * statistics.median(taken) for taken in times]
