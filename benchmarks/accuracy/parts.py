"""What each part of AutoPruner's method adds, on ResNet-18 with no fine-tuning. It fills docs/auto.md."""

import argparse
import copy
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.accuracy.pretrained import ImageNetSample
from benchmarks.accuracy.workers import prepare_process
from benchmarks.pages import markdown_table, put
from prunekit import trace
from prunekit.program import Program
from prunekit.pruning.allocation import evenly
from prunekit.pruning.auto.method import AutoMethod
from prunekit.pruning.auto.widths import choose_widths
from prunekit.pruning.budget import Budget
from prunekit.pruning.calibration import Calibration
from prunekit.pruning.reconstruction import Reconstruction
from prunekit.utils.progress import Progress


def models(problem: ImageNetSample, keep: float) -> Iterator[tuple[str, nn.Module]]:
    """Each has one more part than the one before it. The groups are measured once for all."""
    dense, budget = problem.network().eval().to(memory_format=torch.channels_last), Budget(keep)
    analysis, batches = trace(dense, problem.example()), problem.splits["train"][0].split(problem.batch_size)
    even = analysis.counts_without(evenly(analysis, budget, np.zeros(len(analysis.alive))))
    with Calibration(dense, map(Program.of, batches)) as calibration:
        whole = AutoMethod(analysis, calibration, Progress())
        curves = whole.measure(budget.floors(analysis))

        def pruned(counts: np.ndarray, *, refit: bool = True, **without: dict[str, object]) -> nn.Module:
            method, readers = copy.copy(whole), [replace(reader, **without) for reader in whole.work.readers if refit]
            method.work = Reconstruction(whole.fitting, analysis, readers, whole.work.sampler.positions)
            method.work.rows_seen = whole.work.rows_seen
            if "shortcuts" in without:
                method.work.remember_dense_outputs()
            repair, net = method.refit(curves, counts), copy.deepcopy(dense)
            replace(analysis).remove(net, repair.units)
            repair.write(net)
            return net

        # Backwards, since the targets without shortcuts overwrite those with them.
        yield "and widths from the measured curves", pruned(choose_widths(curves, analysis, budget, keep))
        yield "and a fit past each activation", pruned(even)
        yield "and the residual stream as the target", pruned(even, activations={})
        yield "and least squares, in forward order", pruned(even, activations={}, shortcuts={})
        yield "Even widths, channels by second-order error", pruned(even, refit=False)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy.parts", description=__doc__)
    parser.add_argument("--imagenet-sample", type=Path, default=ImageNetSample.root, help="see docs/accuracy.md")
    problem, lines = ImageNetSample(parser.parse_args().imagenet_sample), []
    for label, net in models(problem, keep=0.5):
        logits = problem.logits(net, "val")
        lines.append([label, f"{problem.divergence(logits, 'val'):.2f}", f"{problem.accuracy(logits, 'val'):.1f}"])
        print(*lines[-1], f"after {time.process_time():.0f} CPU s", flush=True)
    put("auto.md", "parts", markdown_table(["Method", "KL from the dense model", "Top-1"], lines[::-1]))


if __name__ == "__main__":
    prepare_process()
    main()
