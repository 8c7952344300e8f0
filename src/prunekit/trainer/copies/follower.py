"""Shrinking the user's copies of the network along with it.

A copy that is updated from the network must shrink with it, and a frozen teacher of the same architecture must not.
"""

import functools
from collections.abc import Callable

import pytorch_lightning as pl
from torch import Tensor, nn

from prunekit.checkpoint import load_state
from prunekit.checkpoint.plan import Plan
from prunekit.pruning.pruner import Pruner
from prunekit.surgery.tensors import named_tensors
from prunekit.trainer.copies.pairs import Pair, find_pairs, held_by_user
from prunekit.trainer.copies.shadows import Shadows
from prunekit.trainer.copies.updates import Undo, UpdateDetector
from prunekit.trainer.distributed import ranks_of
from prunekit.utils.names import without_compile_wrapper


class CopyFollower:
    """Shrinks each copy that is updated from the network: at the cut, or else just ahead of its next update.

    Attributes:
        prefixes: Of the traced modules that mirror a part of the network and are no part of it, such as "ema.".
        refitted: The keys of the tensors that the pruner has given new values. An average of their old values is no
            use beside refitted neighbours, so it starts afresh from the new ones.
    """

    def __init__(
        self,
        trainer: pl.Trainer,
        pruner: Pruner,
        prefixes: list[str],
        refitted: set[str],
        on_change: Callable[[], None],
    ) -> None:
        self.trainer, self.pruner, self.prefixes, self.on_change = trainer, pruner, prefixes, on_change
        self.pairs: list[Pair] = []
        self._detectors: list[UpdateDetector] = []
        self.refitted = refitted
        self._values: dict[str, Tensor] = {}  # of those as the cut left them, while some copy has yet to follow
        self._shadows = Shadows(trainer.lightning_module, self._refit)
        self._agreed: set[Pair] = set()  # that all ranks know to be updated
        self._has_searched = False

    def before_step(self, *, is_training: bool) -> None:
        """Call it on every rank. By the first training step, the user's hooks have made their copies."""
        if is_training and not self._has_searched:
            self._search()
            self._keep_values()
        self.conclude()
        if self.trainer.world_size > 1 and self.pruner.history:
            self._agree()

    def conclude(self) -> None:
        for detector in self._detectors:
            detector.conclude()

    def after_backward(self) -> None:
        for pair in self.pairs:
            for side, module in enumerate(pair.modules):
                pair.had_gradients[side] = pair.had_gradients[side] or any(
                    p.grad is not None for p in module.parameters()
                )

    def close(self) -> None:
        while self._detectors:
            self._detectors.pop().close()
        self._shadows.close()

    def stale(self) -> list[nn.Module]:
        """The copies that are wider than their network: averages that await their next update, or frozen teachers."""
        sides = [(pair.modules, side) for pair in self.pairs if (side := self._copy_side(pair)) is not None]
        return [both[side] for both, side in sides if not Plan.of(both[0]).cuts_as(Plan.of(both[1]))]

    def needs_keys(self) -> str | None:
        """The user's code pairs the tensors of a copy with the network's by their keys or their order.

        Only a copy that is known to be an average can lose a module at the same moment as the network.
        """
        self.conclude()
        self._search()
        for pair in self.pairs:
            if (side := self._copy_side(pair)) is not None and not self._is_updated(pair):
                return f"{repr(pair.paths[side]) if pair.paths[side] else 'a module'} may be an average of the network"
        return "a dict or list holds a copy of the network's tensors" if self._shadows else None

    def _keep_values(self) -> None:
        """By a copy's next update a step has passed, and a fresh optimizer's first may have wrecked the weights."""
        self._values = {}
        if self.refitted and (self.stale() or self._shadows.are_waiting):
            tensors = named_tensors(self.trainer.lightning_module)
            self._values = {
                without_compile_wrapper(key): tensors[key].tensor.detach().to("cpu", copy=True)
                for key in self.refitted & tensors.keys()
            }

    def _refit(self, key: str, average: Tensor) -> None:
        values = self._values.get(without_compile_wrapper(key))
        if values is not None and values.shape == average.shape:
            average.detach().copy_(values)

    def _search(self) -> None:
        self._has_searched, known = True, {pair.modules for pair in self.pairs}
        for pair in find_pairs(self.trainer.lightning_module, held_by_user(self.trainer, nn.Module)):
            if pair.modules not in known:
                self.pairs.append(pair)
                align = functools.partial(self._shrink, pair)
                self._detectors.append(UpdateDetector(pair, align, functools.partial(self._is_updated, pair)))
        self._shadows.watch(held_by_user(self.trainer, dict | list))

    def before_cut(self) -> None:
        """Call it on every rank."""
        self.conclude()
        self._search()
        self._agree(is_needed=True)

    def after_cut(self) -> None:
        self._keep_values()
        self._shadows.after_cut()
        for pair in filter(self._is_updated, self.pairs):
            self._shrink(pair, {})

    def after_restore(self) -> None:
        """The module is an earlier, wider one again. Averages that are kept outside it start afresh from that."""
        self._values = {}
        self._shadows.restart()
        for pair in filter(self._is_updated, self.pairs):
            if pair.paths[1] is None:
                original, copy = pair.modules
                tensors = {key: slot.tensor for key, slot in named_tensors(original).items()}
                load_state(copy, tensors, Plan.of(original), source="An earlier stage")

    def _agree(self, *, is_needed: bool = False) -> None:
        """A copy may be updated on rank 0 alone, and DDP needs the module's shapes to be the same on every rank."""
        undecided = {pair.paths: pair for pair in self.pairs if None not in pair.paths}
        undecided = {paths: pair for paths, pair in undecided.items() if is_needed or self._is_open(pair)}
        if not (undecided or is_needed):
            return
        for written in ranks_of(self.trainer).gathered({paths: pair.was_written for paths, pair in undecided.items()}):
            for paths in written.keys() & undecided.keys():
                pair = undecided[paths]
                pair.was_written = [any(both) for both in zip(pair.was_written, written[paths], strict=True)]
        for pair in undecided.values():
            if self._is_updated(pair):
                self._agreed.add(pair)
                self._shrink(pair, {})

    def _is_open(self, pair: Pair) -> bool:
        return pair not in self._agreed and any(f"{path}." in self.prefixes for path in pair.paths)

    def _copy_side(self, pair: Pair) -> int | None:
        """The side that is no part of the network, if there is just one."""
        analysis = self.pruner.analysis
        if analysis is None:
            return None

        def is_in_network(path: str | None) -> bool:
            prefix = f"{path}." if path else ""
            is_candidate = path is not None and prefix not in self.prefixes
            return is_candidate and any(layer.weight.startswith(prefix) for layer in analysis.graph.layers.values())

        inside = list(map(is_in_network, pair.paths))
        return inside.index(False) if sum(inside) == 1 else None

    def _is_updated(self, pair: Pair) -> bool:
        side = self._copy_side(pair) if any(pair.was_written) else None
        return side is not None and pair.is_updated(side)

    def _shrink(self, pair: Pair, held: dict[str, Tensor]) -> Undo | None:
        side = self._copy_side(pair)
        if side is None or pair.had_gradients[side]:
            return None
        copy, original, path = pair.modules[side], pair.modules[1 - side], pair.paths[1 - side]
        plan, own_plan = Plan.of(original), Plan.of(copy)
        if plan.cuts_as(own_plan):
            return None
        old = {key: slot.tensor for key, slot in named_tensors(copy).items()}
        before = {key: tensor.detach().clone() for key, tensor in old.items()}
        addresses = {key: tensor.data_ptr() for key, tensor in old.items()}
        plan.apply(copy, prefix="")
        ours = {without_compile_wrapper(key): slot.tensor for key, slot in named_tensors(copy).items()}
        for key, tensor in ours.items():
            self._refit(f"{path}.{key}".lstrip("."), tensor)
        # The update that is under way may already hold the old tensors.
        for key, tensor in [*held.items(), *old.items()]:
            if tensor.data_ptr() == addresses.get(key) and without_compile_wrapper(key) in ours:
                tensor.data = ours[without_compile_wrapper(key)].data
        self.on_change()

        def undo() -> None:
            load_state(copy, before, own_plan, source="An earlier state")
            self.on_change()

        return undo
