"""Keeping the user's copies of the network out of its analysis."""

from collections.abc import Collection, Sequence

import numpy as np
from torch import nn

from prunekit.graph import Tracer
from prunekit.graph.reasons import OP, OUTPUT, FreezeReason
from prunekit.program import Program
from prunekit.trainer.module_pairs import Pair
from prunekit.utils.failures import suppress_model_errors
from prunekit.utils.isolation import isolated


def copy_prefixes(pairs: Sequence[Pair], network: Collection[str]) -> tuple[str, ...]:
    """Of the modules that mirror a part of the network and are no part of it. `network` has its weights' keys."""

    def is_used(path: str | None) -> bool:
        return path is not None and any(key.startswith(f"{path}.") for key in network)

    prefixes = []
    for pair in pairs:
        for side, path in enumerate(pair.paths):
            learns = any(parameter.requires_grad for parameter in pair.modules[side].parameters())
            if path and is_used(pair.paths[1 - side]) and (not is_used(path) or (pair.is_updated(side) and not learns)):
                prefixes.append(f"{path}.")
    return tuple(prefixes)


def freeze_what_copies_hand_on(tracer: Tracer, pairs: Sequence[Pair], prefixes: Collection[str]) -> None:
    """A copy may shrink with its network. So the network keeps the channels that the copy returns or passes on."""
    root = tracer.ledger.roots()
    for pair in pairs:
        for copy, original in (pair.paths, pair.paths[::-1]):
            if f"{copy}." not in prefixes or not original:
                continue
            is_needed = np.zeros(len(root), bool)
            for labels, reason in tracer.ledger.freezes:
                is_needed[root[labels]] |= reason.kind == OUTPUT
            for key, axes in tracer.tensors.items():
                for axis in axes if not key.startswith(tuple(prefixes)) else ():
                    is_needed[root[axis if axis is not None else []]] = True
            reason = FreezeReason(OP, f"is needed at its full width from the copy '{copy}'")
            for key, axes in list(tracer.tensors.items()):
                counterpart = tracer.tensors.get(original + key.removeprefix(str(copy)), [])
                for theirs, ours in zip(axes, counterpart, strict=False) if key.startswith(f"{copy}.") else ():
                    if (
                        theirs is not None
                        and ours is not None
                        and len(theirs) == len(ours)
                        and is_needed[root[theirs]].any()
                    ):
                        tracer.ledger.freeze(ours[is_needed[root[theirs]]], reason)


def runs_only(prefixes: tuple[str, ...], program: Program, copy: nn.Module) -> bool:
    """Whether the program runs only layers under these paths, as a `forward` that serves an average does."""
    if not prefixes:
        return False
    tracer = Tracer()
    with suppress_model_errors(), isolated(), tracer.watch(copy):
        program.run(copy)
    return all(layer.weight.startswith(prefixes) for layer in tracer.layers.values())
