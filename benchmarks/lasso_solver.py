"""The time and the peak memory of LASSO pruning, on one wide layer and on all of SSD300.

    python -m benchmarks.lasso_solver [CASE ...]

Each case runs `LassoPruner.prune` in a process of its own, on random weights and inputs. Memory is that process's
peak resident size, torch and the model included. Times are given as the process's CPU time, over all its threads,
and by the clock; on a busy machine only the first means much.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torchvision
from torch import nn

import prunekit
from benchmarks.pages import markdown_table, put
from prunekit.pruning.reconstruction import lasso_solver as solver
from prunekit.pruning.reconstruction import statistics
from prunekit.utils.files import write_text

STAGES = {
    "statistics": [(statistics.Moments, "_multiply")],
    "selection": [(solver, "_lasso_terms"), (solver, "lasso_support")],
    "swaps": [(solver, "_swapped")],
    "refit": [(statistics.Regression, "refit")],
}


def timed_prune(pruner: prunekit.LassoPruner, inputs: Any) -> dict[str, Any]:
    seconds: dict[str, float] = Counter()

    def timed(stage: str, function: Any) -> Any:
        def run(*args: Any) -> Any:
            start = time.process_time()
            result = function(*args)
            seconds[stage] += time.process_time() - start
            return result

        return run

    with ExitStack() as stack:
        for stage, places in STAGES.items():
            for owner, name in places:
                stack.enter_context(mock.patch.object(owner, name, timed(stage, getattr(owner, name))))
        start = time.perf_counter()
        timed("all", partial(pruner.prune, progress=False))(inputs)
    return {
        "cpu_seconds": {stage: round(value, 1) for stage, value in seconds.items()},
        "clock_seconds": round(time.perf_counter() - start, 1),
        "peak_megabytes": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6),
        "threads": torch.get_num_threads(),
    }


def wide_layer(patches: int, *, copies: bool = False) -> dict[str, Any]:
    """Halve the inputs of a 512-to-512 3x3 convolution. With `copies`, nearly every swap on offer is worth making."""
    net = nn.Sequential(nn.Conv2d(64, 512, 1), nn.ReLU(), nn.Conv2d(512, 512, 3)).requires_grad_(False)
    for tensor in net[0].parameters() if copies else ():
        tensor[256:] = tensor[:256]
    fresh = torch.randn(20, 64, 4, 7)  # 10 output positions a sample
    expected = net(fresh)
    pruner = prunekit.LassoPruner(net, fresh, prune_ratio=0.5, samples=patches // 10)
    figures = timed_prune(pruner, (torch.randn(50, 64, 4, 7) for _ in range(patches // 500)))
    return {**figures, "relative_error": round(float((net(fresh) - expected).norm() / expected.norm()), 5)}


def ssd300() -> dict[str, Any]:
    """All layers at the ratio that keeps most, where the matrices are largest. More images would not enlarge them."""
    net = torchvision.models.detection.ssd300_vgg16(num_classes=21, weights_backbone=None)
    images = [torch.rand(3, 300, 300)]
    dense = prunekit.count(net, images).macs
    figures = timed_prune(prunekit.LassoPruner(net, images, prune_ratio=0.2, round_to=1, positions=2048), [images])
    return {**figures, "flops_kept": round(prunekit.count(net, images).macs / dense, 4)}


CASES = {
    "layer_5000": partial(wide_layer, 5_000),
    "layer_50000": partial(wide_layer, 50_000),
    "copies_5000": partial(wide_layer, 5_000, copies=True),
    "ssd300": ssd300,
}


TITLES = {
    "layer_5000": "512-to-512 3x3, 5,000 patches",
    "layer_50000": "The same, 50,000 patches",
    "copies_5000": "The same, 5,000 patches, half its inputs copies",
    "ssd300": "All of SSD300, ratio 0.2, one image",
}


def table(results: dict[str, Any]) -> str:
    def cells(found: dict[str, Any]) -> list[str]:
        return [
            *(f"{found['cpu_seconds'][stage]:.1f} s" for stage in (*STAGES, "all")),
            f"{found['peak_megabytes']:,} MB",
        ]

    rows = [[TITLES[case], *(cells(results[case]) if case in results else ["not measured"])] for case in CASES]
    return markdown_table(["Case", "X'X and X'Y", "LASSO", "Swaps", "Refit", "All, with passes", "Peak memory"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "lasso_solver.json")
    parser.add_argument("--child", choices=CASES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        torch.manual_seed(0)
        print(json.dumps(CASES[options.child]()))
        return
    results = json.loads(options.output.read_text()) if options.output.exists() else {}
    for case in options.cases or CASES:
        child = subprocess.run(
            [sys.executable, "-m", "benchmarks.lasso_solver", "--child", case], check=True, stdout=subprocess.PIPE
        )
        results[case] = {**json.loads(child.stdout), "torch": torch.__version__}
        write_text(options.output, json.dumps(results, indent=1) + "\n")
        print(case, json.dumps(results[case]), flush=True)
    if options.output == parser.get_default("output"):
        put("lasso.md", "solver", table(results))


if __name__ == "__main__":
    main()
