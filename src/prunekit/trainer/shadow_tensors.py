"""Averages and masks that are kept as bare tensors: a dict by name, or a list in the order of the parameters."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from prunekit.surgery.cut import Cut
from prunekit.surgery.tensors import named_tensors, select
from prunekit.trainer.module_pairs import are_similar


class Shadow(NamedTuple):
    container: Any
    place: Any
    key: str  # of the tensor whose shape it has
    is_average: bool  # as opposed to a mask, an importance or a sum of gradients


def find_shadows(model: nn.Module, containers: Iterable[Any]) -> list[Shadow]:
    """Call it ahead of a cut, while the shapes still agree."""
    tensors = {key: slot.tensor for key, slot in named_tensors(model).items()}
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
                places = dict(zip(keys, items, strict=True))
                largest = max(keys, key=lambda key: tensors[key].numel())
                is_average = are_similar(items[places[largest]], tensors[largest])
                shadows += [Shadow(container, place, key, is_average) for key, place in places.items()]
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
            yield [prefix + name for name in named_tensors(module)]


@torch.no_grad()
def cut_shadows(shadows: Iterable[Shadow], cut: Cut, refitted: dict[str, Tensor]) -> None:
    for container, place, key, is_average in shadows:
        if key in cut.kept:
            container[place] = select(container[place], cut.kept[key])
        if is_average and key in refitted:
            container[place].copy_(refitted[key])


def restart_shadows(shadows: Iterable[Shadow], model: nn.Module) -> None:
    """Give the averages the model's shapes and values."""
    tensors = named_tensors(model)
    for container, place, key, is_average in shadows:
        if is_average:
            container[place] = tensors[key].tensor.detach().to(container[place], copy=True)
