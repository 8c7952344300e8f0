"""Giving a model other weights one op at a time, so that a whole second set never exists."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from prunekit.utils.nested import map_nested
from prunekit.utils.ops import READS_NO_VALUES, OpMode

HALF = (torch.float16, torch.bfloat16)
RUNS_IN_FLOAT32 = "_prunekit_runs_in_float32"  # set on a copy whose tensors stay in half precision

_SAME_AFTER_REPLACING = READS_NO_VALUES - {"dtype", "stride", "is_contiguous"}
_entered: set[int] = set()


@contextmanager
def computed_weights(model: nn.Module, changes: Mapping[Tensor, Callable[[Tensor], Tensor]] = {}) -> Iterator[None]:
    """Inside, ops get `changes[tensor](tensor)` in place of each of these tensors, in float32 if the model is marked.

    Modes that are entered later still see the model's own tensors. A second entry for the same model does nothing.
    """
    own = chain(model.parameters(), model.buffers()) if vars(model).get(RUNS_IN_FLOAT32) else ()
    halves = {tensor for tensor in own if tensor.dtype in HALF} if id(model) not in _entered else set()
    if not (changes or halves):
        yield
        return

    @functools.lru_cache(maxsize=2)  # those who watch a layer read its weight again
    def compute(key: int) -> Tensor:
        tensor = by_id[key]
        values = tensor.detach().float() if tensor in halves else tensor.detach()
        return changes[tensor](values) if tensor in changes else values

    by_id = {id(tensor): tensor for tensor in chain(changes, halves)}
    _entered.add(id(model))
    try:
        with _Replacing(lambda tensor: compute(id(tensor)) if id(tensor) in by_id else tensor):
            yield
    finally:
        _entered.remove(id(model))
        compute.cache_clear()


class _Replacing(OpMode):
    def __init__(self, replace: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.replace = replace

    def run_op(self, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name not in _SAME_AFTER_REPLACING:
            args, kwargs = map_nested(self.replace, (tuple(args), kwargs))
        return function(*args, **kwargs)
