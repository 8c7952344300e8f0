"""Copies of the network that the user's code keeps, such as a moving average or a mean teacher.

A copy that is updated from the network must shrink with it, and a frozen teacher of the same architecture must not.
"""

import functools
from collections.abc import Callable, Iterable

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from prunekit.checkpoint.plan import Plan
from prunekit.checkpoint.resizing import load_tensors
from prunekit.pruning.pruner import Pruner
from prunekit.surgery.cut import Cut
from prunekit.surgery.tensors import named_tensors
from prunekit.trainer.copy_updates import Undo, UpdateDetector
from prunekit.trainer.distributed import ranks_of
from prunekit.trainer.module_pairs import Pair, find_pairs, held_by_user
from prunekit.trainer.shadow_tensors import Shadow, cut_shadows, find_shadows, restart_shadows
from prunekit.utils.names import without_compile_wrapper


class CopyFollower:
    """Shrinks each copy that is updated from the network: at the cut, or else just ahead of its next update.

    Attributes:
        prefixes: Of the traced modules that mirror a part of the network and are no part of it, such as "ema.".
    """

    def __init__(self, trainer: pl.Trainer, pruner: Pruner, prefixes: list[str], on_change: Callable[[], None]) -> None:
        self.trainer, self.pruner, self.prefixes, self.on_change = trainer, pruner, prefixes, on_change
        self.pairs: list[Pair] = []
        self._detectors: list[UpdateDetector] = []
        self._shadows: list[Shadow] = []
        self._refitted: set[str] = set()
        self._agreed: set[Pair] = set()  # that all ranks know to be updated
        self._has_searched = False

    def before_step(self, *, is_training: bool) -> None:
        """Call it on every rank. By the first training step, the user's hooks have made their copies."""
        if is_training and not self._has_searched:
            self._search()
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

    def _search(self) -> None:
        self._has_searched, known = True, {pair.modules for pair in self.pairs}
        for pair in find_pairs(self.trainer.lightning_module, held_by_user(self.trainer, nn.Module)):
            if pair.modules not in known:
                self.pairs.append(pair)
                align = functools.partial(self._shrink, pair, self._refitted)
                self._detectors.append(UpdateDetector(pair, align, functools.partial(self._is_updated, pair)))

    def prepare_cut(self, refitted: dict[str, Tensor]) -> Callable[[Cut], None]:
        """Call it on every rank ahead of a cut, and the function that it returns afterwards."""
        self.conclude()
        self._search()
        self._agree(is_needed=True)
        self._shadows = find_shadows(self.trainer.lightning_module, held_by_user(self.trainer, dict | list))

        def follow(cut: Cut) -> None:
            self._refitted.update(refitted)
            cut_shadows(self._shadows, cut, refitted)
            for pair in filter(self._is_updated, self.pairs):
                self._shrink(pair, refitted, {})

        return follow

    def after_restore(self) -> None:
        """The module is an earlier, wider one again. Averages that are kept outside it start afresh from that."""
        restart_shadows(self._shadows, self.trainer.lightning_module)
        for pair in filter(self._is_updated, self.pairs):
            if pair.paths[1] is None:
                original, copy = pair.modules
                load_tensors(
                    copy, {key: slot.tensor for key, slot in named_tensors(original).items()}, Plan.of(original)
                )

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
                self._shrink(pair, self._refitted, {})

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

    def _shrink(self, pair: Pair, refitted: Iterable[str], held: dict[str, Tensor]) -> Undo | None:
        side = self._copy_side(pair)
        if side is None or pair.had_gradients[side]:
            return None
        copy, original, path = pair.modules[side], pair.modules[1 - side], pair.paths[1 - side]
        plan, own_plan = Plan.of(original), Plan.of(copy)
        if plan.kept == own_plan.kept:
            return None
        old = {key: slot.tensor for key, slot in named_tensors(copy).items()}
        before = {key: tensor.detach().clone() for key, tensor in old.items()}
        addresses = {key: tensor.data_ptr() for key, tensor in old.items()}
        plan.apply(copy, prefix="")
        ours, theirs = (
            {without_compile_wrapper(key): slot.tensor for key, slot in named_tensors(m).items()}
            for m in (copy, original)
        )
        refitted_keys = set(map(without_compile_wrapper, refitted))
        with torch.no_grad():
            for key, tensor in ours.items():  # an average of the old weights is no use beside refitted neighbours
                if without_compile_wrapper(f"{path}.{key}".lstrip(".")) in refitted_keys:
                    tensor.copy_(theirs[key])
            # The update that is under way may already hold the old tensors.
            for key, tensor in [*held.items(), *old.items()]:
                if tensor.data_ptr() == addresses.get(key):
                    tensor.data = ours[without_compile_wrapper(key)].data
        self.on_change()

        def undo() -> None:
            load_tensors(copy, before, own_plan)
            self.on_change()

        return undo
