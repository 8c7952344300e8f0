"""Ending the teacher's forward pass once every tap has what it needs."""

from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn

from prunekit.distill.taps import Taps
from prunekit.utils.forwards import StopForward
from prunekit.utils.hooks import Hook, HookSet
from prunekit.utils.torch_compat import forward_hooks, is_compiled


class TeacherEarlyExit:
    """Skips the teacher's modules that come after its last tap.

    The first step of each kind runs the whole teacher, to check it and to find the first module that no tap needs.
    """

    def __init__(self, taps: Taps, undo: ExitStack) -> None:
        self._taps = taps
        self._goals: dict[Hashable, tuple[int, ...]] = {}
        self._goal: tuple[int, ...] | None = None
        self._exits: set[nn.Module] = set()
        self._hooks = HookSet()
        undo.callback(self._hooks.remove)
        self._possible = _can_exit_early(taps)

    def run(self, teacher_pass: Callable[[], Any], kind: Hashable, is_complete: Callable[[], bool]) -> None:
        """`kind` sums up what the student recorded; `is_complete()` says whether the teacher has matched it."""
        if not self._possible:
            teacher_pass()
        elif kind in self._goals:
            self._goal = self._goals[kind]
            try:
                with suppress(StopForward):
                    teacher_pass()
            finally:
                self._goal = None
        else:
            self._find_exit(teacher_pass, kind, is_complete)

    def _find_exit(self, teacher_pass: Callable[[], Any], kind: Hashable, is_complete: Callable[[], bool]) -> None:
        first_after: dict[tuple[int, ...], nn.Module] = {}

        def note(module: nn.Module, *_: Any) -> None:
            first_after.setdefault(self._taps.counts(), module)

        hooks = HookSet()
        for module in self._taps.network.modules():
            hooks.before(module, note)
        try:
            teacher_pass()
        finally:
            hooks.remove()
        if is_complete():
            self._goals[kind] = self._taps.counts()
            unneeded = first_after.get(self._goals[kind])
            if unneeded is not None and unneeded not in self._exits:
                self._exits.add(unneeded)
                self._hooks.before(unneeded, self._exit_if_done)

    def _exit_if_done(self, *_: Any) -> None:
        if self._goal is not None and self._taps.counts() == self._goal:
            raise StopForward


def _can_exit_early(taps: Taps) -> bool:
    modules = list(taps.network.modules())
    hooks = (hook for m in modules for each in forward_hooks(m) for hook in each.values())
    return (
        all(isinstance(hook, Hook) for hook in hooks)  # a user's hook expects to run
        and all(tap.call is None or tap.call >= 0 for tap in taps.modules)
        and not any(isinstance(module, torch.jit.ScriptModule) for module in modules)
        and not is_compiled(taps.network)
    )
