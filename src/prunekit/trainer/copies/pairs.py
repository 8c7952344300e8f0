"""Finding what the user's code holds of the network: copies of its modules, and references to its parameters."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from prunekit.surgery.origins import origin_of
from prunekit.surgery.tensors import named_tensors
from prunekit.trainer.compat import is_lightning
from prunekit.utils.names import without_compile_wrapper

OWN_PACKAGES = ("prunekit.", "lightning.", "lightning_fabric.", "lightning_utilities.", "pytorch_lightning.")
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


@dataclass(eq=False)
class Pair:
    """Two modules of one architecture. A path is None for a module outside the LightningModule."""

    modules: tuple[nn.Module, nn.Module]
    paths: tuple[str | None, str | None]
    views: tuple[list[nn.Module], list[nn.Module]]  # for each, the modules with just its parameters, such as a wrapper
    was_written: list[bool] = field(default_factory=lambda: [False, False])  # by a function that had listed both
    had_gradients: list[bool] = field(default_factory=lambda: [False, False])

    def is_updated(self, side: int) -> bool:
        """Whether this side is known to be updated from the other."""
        return self.was_written[side] and not self.had_gradients[side]


def find_pairs(model: nn.Module, outside: Iterable[nn.Module]) -> list[Pair]:
    """The largest modules that look like copies of each other: by their values, or by each being much of the model."""
    candidates: list[tuple[str | None, nn.Module]] = [*model.named_modules()]
    own = set(model.modules())
    candidates += [(None, module) for root in outside for module in root.modules() if module not in own]
    alike = defaultdict(list)
    for path, module in candidates:
        tensors = named_tensors(module)
        if any(slot.tensor.ndim > 1 for slot in tensors.values()) and not any(
            map(nn.parameter.is_lazy, module.parameters())
        ):
            shapes = tuple(
                (without_compile_wrapper(key), *origin_of(slot.module, slot.name)["dense"])
                for key, slot in tensors.items()
            )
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
            if is_large or are_similar(_first_matrix(first), _first_matrix(second)):
                pairs.append(Pair((first, second), (path, other_path), (views(first), views(second))))
        covered.update(inner for pair in pairs[before:] for inner in pair.modules[1].modules())
    return pairs


def held_by_user(trainer: Any, kind: Any) -> list[Any]:
    """The values of this kind among the attributes of the module, of the user's callbacks, and of their helpers."""
    values = [value for owner in _users_objects(trainer) for value in _attributes(owner).values()]
    values += [inner for value in values if isinstance(value, list) for inner in value[:8]]
    return list({id(value): value for value in values if isinstance(value, kind)}.values())


def _users_objects(trainer: Any) -> list[Any]:
    # A subclass of Lightning's averaging, or of one of prunekit's callbacks, has its copies looked after.
    averaging = "WeightAveraging", "StochasticWeightAveraging"
    callbacks = [
        callback
        for callback in trainer.callbacks
        if not (_is_ours(callback) or is_lightning(callback, *averaging) or hasattr(callback, "on_cut"))
    ]
    owners = [trainer.lightning_module, *trainer.lightning_module.children(), *callbacks]
    return owners + [value for owner in owners for value in _attributes(owner).values()]


def _attributes(owner: Any) -> dict[str, Any]:
    own = getattr(owner, "__dict__", {})
    built_in = _MODULE_ATTRIBUTES if isinstance(owner, nn.Module) else ()
    return {name: value for name, value in own.items() if name not in built_in and not _is_ours(value)}


def _is_ours(value: Any) -> bool:
    return type(value).__module__.startswith(OWN_PACKAGES)


@contextmanager
def renewing_references(trainer: Any) -> Iterator[None]:
    """The block replaces parameters. A list of them that the user keeps, to clip or to penalise, then has the new."""
    before = named_tensors(trainer.lightning_module)
    yield
    after = named_tensors(trainer.lightning_module)
    new = {id(slot.tensor): after[key].tensor for key, slot in before.items() if key in after}

    def renewed(value: Any, depth: int = 3) -> Any:
        if depth and type(value) is tuple and len(value) <= len(new):
            items = tuple(renewed(item, depth - 1) for item in value)
            return value if all(map(operator.is_, items, value)) else items
        if depth and isinstance(value, list | dict) and len(value) <= len(new):
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                if (renewal := renewed(item, depth - 1)) is not item:
                    value[key] = renewal
        return new.get(id(value), value)

    for owner in _users_objects(trainer):
        if not isinstance(owner, torch.optim.Optimizer):  # whose state the cut has sliced too
            for name, value in _attributes(owner).items():
                if (renewal := renewed(value)) is not value:
                    vars(owner)[name] = renewal


def _first(module: nn.Module) -> Tensor | None:
    return next(module.parameters(), None)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if not nn.parameter.is_lazy(parameter))


def _first_matrix(module: nn.Module) -> Tensor | None:
    return next((parameter for parameter in module.parameters() if parameter.ndim > 1), None)


@torch.no_grad()
def are_similar(a: Tensor | None, b: Tensor | None) -> bool:
    """Whether one tensor may be an average of the other's past values."""
    if a is None or b is None or a.shape != b.shape:
        return False
    return float(torch.cosine_similarity(a.flatten()[:4096].float().cpu(), b.flatten()[:4096].float().cpu(), 0)) > 0.95
