"""What one call of `prune` gains on a GPU, and how long it takes there. The CPU's figures have pages of their own."""

import copy
import functools
import os
import tempfile
from typing import Any
from unittest import mock

import torch

import prunekit
from benchmarks.speed.setting import Setting
from benchmarks.speed.turns import Result, compared, times
from prunekit.cost.timing import clock

_SAMPLES = 512


def _halved(setting: Setting, model: str, seconds: float, **options: Any) -> Result:
    """The dense model's time over the pruned one's."""
    device, images = torch.device(setting.device), setting.images()
    dense = setting.network(model).eval().to(device)
    pruned, start = copy.deepcopy(dense), clock(device)
    prunekit.prune(pruned, images[:1], keep=0.8 if setting.tiny else 0.5, **options)  # a toy's time is mostly fixed
    took = clock(device) - start
    share = prunekit.count(pruned, images).flops / prunekit.count(dense, images).flops
    notes = [f"FLOPs {share:.1%}", f"pruning took {took:.0f} s"]
    if heads := _heads(dense):
        notes.append(f"{_heads(pruned)} of {heads} heads")
    runs = {"dense": functools.partial(dense, images), "pruned": functools.partial(pruned, images)}
    with torch.no_grad():
        found = times(setting, runs, seconds)
    return compared(found["dense"], found["pruned"], note=", ".join(notes))


def _heads(model: torch.nn.Module) -> int:
    return sum(getattr(module, "num_heads", 0) for module in model.modules())


def automatic(setting: Setting, model: str, seconds: float = 8) -> dict[str, Result]:
    images = setting.images()
    batches = (torch.rand_like(images) for _ in range(16 if setting.tiny else _SAMPLES // setting.batch))
    return {f"auto/{model}": _halved(setting, model, seconds, data=batches)}


def latency(setting: Setting, model: str, seconds: float = 8) -> dict[str, Result]:
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, PRUNEKIT_CACHE=empty):
        return {"latency": _halved(setting, model, seconds, resource=prunekit.Latency(batch_size=setting.batch))}
