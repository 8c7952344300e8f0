"""Finding the modules that are copies of each other."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from prunekit.surgery.origins import origin_of
from prunekit.surgery.tensors import slots
from prunekit.utils.names import plain


@dataclass(eq=False)
class Pair:
    """Two modules of one architecture. A path is None for a module outside the LightningModule."""

    modules: tuple[nn.Module, nn.Module]
    paths: tuple[str | None, str | None]
    views: tuple[list[nn.Module], list[nn.Module]]  # for each, the modules with just its parameters, such as a wrapper
    is_linked: bool = False  # whether one is updated from the other
    listed_by: tuple[set[Any], set[Any]] = field(default_factory=lambda: (set(), set()))
    handed_out: list[tuple[str, Tensor]] = field(default_factory=list)


def find_pairs(model: nn.Module, outside: Iterable[nn.Module]) -> list[Pair]:
    """The largest modules that look like copies of each other: by their values, or by each being much of the model."""
    candidates: list[tuple[str | None, nn.Module]] = [*model.named_modules()]
    own = set(model.modules())
    candidates += [(None, module) for root in outside for module in root.modules() if module not in own]
    alike = defaultdict(list)
    for path, module in candidates:
        tensors = slots(module)
        if any(slot.tensor.ndim > 1 for slot in tensors.values()) and not any(
            map(nn.parameter.is_lazy, module.parameters())
        ):
            shapes = tuple((plain(key), *origin_of(slot.module, slot.name)["dense"]) for key, slot in tensors.items())
            alike[shapes].append((path, module))
    total, listed = (
        _size(model),
        {m for parent in own if isinstance(parent, nn.Sequential | nn.ModuleList) for m in parent},
    )

    def views(module: nn.Module) -> list[nn.Module]:
        parameters = set(module.parameters())
        return [
            other
            for _, other in candidates
            if _first(other) is _first(module) and set(other.parameters()) == parameters
        ]

    pairs: list[Pair] = []
    covered: set[nn.Module] = set()
    for members in sorted(alike.values(), key=lambda members: -_size(members[0][1])):
        before = len(pairs)
        for (path, first), (other_path, second) in itertools.combinations(members, 2):
            if path is None or second in covered or not set(first.parameters()).isdisjoint(second.parameters()):
                continue
            is_network = sum(parameter.ndim > 1 for parameter in first.parameters()) > 1
            is_large = is_network and 3 * _size(first) >= total and not {first, second} <= listed
            if is_large or _are_similar(first, second):
                pairs.append(Pair((first, second), (path, other_path), (views(first), views(second))))
        covered.update(inner for pair in pairs[before:] for inner in pair.modules[1].modules())
    return pairs


def _first(module: nn.Module) -> Tensor | None:
    return next(module.parameters(), None)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if not nn.parameter.is_lazy(parameter))


def _are_similar(first: nn.Module, second: nn.Module) -> bool:
    a, b = (next((p.detach() for p in module.parameters() if p.ndim > 1), None) for module in (first, second))
    if a is None or b is None or a.shape != b.shape:
        return False
    return float(torch.cosine_similarity(a.flatten()[:4096].float().cpu(), b.flatten()[:4096].float().cpu(), 0)) > 0.95
