"""Following a layer's output, through norms and changes of layout, to the residual add that it may end in."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from prunekit.pruning.calibration.passes import LayerPass, SeenCall
from prunekit.utils.forwards import StopForward
from prunekit.utils.nested import map_nested, tensors_in

ADDS = frozenset({"add", "iadd", "radd"})
# With constants for their other arguments, these move each element and scale it, and never mix two.
_AFFINE = ADDS | {
    *("batch_norm", "mul", "imul", "rmul", "sub", "isub", "neg", "dropout", "dropout1d", "dropout2d", "dropout3d"),
    *("contiguous", "clone", "to", "float", "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "movedim", "roll", "getitem"),
}
_WEAK_SCALE = 0.1  # of the typical scale: a channel below it is not asked to carry the whole shortcut


@dataclass(frozen=True)
class Branch:
    """A tensor that is one call's output after `steps`, each of them affine and elementwise."""

    layer: str
    number: int  # of the layer's calls in the pass
    shape: torch.Size  # of the layer's output
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()

    def pulled_back(self, shortcut: Tensor) -> Tensor:
        """What the layer would have to add to its output, for the branch to grow by `shortcut`."""
        if not self.steps:
            return shortcut
        scale, scaled = self._transposed(shortcut, lambda end: shortcut)
        scale = scale.square()
        return scaled / scale.clamp_(min=(_WEAK_SCALE**2 * scale.mean()).clamp(min=1e-12))

    def by_channel(self, like: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """The scale and the offset that the steps give each channel of the layer's output."""
        scale, scaled = (
            tensor.movedim(axis, 0).reshape(self.shape[axis], -1).mean(1)
            for tensor in self._transposed(like, Tensor.detach)
        )
        return scale, (scaled / scale).where(scale != 0, 0)

    def _transposed(self, like: Tensor, vector: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """The steps' transposed Jacobian times ones, and times `vector` of what they make of zeros."""
        with torch.enable_grad():
            start = like.new_zeros(self.shape, requires_grad=True)
            end = start.clone()
            for step in self.steps:
                end = step(end)
            (scale,) = torch.autograd.grad(end, start, torch.ones_like(end), retain_graph=True)
            return scale, torch.autograd.grad(end, start, vector(end))[0]


class ResidualPass(LayerPass):
    """A `LayerPass` that also calls `visit_add(branch, shortcut)` where one of `followed` is added to another map."""

    def __init__(
        self,
        model: nn.Module,
        wanted: Mapping[str, float],
        visit: Callable[[SeenCall], None],
        followed: Collection[str],
        visit_add: Callable[[Branch, Tensor], None],
    ) -> None:
        super().__init__(model, wanted, self._start_branch)
        self.follows_weights |= bool(followed)
        self.branches = WeakIdKeyDictionary()
        self._visit, self._followed, self._visit_add = visit, followed, visit_add
        self._open: set[tuple[str, int]] = set()  # the calls that have not reached their add
        self._next: Branch | None = None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        self._open.clear()
        return super().run(*args, **kwargs)

    def is_complete(self) -> bool:
        return not self._open and super().is_complete()

    def _start_branch(self, seen: SeenCall) -> None:
        self._visit(seen)
        if seen.name in self._followed:
            self._next = Branch(seen.name, seen.number, seen.output.shape)
            self._open.add((seen.name, seen.number))

    def before_op(self, op: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._next = None
        if op not in _AFFINE or not self._open or (op == "batch_norm" and kwargs.get("training")):
            return
        maps = [tensor for tensor in tensors_in((args, kwargs)) if tensor.ndim and not self.sources.key(tensor)]
        if len(maps) == 1 and (branch := self.branches.get(maps[0])):
            step = _step(function, (args, kwargs), maps[0])
            self._next = Branch(branch.layer, branch.number, branch.shape, (*branch.steps, step))
        elif op in ADDS and len(maps) == 2 and maps[0].shape == maps[1].shape and not kwargs:
            for own, shortcut in (maps, maps[::-1]):
                if branch := self.branches.get(own):
                    self._open.discard((branch.layer, branch.number))
                    self.executor.load(shortcut)
                    self._visit_add(branch, shortcut)
                    if self.is_complete():
                        raise StopForward

    def after_op(self, op: str, layer: str | None, arguments: Any, output: Any) -> None:
        super().after_op(op, layer, arguments, output)
        if isinstance(output, Tensor):
            if self._next:
                self.branches[output] = self._next
            elif self.branches:
                self.branches.pop(output, None)  # it may have been overwritten


def _step(function: Any, arguments: Any, moving: Tensor) -> Callable[[Tensor], Tensor]:
    """The op as a function of `moving`, which it does not keep alive."""
    template = map_nested(lambda tensor: _Moving() if tensor is moving else tensor.detach(), arguments)

    def step(tensor: Tensor) -> Tensor:
        args, kwargs = map_nested(lambda _: tensor, template, _Moving)
        return function(*args, **kwargs)

    return step


class _Moving:
    pass
