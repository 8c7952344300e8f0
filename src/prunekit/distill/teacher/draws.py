"""Giving the teacher the student's random draws where they are part of the function, as a VAE's noise is."""

import inspect
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch import nn

from prunekit.distill.intercept import modules_by_path
from prunekit.utils.isolation import RandomState, forked_rng
from prunekit.utils.ops import DRAWS, OpMode

_GAUSSIAN = frozenset({"randn", "randn_like", "normal"})


class SharedDraws(OpMode):
    """Notes the generators' state at each of the student's draws, and sets it again where the teacher draws.

    A draw is known by its line of code, since the student's dropout and the like draw in between. Once the teacher
    has run without drawing, nothing is noted any more.
    """

    def __init__(self, student: nn.Module, teacher: nn.Module) -> None:
        super().__init__()
        ours, theirs = modules_by_path(student), modules_by_path(teacher)
        self._counterparts = {id(m): theirs[path] for path, m in ours.items() if type(theirs.get(path)) is type(m)}
        self._is_needed: bool | None = None
        self._is_teacher = self._is_watching = False
        self._draw_uncompiled = torch.compiler.disable(self._draw)
        self.clear()

    def clear(self) -> None:
        self._states: dict[Hashable, deque[RandomState | torch.Generator]] = defaultdict(deque)
        self._samplers: set[nn.Module] = set()  # the teacher's modules whose counterparts drew Gaussian noise
        self._has_drawn = False

    def state(self) -> RandomState | None:
        """For `repeating` what the student is about to do."""
        return None if self._is_needed is False else RandomState()

    @contextmanager
    def in_student(self) -> Iterator[None]:
        """The context for the student's step."""
        with nullcontext() if self._is_needed is False else self._watching():
            yield

    @contextmanager
    def _watching(self) -> Iterator[None]:
        self._is_watching = True
        try:
            with self:
                yield
        finally:
            self._is_watching = False

    @contextmanager
    def in_teacher(self) -> Iterator[None]:
        """The context for the teacher's run, which leaves the generators as they were."""
        with ExitStack() as stack:
            stack.enter_context(forked_rng())
            if self._states and not self._is_watching:
                stack.enter_context(self._watching())
            # Such a module may return the mean in eval mode. Its children stay in eval.
            for module in self._samplers:
                module.training = True
                stack.callback(setattr, module, "training", False)
            self._is_teacher = True
            stack.callback(setattr, self, "_is_teacher", False)
            try:
                yield
            finally:
                self._is_needed = self._is_needed or self._has_drawn

    @contextmanager
    def repeating(self, state: RandomState | None) -> Iterator[None]:
        """Start one call of the teacher from the student's `state`, which also serves NumPy's and Python's draws."""
        if state:
            state.restore()
        try:
            yield
        finally:
            self._has_drawn |= state is not None and not state.is_current()

    def run_op(self, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name in DRAWS:
            return self._draw_uncompiled(function, name, args, kwargs)
        if self._is_teacher and self._samplers and "dropout" in name and "training" in kwargs:
            kwargs = {**kwargs, "training": False}
        return function(*args, **kwargs)

    def _draw(self, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        line = next((frame.f_code, frame.f_lineno) for frame in _users_frames())
        states, generator = self._states[name, line], kwargs.get("generator")
        if not self._is_teacher:
            states.append(RandomState() if generator is None else generator.clone_state())
            if name in _GAUSSIAN:
                owners = (frame.f_locals.get("self") for frame in _users_frames() if frame.f_code.co_name == "forward")
                if (sampler := self._counterparts.get(id(next(owners, None)))) is not None:
                    self._samplers.add(sampler)
        elif states:
            state, self._has_drawn = states.popleft(), True
            if isinstance(state, RandomState):
                state.restore()
            else:
                kwargs = {**kwargs, "generator": state}
        return function(*args, **kwargs)


def _users_frames() -> Iterator[FrameType]:
    """The running frames outside torch and prunekit, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "prunekit"):
            yield frame
