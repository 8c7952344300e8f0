"""Tensors that the user's code keeps beside the network's: a dict by name, or a list in the order of the parameters.

A moving average must shrink with the network, and a backup of the dense weights must not. They look the same, so each
is watched, and shrinks only when the user's code is about to use it together with the pruned network.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunekit.surgery.origins import origin_of
from prunekit.surgery.tensors import named_tensors, select
from prunekit.trainer.copies.pairs import are_similar
from prunekit.utils.hooks import wrap_method
from prunekit.utils.nested import tensors_in
from prunekit.utils.torch_compat import DisableTorchFunction

Kept = dict[int, list[int]]


@dataclass(eq=False)
class _Shadow:
    """A container that mirrors the network.

    Attributes:
        keys: The state_dict key that belongs to each of its keys or positions.
        kept: For each of those, the dense indices that it holds.
        is_average: As opposed to a mask, an importance or a sum of gradients.
        follows: Whether it is known to belong to the network, and so shrinks with each cut.
    """

    container: Any
    keys: dict[Any, str]
    kept: dict[str, Kept]
    is_average: bool
    follows: bool


class Shadows:
    """The containers that mirror a model's tensors.

    Args:
        refit: Gives an average that has just shrunk the values of a refit, if its key has had one.
    """

    def __init__(self, model: nn.Module, refit: Callable[[str, Tensor], None] = lambda key, tensor: None) -> None:
        self.model, self.refit = model, refit
        self._shadows: list[_Shadow] = []
        self._marks: list[weakref.ref[Tensor]] = []
        self._wrappers = ExitStack()

    def __len__(self) -> int:
        return len(self._shadows)

    @property
    def are_waiting(self) -> bool:
        return any(self._changes(shadow) for shadow in self._shadows)

    def watch(self, containers: Iterable[Any]) -> None:
        """Find those with the model's shapes, or its dense ones. Their tensors may be new since the last call."""
        followed = {id(shadow.container) for shadow in self._shadows if shadow.follows}
        self.close()
        self._shadows = list(filter(None, (_as_shadow(self.model, container) for container in containers)))
        for shadow in self._shadows:
            shadow.follows |= id(shadow.container) in followed
        self._mark()

    def after_cut(self) -> None:
        for shadow in self._shadows:
            if shadow.follows:
                self._follow(shadow)
        self._mark()

    def restart(self) -> None:
        """Give the averages the shapes and values of a model that has been put back."""
        self.close()
        tensors = named_tensors(self.model)
        for shadow in self._shadows:
            if shadow.follows and shadow.is_average:
                for index, key in (pair for pair in shadow.keys.items() if pair[1] in tensors):
                    shadow.container[index] = tensors[key].tensor.detach().to(shadow.container[index], copy=True)

    def close(self) -> None:
        self._wrappers.close()
        for mark in self._marks:
            if (tensor := mark()) is not None:
                _unmark(tensor)
        self._marks = []

    def _changes(self, shadow: _Shadow) -> dict[Any, tuple[torch.Size, dict[int, Any]]]:
        """For each entry that is wider than the network's tensor: that tensor's shape, and the positions to keep."""
        tensors, changes = named_tensors(self.model), {}
        for index, key in shadow.keys.items():
            module, name, tensor = tensors[key]
            then, now = shadow.kept[key], origin_of(module, name)["kept"]
            if now != then and all(set(now.get(axis, [-1])) <= set(then[axis]) for axis in then):
                axes = {axis: np.searchsorted(then[axis], kept) if axis in then else kept for axis, kept in now.items()}
                changes[index] = tensor.shape, axes
        return changes

    def _follow(self, shadow: _Shadow) -> None:
        shadow.follows, tensors, changes = True, named_tensors(self.model), self._changes(shadow)
        if not changes:
            return
        for index, key in shadow.keys.items():
            tensor = _unmark(shadow.container[index])
            if index in changes and tensor.shape != changes[index][0]:
                tensor.data = select(tensor, changes[index][1])  # in place, since a loop over them may be under way
            if shadow.is_average:
                self.refit(key, tensor)
            shadow.kept[key] = origin_of(*tensors[key][:2])["kept"]

    def _mark(self) -> None:
        self.close()
        for shadow in self._shadows:
            for index, (shape, _) in self._changes(shadow).items():
                _mark(shadow.container[index], _Mark(shape, functools.partial(self._follow, shadow), True, self._marks))
        if self._marks:
            for module in self.model.modules():
                self._wrappers.callback(wrap_method(module, "load_state_dict", _loading_shadows))


def _as_shadow(model: nn.Module, container: Any) -> _Shadow | None:
    items = container if isinstance(container, dict) else dict(enumerate(container))
    if len(items) < 2 or not all(isinstance(item, Tensor) for item in items.values()):
        return None
    tensors = named_tensors(model)
    if not {id(slot.tensor) for slot in tensors.values()}.isdisjoint(map(id, items.values())):
        return None
    for keys in _key_orders(model, container):
        if len(keys) != len(items) or not all(key in tensors for key in keys):
            continue
        origins = {key: origin_of(*tensors[key][:2]) for key in keys}
        shapes, by_key = [list(item.shape) for item in items.values()], dict(zip(keys, items.values(), strict=True))
        is_today = shapes == [list(tensors[key].tensor.shape) for key in keys]
        if is_today or shapes == [origins[key]["base"] for key in keys]:
            largest = max(keys, key=lambda key: by_key[key].numel())
            # Weights have both signs. A mask or an importance describes the network's channels, and goes with them.
            describes = not (by_key[largest] < 0).any()
            is_average = are_similar(by_key[largest], tensors[largest].tensor) if is_today else not describes
            kept = {key: origins[key]["kept"] if is_today else {} for key in keys}
            return _Shadow(container, dict(zip(items, keys, strict=True)), kept, is_average, describes and is_today)
    return None


def _key_orders(model: nn.Module, container: Any) -> Iterator[list[str]]:
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        if isinstance(container, dict):
            yield [f"{prefix}{name}" for name in container]
        elif next(module.children(), None) is not None:
            yield [prefix + name for name, _ in module.named_parameters()]
            yield [prefix + name for name, parameter in module.named_parameters() if parameter.requires_grad]
            yield [prefix + name for name in named_tensors(module)]


@dataclass
class _Mark:
    """What a watched tensor knows.

    Attributes:
        shape: That of the network's tensor. An op with another tensor of this shape is one with the pruned network.
        shrink: Gives the tensor that shape.
        is_stored: Whether writing to it changes the user's container, as opposed to a result computed from that.
        marks: Every watched tensor, so that none stays so after the fit.
    """

    shape: torch.Size
    shrink: Callable[[], None]
    is_stored: bool
    marks: list[weakref.ref[Tensor]]


class _Watched:
    """Mixed into a tensor's class for a time, which leaves it the same object with the same values."""

    mark: _Mark

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands, name = tensors_in((args, kwargs)), getattr(function, "__name__", "")
        written = tensors_in(args[:1]) if name.endswith("_") and not name.endswith("__") else []
        with DisableTorchFunction():
            shapes = {tensor.shape for tensor in operands if not isinstance(tensor, _Watched)}
            for tensor in operands:
                if isinstance(tensor, _Watched):
                    is_updated = tensor.mark.is_stored and any(tensor is each for each in written)
                    if tensor.mark.shape in shapes or (is_updated and tensor.shape not in shapes):
                        tensor.mark.shrink()
        marks = {tensor: tensor.mark for tensor in operands if isinstance(tensor, _Watched)}
        for tensor in marks:
            _unmark(tensor)
        try:
            result = function(*args, **kwargs)
            alike = [each for each in marks if isinstance(result, Tensor) and result.shape == each.shape]
            is_new = bool(alike) and result not in marks and name != "__deepcopy__"
            is_alias = is_new and result.data_ptr() == alike[0].data_ptr()
        finally:
            for tensor, mark in marks.items():
                _mark(tensor, mark)

        def compute_again() -> None:
            for mark in marks.values():
                mark.shrink()
            _unmark(result).data = function(*args, **kwargs)

        if is_new:  # as `decay * average` is, ahead of `+ (1 - decay) * parameter`
            mark = marks[alike[0]]
            _mark(result, _Mark(mark.shape, compute_again, mark.is_stored and is_alias, mark.marks))
        return result

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        mark = self.mark
        try:
            return _unmark(self).__deepcopy__(memo)
        finally:
            _mark(self, mark)


def _mark(tensor: Any, mark: _Mark) -> None:
    if not any(known() is tensor for known in mark.marks):
        mark.marks[:] = [*(known for known in mark.marks if known() is not None), weakref.ref(tensor)]
    base = type(_unmark(tensor))
    tensor.__class__ = type(base.__name__, (_Watched, base), {"mark": mark})


def _unmark(tensor: Any) -> Any:
    if isinstance(tensor, _Watched):
        tensor.__class__ = type(tensor).__bases__[1]
    return tensor


def _loading_shadows(load: Callable[..., Any], /, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
    """`load_state_dict` compares shapes before it runs any op."""
    for tensor in list(state_dict.values()):
        if isinstance(tensor, _Watched):
            tensor.mark.shrink()
    return load(state_dict, *args, **kwargs)
