"""Keeping the update of a moving average out of a traced step."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from prunekit.graph.tracer import Watch
from prunekit.trainer.module_pairs import Pair
from prunekit.utils.nested import tensors_in


class HiddenUpdates(TorchFunctionMode):
    """Pauses the tracer for an op on the weights of both a network and its copy, which it would take for a tie."""

    def __init__(self, watch: Watch, pairs: Sequence[Pair]) -> None:
        super().__init__()
        self.watch = watch
        self._prefixes = [[f"{path}." for path in pair.paths if path is not None] for pair in pairs]

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        watch, kwargs = self.watch, kwargs or {}
        if watch.paused or not self._prefixes or not self._is_update(tensors_in((args, kwargs))):
            return function(*args, **kwargs)
        watch.paused = True
        try:
            return function(*args, **kwargs)
        finally:
            watch.paused = False

    def _is_update(self, inputs: list[Tensor]) -> bool:
        keys = [self.watch.sources.key(tensor) for tensor in inputs]
        if len(keys) < 2 or not any(keys):
            return False
        known = [key for key in keys if key]
        is_static = all(key or not tensor.ndim for key, tensor in zip(keys, inputs, strict=True))
        return is_static and any(
            len(prefixes) == 2 and all(any(key.startswith(prefix) for key in known) for prefix in prefixes)
            for prefixes in self._prefixes
        )
