"""Noticing that the user's code updates one module from another.

An update must list the tensors of both, so that is the last moment to bring their shapes into line. A function may
also list both for another reason, which shows afterwards: it has written to neither.
"""

import functools
import inspect
import itertools
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from prunekit.trainer.copies.pairs import OWN_PACKAGES, Pair
from prunekit.utils.hooks import WrappedMethod, wrap_method
from prunekit.utils.torch_compat import (
    COMPILER_PACKAGE,
    DisableTorchFunction,
    current_dispatch_mode,
    version_of,
    without_dispatch_mode,
)

_LISTINGS = ("parameters", "named_parameters", "state_dict", "load_state_dict", "modules")
_MACHINERY = (*OWN_PACKAGES, "torch.nn.", COMPILER_PACKAGE, "torch.distributed.")

Undo = Callable[[], None]


class _Listing(NamedTuple):
    side: int
    frame: FrameType
    tensors: dict[str, Tensor]  # that `state_dict` has returned


class _Fingerprint(NamedTuple):
    counters: list[tuple[int, int]]
    values: Tensor

    @classmethod
    def of(cls, module: nn.Module) -> "_Fingerprint":
        parameters = list(nn.Module.parameters(module))
        values = torch.cat([parameter.detach().flatten()[:256].float().cpu() for parameter in parameters])
        return cls([(version_of(parameter), parameter.data_ptr()) for parameter in parameters], values)


class _Trial(NamedTuple):
    frame: FrameType
    before: list[_Fingerprint]
    undo: Undo | None


class UpdateDetector:
    """Fills in `pair.was_written`.

    Args:
        align: Shrinks the copy if it is wider than its network, and returns the function that undoes that, or None.
            It is given the copy's tensors that the user's code may hold already.
        is_settled: Whether the copy is known to be updated, so that nothing is left to find out.
    """

    def __init__(
        self, pair: Pair, align: Callable[[dict[str, Tensor]], Undo | None], is_settled: Callable[[], bool]
    ) -> None:
        self.pair, self.align, self.is_settled = pair, align, is_settled
        self._listings: list[_Listing] = []
        self._trial: _Trial | None = None
        self._harmless: set[CodeType] = set()
        self._wrappers, self._during_trial = ExitStack(), ExitStack()
        for side, views in enumerate(pair.views):
            for module, name in itertools.product(views, _LISTINGS):
                self._wrappers.callback(wrap_method(module, name, functools.partial(self._listed, side)))

    def close(self) -> None:
        self.conclude()
        self._wrappers.close()

    def _listed(self, side: int, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
        if self._trial and self._trial.frame not in frames:
            self.conclude()  # a checkpoint may be about to be saved
        caller = next(frame for frame in frames if frame.f_code not in _WRAPPERS)
        is_users = not caller.f_globals.get("__name__", "").startswith(_MACHINERY)
        if not is_users or self._trial or caller.f_code in self._harmless or self.is_settled():
            return method(*args, **kwargs)
        self._listings = [listing for listing in self._listings if listing.frame in frames]
        if other := next((listing for listing in self._listings if listing.side != side), None):
            self._begin_trial(caller, other.tensors)
            return method(*args, **kwargs)
        result = method(*args, **kwargs)
        self._listings.append(_Listing(side, caller, dict(result) if isinstance(result, dict) else {}))
        return result

    def _begin_trial(self, frame: FrameType, held: dict[str, Tensor]) -> None:
        with _unobserved():
            undo = self.align(held)
            self._trial = _Trial(frame, [_Fingerprint.of(module) for module in self.pair.modules], undo)

        def concluding(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            self.conclude()
            return forward(*args, **kwargs)

        if undo:
            for module in itertools.chain(*self.pair.views):
                self._during_trial.callback(wrap_method(module, "forward", concluding))

    def conclude(self) -> None:
        """See what the function that listed both has done. Call it before either module runs."""
        trial, self._trial, self._listings = self._trial, None, []
        if trial is None:
            return
        self._during_trial.close()
        with _unobserved():
            self._judge(trial)

    def _judge(self, trial: _Trial) -> None:
        after = [_Fingerprint.of(module) for module in self.pair.modules]
        for side, (old, new) in enumerate(zip(trial.before, after, strict=True)):
            self.pair.was_written[side] |= old.counters != new.counters or not torch.equal(old.values, new.values)
        # An update between equal values may leave no mark, and then proves nothing.
        if trial.undo and not (self.is_settled() or torch.equal(after[0].values, after[1].values)):
            self._harmless.add(trial.frame.f_code)
            trial.undo()


@contextmanager
def _unobserved() -> Iterator[None]:
    """An update may lie inside a step, whose tracer must not take these ops for the model's."""
    with ExitStack() as stack:
        stack.enter_context(DisableTorchFunction())
        while current_dispatch_mode():
            stack.enter_context(without_dispatch_mode())
        yield


_WRAPPERS = {UpdateDetector._listed.__code__, WrappedMethod.__call__.__code__}
