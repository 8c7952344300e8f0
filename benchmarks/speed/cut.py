"""How long the automatic cut takes. The models are untrained and the samples are noise, which the work hardly feels."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock

import prunekit
from benchmarks.speed.setting import Setting
from benchmarks.speed.turns import Result
from prunekit.cost.timing import clock

_BATCHES, _BATCH = 16, 32
_WORDS, _TOKENS = 30_000, 32
_WIDTH = {"cuts": ("width",)}


class _Text(nn.Module):
    def __init__(self, layers: int, heads: int, width: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(_WORDS, width), nn.Linear(width, 2)
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, heads, 4 * width, 0, "gelu", batch_first=True) for _ in range(layers))
        )

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(ids))[:, 0])


def _batches(setting: Setting, size: int | None) -> list[Tensor]:
    """Of images of this size, or else of token ids."""
    torch.manual_seed(0)
    count = 16 if setting.tiny else _BATCHES * _BATCH
    samples = torch.randn(count, 3, size, size) if size else torch.randint(_WORDS, (count, _TOKENS))
    return list(samples.to(setting.device).split(_BATCH))


def _seconds(setting: Setting, work: Callable[[], object]) -> float:
    start = clock(device := torch.device(setting.device))
    work()
    return clock(device) - start


def _cut(setting: Setting, dense: nn.Module, batches: list[Tensor], **options: Any) -> float:
    """Without the trace and the rehearsal."""
    pruner = prunekit.AutoPruner(copy.deepcopy(dense), batches[0][:1], keep=0.5, **options)
    return _seconds(setting, functools.partial(pruner.prune, batches, progress=False))


def _over(seconds: float, reference: float) -> Result:
    return {"ratio": seconds / reference, "note": f"{seconds:.1f} over {reference:.1f} s", "rounds": 1}


def over_a_pass(setting: Setting, model: str) -> dict[str, Result]:
    is_text = model == "text"
    dense = _Text(*((1, 4, 32) if setting.tiny else (6, 12, 768))) if is_text else setting.network(model)
    dense, batches = dense.eval().to(setting.device), _batches(setting, None if is_text else setting.size)
    with torch.no_grad():
        dense(batches[0])
        one_pass = _seconds(setting, lambda: [dense(batch) for batch in batches])
    width, default = _cut(setting, dense, batches, **_WIDTH), _cut(setting, dense, batches)
    return {f"cut/{model}": _over(width, one_pass), f"cut/{model}/default": _over(default, width)}


def _blocks(setting: Setting, count: int) -> nn.Module:
    torch.manual_seed(0)
    blocks = (BasicBlock(32, 32) for _ in range(count))
    net = nn.Sequential(nn.Conv2d(3, 32, 3), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    return net.eval().to(setting.device)


def depth(setting: Setting) -> dict[str, Result]:
    batches, counts = _batches(setting, setting.size // 8), (2, 1) if setting.tiny else (40, 4)
    return {"cut/depth": _over(*(_cut(setting, _blocks(setting, count), batches, **_WIDTH) for count in counts))}


def three_budgets(setting: Setting) -> dict[str, Result]:
    """Both times include the trace and the rehearsal."""
    dense, batches = setting.network("resnet18").eval().to(setting.device), _batches(setting, setting.size * 3 // 5)
    model, example = copy.deepcopy(dense), batches[0][:1]
    one = _seconds(setting, lambda: prunekit.prune(model, example, data=batches, **_WIDTH))
    three = _seconds(setting, lambda: prunekit.sweep(dense, example, batches, **_WIDTH))
    return {"cut/sweep": _over(three, one)}
