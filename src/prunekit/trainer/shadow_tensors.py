"""Moving averages that are kept as bare tensors: a dict by name, or a list in the order of the parameters."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from prunekit.surgery.cut import Cut
from prunekit.surgery.tensors import select, slots

Shadow = tuple[Any, Any, str]  # a container, a place in it, and the key of the tensor that it mirrors


def find_shadows(model: nn.Module, containers: Iterable[Any]) -> list[Shadow]:
    """Call it ahead of a cut, while the shapes still agree."""
    tensors = {key: slot.tensor for key, slot in slots(model).items()}
    own = set(map(id, tensors.values()))
    shadows: list[Shadow] = []
    for container in containers:
        items = container if isinstance(container, dict) else dict(enumerate(container))
        if len(items) < 2 or not all(isinstance(item, Tensor) and id(item) not in own for item in items.values()):
            continue
        for keys in _key_orders(model, container):
            if len(keys) == len(items) and all(
                key in tensors and tensors[key].shape == item.shape
                for key, item in zip(keys, items.values(), strict=True)
            ):
                shadows += [(container, place, key) for place, key in zip(items, keys, strict=True)]
                break
    return shadows


def _key_orders(model: nn.Module, container: Any) -> Iterator[list[str]]:
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        if isinstance(container, dict):
            yield [f"{prefix}{name}" for name in container]
        elif next(module.children(), None) is not None:
            yield [prefix + name for name, _ in module.named_parameters()]
            yield [prefix + name for name, parameter in module.named_parameters() if parameter.requires_grad]
            yield [prefix + name for name in slots(module)]


@torch.no_grad()
def cut_shadows(shadows: Iterable[Shadow], cut: Cut, refitted: dict[str, Tensor]) -> None:
    for container, place, key in shadows:
        if key in cut.kept:
            container[place] = select(container[place], cut.kept[key])
        if key in refitted:
            container[place].copy_(refitted[key])
