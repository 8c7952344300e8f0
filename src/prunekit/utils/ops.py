"""Naming and observing torch's ops."""

from collections.abc import Callable
from typing import Any

from prunekit.utils.torch_compat import OpOverload, OpOverloadPacket, qualified_name


def op_name(function: Callable[..., Any]) -> str:
    """One name for every spelling of an op: `torch.add`, `x.add_` and `x + y` are all "add"."""
    if isinstance(function, OpOverload):
        function = function.overloadpacket
    if isinstance(function, OpOverloadPacket):
        return qualified_name(function).removeprefix("aten::").rstrip("_")
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name.strip("_")  # type: ignore[attr-defined]
