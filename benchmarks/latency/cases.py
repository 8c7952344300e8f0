"""Pruning to half the time, and checking it with a timer and an ONNX file that the pruner does not use."""

import copy
import functools
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torchvision
from torch import nn

import prunekit
from benchmarks.sessions import timed_session
from prunekit.tasks.small_models import small_retinanet

KEEP = 0.5
MODELS: dict[str, tuple[str, Callable[[], nn.Module]]] = {
    "resnet18": ("ResNet-18", torchvision.models.resnet18),
    "mobilenet_v2": ("MobileNetV2", torchvision.models.mobilenet_v2),
    "vit_s": ("ViT-S/16", functools.partial(timm.create_model, "vit_small_patch16_224")),
    "retinanet": ("The BCCD RetinaNet", functools.partial(small_retinanet, 4)),
    "resnet50": ("ResNet-50", torchvision.models.resnet50),
}
_FEWEST_ROUNDS = 20


def _build(model: str) -> tuple[nn.Module, Any]:
    torch.manual_seed(0)
    return MODELS[model][1]().eval(), [torch.rand(3, 480, 640)] if model == "retinanet" else torch.rand(1, 3, 224, 224)


def _inference(net: nn.Module, example: Any, runtime: str) -> Callable[[], object]:
    if runtime == "torch":
        return functools.partial(net, example)
    with tempfile.TemporaryDirectory() as folder:
        [name] = prunekit.export(net, example, path := Path(folder, "net.onnx")).inputs
        session = timed_session(path)
    return functools.partial(session.run, None, {name: (example[0] if isinstance(example, list) else example).numpy()})


def halved(model: str, runtime: str, seconds: float) -> dict[str, Any]:
    dense, example = _build(model)
    pruned, start = copy.deepcopy(dense), time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", prunekit.PrunekitWarning)
        prunekit.prune(pruned, example, keep=KEEP, resource=prunekit.Latency(runtime))
    took = time.perf_counter() - start
    timers = [timeit.Timer(_inference(net, example, runtime)) for net in (dense, pruned)]
    with torch.no_grad():
        rounds = [[timer.timeit(3) / 3 for timer in timers]]  # to warm up
        while len(rounds) <= _FEWEST_ROUNDS or np.sum(rounds) < seconds:
            rounds.append([timer.timeit(1) for timer in timers])
    dense_times, pruned_times = np.array(rounds[1:]).T
    low, ratio, high = np.quantile(pruned_times / dense_times, (0.25, 0.5, 0.75)).tolist()
    return {
        "ratio": ratio,
        "low": low,
        "high": high,
        "rounds": len(dense_times),
        "dense_ms": 1000 * float(np.median(dense_times)),
        "flops": prunekit.count(pruned, example).flops / prunekit.count(dense, example).flops,
        "seconds": took,
        "warnings": [str(each.message) for each in caught if each.category is prunekit.PrunekitWarning],
    }


def measuring(model: str, runtime: str) -> dict[str, Any]:
    net, example = _build(model)
    analysis, start = prunekit.trace(net, example), time.perf_counter()
    prunekit.Latency(runtime).measure(net, analysis, progress=False)
    return {"seconds": time.perf_counter() - start}
