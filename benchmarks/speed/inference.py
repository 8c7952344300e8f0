"""Models at half their FLOPs: ResNet-50 beside Torch-Pruning's, in torch and in onnxruntime, and ViT-B."""

import copy
import functools
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import onnxruntime
import torch
import torch_pruning as tp
from torch import nn

import prunekit
from benchmarks.sessions import timed_session
from benchmarks.speed.setting import Setting
from benchmarks.speed.turns import Result, compared, times

_KEEP = 0.5
_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}


def _by_peer(dense: nn.Module, example: torch.Tensor, round_to: int | None) -> nn.Module:
    """By magnitude, at the mildest ratio of channels, in hundredths, that meets the budget."""
    budget = _KEEP * prunekit.count(dense, example).flops

    @functools.cache
    def pruned(percent: int) -> tuple[nn.Module, bool]:
        net = copy.deepcopy(dense)
        importance = tp.importance.GroupMagnitudeImportance()
        options = {"pruning_ratio": percent / 100, "round_to": round_to, "ignored_layers": [net.fc]}
        tp.pruner.BasePruner(net, example, importance=importance, **options).step()
        return net.eval(), prunekit.count(net, example).flops <= budget

    percent = round(100 * (1 - _KEEP**0.5))  # cost goes with the square of the width
    while not pruned(percent)[1]:
        percent += 1
    while pruned(percent - 1)[1]:
        percent -= 1
    return pruned(percent)[0]


def _in_onnxruntime(setting: Setting, net: nn.Module, example: torch.Tensor) -> Callable[[], object]:
    with tempfile.TemporaryDirectory() as folder:
        prunekit.export(net, example, path := Path(folder, "net.onnx"))
        session = timed_session(path.read_bytes(), _PROVIDERS[setting.device])
    return functools.partial(session.run, None, {"input": setting.images().cpu().numpy()})


def inference(setting: Setting, model: str = "resnet50", seconds: float = 12) -> dict[str, Result]:
    dense, images = setting.network(model).eval(), setting.images()
    example = images[:1].cpu()
    nets = {"dense": dense, "prunekit": copy.deepcopy(dense)}
    prunekit.prune(nets["prunekit"], example, keep=_KEEP)
    nets |= {"peer": _by_peer(dense, example, None), "peer_rounded": _by_peer(dense, example, 8)}
    flops = {name: prunekit.count(net, example).flops for name, net in nets.items()}

    found = {}
    if setting.precision == "fp32" and _PROVIDERS[setting.device] in onnxruntime.get_available_providers():
        sessions = {name: _in_onnxruntime(setting, net, example) for name, net in nets.items()}
        found["onnxruntime"] = times(setting, sessions, seconds)
    runs = {name: functools.partial(net.to(setting.device), images) for name, net in nets.items()}
    with torch.no_grad(), torch.autocast(setting.device, torch.bfloat16, enabled=setting.precision == "bf16"):
        found["torch"] = times(setting, runs, seconds)
    return {
        f"inference/{runtime}/{name}": compared(
            measured[name],
            measured["prunekit"],
            note=f"FLOPs {flops['prunekit'] / flops['dense']:.1%}"
            + f" against {flops[name] / flops['dense']:.1%}" * (name != "dense"),
        )
        for runtime, measured in found.items()
        for name in ("dense", "peer", "peer_rounded")
    }


def transformer(setting: Setting, model: str = "vit_b_16", seconds: float = 40) -> dict[str, Result]:
    if setting.precision != "fp32" or _PROVIDERS[setting.device] not in onnxruntime.get_available_providers():
        return {}
    setting = setting if setting.tiny else replace(setting, size=224)
    dense, example = setting.network(model).eval(), setting.images()[:1].cpu()
    nets = {"dense": dense, "pruned": copy.deepcopy(dense)}
    prunekit.prune(nets["pruned"], example, keep=_KEEP)
    share = prunekit.count(nets["pruned"], example).flops / prunekit.count(dense, example).flops
    found = times(setting, {name: _in_onnxruntime(setting, net, example) for name, net in nets.items()}, seconds)
    note = f"FLOPs {share:.1%}, {setting.size} px"
    return {"inference/onnxruntime/vit": compared(found["dense"], found["pruned"], note=note)}
