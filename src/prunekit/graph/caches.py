"""Telling a decoder's cache from its other outputs: it holds the keys and the values that an attention has read."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from prunekit.utils.nested import Address, addressed
from prunekit.utils.ops import RESHAPES

_PRODUCTS = ("matmul", "bmm", "baddbmm", "einsum")
# The results of these hold what their inputs hold. A split is none: its parts may be queries, keys and values.
_CARRIES = RESHAPES | {"permute", "transpose", "movedim", "mT", "expand", "repeat", "repeat_interleave", "roll"}
_CARRIES |= {"contiguous", "clone", "detach", "to", "float", "type_as", "cat", "concat", "stack", "index_select"}
_WRITES = ("copy", "index_copy", "setitem")
_SCALES = ("mul", "rmul", "div", "truediv")

Contents = frozenset[int]  # a number for each computed tensor that is held, wholly or in part


def is_named_as_cache(address: Address) -> bool:
    """A cache that holds no keys and values, such as a recurrent state, has only its name to go by."""
    return any(key in ("past_key_values", "cache", "cache_params") for key in address)


def may_name_cache(argument: str) -> bool:
    """Training often runs without the cache, so that only the name of an argument tells of it."""
    return "cache" in argument or "past" in argument


class KeysAndValues:
    """Follows one pass, op by op."""

    def __init__(self) -> None:
        self._contents = WeakIdKeyDictionary()
        self._count = 0
        self._read: list[tuple[Contents, Contents]] = []  # by each attention: its keys and its values
        self._multiplied = self._scored = Contents()  # the last product's second operand; the same, past a softmax

    def _of(self, tensor: Tensor) -> Contents:
        if (known := self._contents.get(tensor)) is None:
            self._count += 1
            known = self._contents[tensor] = frozenset([self._count])
        return known

    def follow(
        self, name: str, args: Sequence[Any], inputs: Sequence[Tensor], outputs: Sequence[Tensor], module: nn.Module
    ) -> None:
        """One op, which the code of `module` ran."""
        if name in _CARRIES or name in _WRITES or _is_slice(name, args) or (name in _SCALES and len(inputs) == 1):
            held = Contents().union(*(self._of(x) for x in inputs if x.is_floating_point()))
            for tensor in inputs[:1] if name == "setitem" else outputs:
                self._contents[tensor] = held
        elif name == "scaled_dot_product_attention":
            self._attend(self._of(inputs[1]), self._of(inputs[2]), module)
        elif name == "softmax":
            self._scored, self._multiplied = self._multiplied, Contents()
        elif name in _PRODUCTS and inputs[-1].ndim > 2:
            self._multiplied = self._of(inputs[-1])
            if self._scored:
                self._attend(self._scored, self._multiplied, module)
            self._scored = Contents()

    def _attend(self, keys: Contents, values: Contents, module: nn.Module) -> None:
        # A module that takes one argument could never be given its cache back.
        parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
        if len(parameters) > 1 and keys.isdisjoint(values):
            self._read.append((keys, values))

    def cached_in(self, result: Any) -> dict[Address, Contents]:
        """The tensors in `result` that are a cache. Keys without their values are features like any other."""
        held = {at: self._contents.get(x, Contents()) for at, x in addressed(result)} if self._read else {}
        found: set[Address] = set()
        for pair in self._read:
            keys, values = ({at for at, own in held.items() if not own.isdisjoint(read)} for read in pair)
            if keys and values:
                found |= keys | values
        return {address: held[address] for address in found}


def _is_slice(name: str, args: Sequence[Any]) -> bool:
    """Whether the op takes some positions of a tensor, with all their channels."""
    if name != "getitem":
        return False
    index = args[1] if isinstance(args[1], tuple) else (args[1],)
    reaches_channels = any(item is Ellipsis for item in index) or sum(x is not None for x in index) == args[0].ndim
    cuts_channels = reaches_channels and isinstance(index[-1], slice) and index[-1] != slice(None)
    return not cuts_channels and not any(isinstance(item, int) for item in index)
