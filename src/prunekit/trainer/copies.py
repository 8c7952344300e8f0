"""Copies of the network that the user's code keeps, such as a moving average or a mean teacher.

A copy that is updated from the network must shrink with it, and a frozen teacher of the same architecture must not.
What tells them apart is the update: one function of the user's that lists the tensors of both.
"""

import functools
import inspect
import itertools
import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from prunekit.checkpoint.plan import Plan
from prunekit.pruning.pruner import Pruner
from prunekit.surgery.cut import Cut
from prunekit.surgery.tensors import slots
from prunekit.trainer.module_pairs import Pair, find_pairs
from prunekit.trainer.other_callbacks import held_by_user
from prunekit.trainer.shadow_tensors import cut_shadows, find_shadows
from prunekit.utils.hooks import WrappedMethod, wrap_method
from prunekit.utils.names import plain
from prunekit.utils.torch_compat import COMPILER_PACKAGE

_LISTINGS = ("parameters", "named_parameters", "state_dict", "load_state_dict", "modules")
_MACHINERY = ("prunekit.", "lightning", "pytorch_lightning.", "torch.nn.", COMPILER_PACKAGE, "torch.distributed.")


class CopyFollower:
    """Shrinks each copy that is updated from the network: at the cut, or else just ahead of its next update.

    Attributes:
        paths: Of the traced modules that mirror a part of the network and are no part of it, each with a dot.
    """

    def __init__(self, trainer: pl.Trainer, pruner: Pruner, paths: list[str], on_change: Callable[[], None]) -> None:
        self.trainer, self.pruner, self.on_change = trainer, pruner, on_change
        self.pairs: list[Pair] = []
        self.paths = paths
        self._refitted: set[str] = set()
        self._has_started = False
        self._undo = ExitStack()

    def start(self) -> None:
        """Call it ahead of each training step. By the first, the user's hooks have made their copies."""
        if not self._has_started:
            self._has_started = True
            self._search()

    def close(self) -> None:
        self._undo.close()

    def _search(self) -> None:
        known = {pair.modules for pair in self.pairs}
        for pair in find_pairs(self.trainer.lightning_module, held_by_user(self.trainer, nn.Module)):
            if pair.modules not in known:
                self.pairs.append(pair)
                for side, views in enumerate(pair.views):
                    for module, name in itertools.product(views, _LISTINGS):
                        self._undo.callback(wrap_method(module, name, functools.partial(self._listed, pair, side)))

    def prepare_cut(self, refitted: dict[str, Tensor]) -> Callable[[Cut], None]:
        """Call it ahead of a cut, and the function that it returns afterwards."""
        self._search()
        shadows = find_shadows(self.trainer.lightning_module, held_by_user(self.trainer, dict | list))

        def follow(cut: Cut) -> None:
            self._refitted |= refitted.keys()
            cut_shadows(shadows, cut, refitted)
            for pair in self.pairs:
                if pair.is_linked:
                    self._follow(pair, refitted)

        return follow

    def _listed(self, pair: Pair, side: int, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if pair.is_linked or (caller := _users_function()) is None:
            return method(*args, **kwargs)
        pair.listed_by[side].add(caller)
        if caller in pair.listed_by[1 - side]:
            pair.is_linked = True
            self._follow(pair, self._refitted)
            return method(*args, **kwargs)
        result = method(*args, **kwargs)
        pair.handed_out = list(result.items()) if isinstance(result, dict) else []
        return result

    def _is_pruned(self, path: str | None) -> bool:
        analysis = self.pruner.analysis
        if path is None or analysis is None:
            return False
        tensors = (axes for key, axes in analysis.graph.tensors.items() if not path or key.startswith(f"{path}."))
        return any(not analysis.alive[units].all() for axes in tensors for units in axes.values())

    def _is_part_of_network(self, path: str | None) -> bool:
        if path is None or f"{path}." in self.paths:
            return False
        return any(layer.weight.startswith(f"{path}.") for layer in self.pruner.analysis.graph.layers.values())

    def _follow(self, pair: Pair, refitted: Iterable[str]) -> None:
        handed_out, pair.handed_out = pair.handed_out, []
        pruned = [side for side, path in enumerate(pair.paths) if self._is_pruned(path)]
        if len(pruned) != 1 or self._is_part_of_network(pair.paths[1 - pruned[0]]):
            return
        original, copy, path = pair.modules[pruned[0]], pair.modules[1 - pruned[0]], pair.paths[pruned[0]]
        plan, before = Plan.of(original), slots(copy)
        if plan.kept == Plan.of(copy).kept:
            return
        plan.apply(copy, prefix="")
        ours, theirs = ({plain(key): slot.tensor for key, slot in slots(m).items()} for m in (copy, original))
        refitted_keys = set(map(plain, refitted))
        with torch.no_grad():
            for key, tensor in ours.items():  # an average of the old weights is no use beside refitted neighbours
                if plain(f"{path}.{key}".lstrip(".")) in refitted_keys:
                    tensor.copy_(theirs[key])
            # The update that is under way may already hold the old tensors.
            for key, old in [*handed_out, *((key, slot.tensor) for key, slot in before.items())]:
                if key in before and old.data_ptr() == before[key].tensor.data_ptr():
                    old.data = ours[plain(key)].data
        self.on_change()


def _users_function() -> object | None:
    """The code that called a wrapped method, unless that is torch's, Lightning's or prunekit's own."""
    frames = traceback.walk_stack(inspect.currentframe())
    callers = ((frame.f_code, frame.f_globals.get("__name__", "")) for frame, _ in frames)
    for code, module in callers:
        if code not in _WRAPPERS:
            return None if module.startswith(_MACHINERY) else code
    return None


_WRAPPERS = {function.__code__ for function in (_users_function, CopyFollower._listed, WrappedMethod.__call__)}
