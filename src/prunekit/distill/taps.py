"""Recording, and replacing, what passes the tapped modules of one network in one step."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from prunekit.distill.intercept import find_module, intercept
from prunekit.distill.terms import Tap
from prunekit.distill.values import Arguments, detached_copy, locate, replaced
from prunekit.errors import ConfigError, UnsupportedError
from prunekit.utils.nested import Address, addressed
from prunekit.utils.torch_compat import in_autograd_function, in_backward, uncompiled, version_of

Location = tuple[int, Address]  # which call of a module, and where in its input or output


class Feature(NamedTuple):
    location: Location
    tensor: Tensor


class Taps:
    """The taps of one network. They do nothing unless `active`."""

    def __init__(self, network: nn.Module, role: str) -> None:
        self.network, self.role = network, role
        self.active = False
        self.modules: dict[Tap, nn.Module] = {}
        self.given: dict[Tap, list[Any]] = {}
        self._recorded: dict[Tap, dict[int, list[Feature]]] = {}
        self._suppliers: dict[Tap, Callable[[int], Any]] = {}
        self._calls: Counter[tuple[nn.Module, bool]] = Counter()
        self._inside_function: dict[Tensor, tuple[Tensor, int]] = {}
        self._edges: dict[Tensor, GradientEdge] = {}

    def record(self, tap: Tap) -> None:
        """Keep the floating-point tensors at `tap`, for `features`."""
        self._add(tap)
        self._recorded[tap] = {}

    def give(self, tap: Tap) -> None:
        """Keep a deep copy of each value at `tap`, in `given`."""
        self._add(tap)
        self.given[tap] = []

    def receive(self, tap: Tap, supplier: Callable[[int], Any]) -> None:
        """Replace the n-th value at `tap` with `supplier(n)`."""
        if tap in self._suppliers:
            raise ConfigError(f"Two deliveries replace {tap} in the {self.role}. Remove one.")
        self._add(tap)
        self._suppliers[tap] = supplier

    def _add(self, tap: Tap) -> None:
        self.modules[tap] = find_module(self.network, tap.path, self.role)

    def attach(self, undo: ExitStack) -> None:
        by_module = defaultdict(list)
        for tap, module in self.modules.items():
            by_module[module].append(tap)
        for module, taps in by_module.items():
            before, after = (
                partial(self._see, module, side, [t for t in taps if t.input == side]) for side in (True, False)
            )
            undo.enter_context(intercept(self.network, module, before, after))

    def clear(self) -> None:
        self._calls.clear()
        self._inside_function.clear()
        self._edges.clear()
        self._recorded = {tap: {} for tap in self._recorded}
        self.given = {tap: [] for tap in self.given}

    def counts(self) -> tuple[int, ...]:
        """How many calls each tap has kept."""
        return tuple(map(len, (*self._recorded.values(), *self.given.values())))

    def features(self, tap: Tap) -> list[Feature]:
        calls = self._recorded[tap]
        if tap.call is not None and tap.call < 0:
            found = calls.get(len(calls) + tap.call, [])
        else:
            found = [feature for features in calls.values() for feature in features]
        return [self._with_gradient(tap, feature) for feature in found] if self._inside_function else found

    def source(self, feature: Feature) -> GradientEdge | Tensor:
        """Where the network's own tensor, of which the feature is a snapshot, lies in the autograd graph."""
        return self._edges.get(feature.tensor, feature.tensor)

    def select(self, tap: Tap, value: Any) -> tuple[Address, Any]:
        """The part of a module's output, or of its `Arguments`, that `tap` means, and its address."""
        keys = tap.address
        if tap.input and not keys and len(value) == 1:
            keys = tuple(value)
        elif tap.input and keys and isinstance(keys[0], str) and keys[0] not in value:
            module = self.modules[tap]
            names = list(inspect.signature(uncompiled(module).forward).parameters)
            if keys[0] in names and names.index(keys[0]) in value:
                keys = (names.index(keys[0]), *keys[1:])
            elif len(value) == 1:
                keys = (*value, *keys)
        try:
            return locate(value, keys)
        except LookupError as error:
            raise ConfigError(f"The {self.role} has nothing at {tap}: {error}. Check the tap's key.") from None

    def _see(self, module: nn.Module, is_input: bool, taps: list[Tap], value: Any) -> Any:
        if not taps:
            return None
        if in_backward():
            self._refuse_recomputed_delivery(taps)
            return None
        if not self.active:
            return None
        call = self._calls[module, is_input]
        self._calls[module, is_input] += 1
        taps = [tap for tap in taps if tap.call is None or tap.call < 0 or tap.call == call]
        # A term sees what the module itself took or made: an input after a delivery, an output before.
        if not is_input:
            self._keep(taps, call, value)
        receivers = [tap for tap in taps if tap in self._suppliers]
        for tap in receivers:
            value = self._deliver(tap, value, self._suppliers[tap](call if tap.call is None else 0))
        if is_input:
            self._keep(taps, call, value)
        return value if receivers else None

    def _keep(self, taps: list[Tap], call: int, value: Any) -> None:
        for tap in taps:
            address, item = self.select(tap, value)
            if tap in self.given:
                self.given[tap].append(detached_copy(item))
            if tap in self._recorded:
                self._recorded[tap][call] = [
                    Feature((call, (*address, *at)), self._snapshot(tensor))
                    for at, tensor in addressed(item)
                    if tensor.dtype.is_floating_point
                ]

    def _snapshot(self, tensor: Tensor) -> Tensor:
        snapshot = tensor.clone()  # the next layer may overwrite it
        if self.role == "student" and in_autograd_function():  # such as reentrant checkpointing's
            self._inside_function[snapshot] = (tensor, version_of(tensor))
        elif snapshot.requires_grad:
            self._edges[snapshot] = get_gradient_edge(tensor)
        return snapshot

    def _with_gradient(self, tap: Tap, feature: Feature) -> Feature:
        if feature.tensor not in self._inside_function or not torch.is_grad_enabled():
            return feature
        original, version = self._inside_function[feature.tensor]
        if not original.requires_grad or version_of(original) != version:
            raise UnsupportedError(
                f"No gradient can reach {tap}: it is inside reentrant activation checkpointing or another "
                "autograd.Function. Pass use_reentrant=False to checkpoint(), or tap the block's output."
            )
        return Feature(feature.location, original)

    def _deliver(self, tap: Tap, value: Any, new: Any) -> Any:
        if tap.input and not tap.address:
            return new if isinstance(new, Arguments) else replaced(value, tuple(value)[:1], new)
        return replaced(value, self.select(tap, value)[0], tuple(new.values()) if isinstance(new, Arguments) else new)

    def _refuse_recomputed_delivery(self, taps: list[Tap]) -> None:
        for tap in taps:
            if tap in self._suppliers:
                raise UnsupportedError(
                    f"A delivery replaces {tap}, which activation checkpointing computes again without it. "
                    "Deliver to a module outside the checkpointed block."
                )
