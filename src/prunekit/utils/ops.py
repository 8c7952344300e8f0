"""Naming and observing torch's ops, and the families of ops that several observers tell apart."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch.overrides import TorchFunctionMode

from prunekit.utils.torch_compat import OpOverload, OpOverloadPacket, qualified_name

# The names below are those that `op_name` gives.
READS_NO_VALUES = frozenset(
    {"shape", "size", "dim", "ndim", "len", "numel", "stride", "dtype", "device", "requires_grad"}
    | {"is_floating_point", "is_contiguous", "is_nested", "is_cuda"}
)
ADDS = frozenset({"add", "iadd", "radd"})
DROPOUTS = frozenset(
    {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout", "feature_dropout"}
)
DRAWS = frozenset(
    {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"}
    | {"bernoulli", "normal", "uniform", "exponential", "multinomial", "poisson", "gumbel_softmax"}
)
SIZED_RESHAPES = frozenset({"view", "reshape", "unflatten"})  # the reshapes that are told the new sizes
RESHAPES = SIZED_RESHAPES | {"view_as", "reshape_as", "flatten", "ravel", "squeeze", "unsqueeze"}
SIZED_SPLITS = frozenset({"split", "split_with_sizes", "tensor_split"})
SPLITS = SIZED_SPLITS | {"chunk"}


def op_name(function: Callable[..., Any]) -> str:
    """One name for every spelling of an op: `torch.add`, `x.add_` and `x + y` are all "add"."""
    if isinstance(function, OpOverload):
        function = function.overloadpacket
    if isinstance(function, OpOverloadPacket):
        return qualified_name(function).removeprefix("aten::").rstrip("_")
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name.strip("_")  # type: ignore[attr-defined]


class OpMode(TorchFunctionMode):
    """Inside `with mode:`, every torch function that Python calls goes to `run_op`, unless the mode is paused."""

    paused = False

    def run_op(self, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return the op's result. The ops that this method itself runs do not come back to it."""
        raise NotImplementedError

    @contextmanager
    def pause(self) -> Iterator[None]:
        before, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = before

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if self.paused:
            return function(*args, **(kwargs or {}))
        return self.run_op(function, op_name(function), args, kwargs or {})
