"""One trial: a shrunk copy against its zeroed twin, layer by layer.

After each layer the shrunk copy carries on from the twin's values. So rounding never builds up, top-k and NMS decide
alike in both, a signal that dies in an untrained network can be revived, and a mismatch shows where it starts.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from prunekit.analysis.rehearsal.neutral_ops import SKIPPED, STAND_INS, TwinStatistics
from prunekit.graph import Graph
from prunekit.graph.layers import LayerCall
from prunekit.graph.multihead import sees_into_attention
from prunekit.graph.outputs import OutputFilter
from prunekit.graph.reasons import REHEARSAL, FreezeReason
from prunekit.graph.recurrent import unrolled
from prunekit.program import Program
from prunekit.surgery import apply_cut
from prunekit.surgery.cut import KeptAxes
from prunekit.surgery.tensors import named_tensors
from prunekit.utils.computed_weights import computed_weights
from prunekit.utils.failures import raise_machine_failure
from prunekit.utils.forwards import StopForward
from prunekit.utils.isolation import exact_float32, isolated
from prunekit.utils.model_copies import scratch_copy, set_mode
from prunekit.utils.nested import Address, tensors_in
from prunekit.utils.ops import SIZED_RESHAPES, OpMode
from prunekit.utils.torch_compat import put_tensor
from prunekit.utils.user_code import line_of

Masks = Mapping[Tensor, Callable[[Tensor], Tensor]]

_LARGE = 2**14  # elements


class Route(NamedTuple):
    """A program with its mode, training or eval, as it is rehearsed."""

    program: Program
    training: bool
    seed: int = 0
    layers: frozenset[str] = frozenset()  # that it was seen to run
    ignore_outputs: tuple[str, ...] = ()
    cache: frozenset[Address] = frozenset()  # where its result holds one


@dataclass
class Failure:
    """Why and where a trial went wrong."""

    reason: FreezeReason
    route: Route
    weights: list[str]  # of the layers just before and after the fault
    layers_run: int  # up to and including those


class _LayerResult(NamedTuple):
    """What one layer call gave in the twin."""

    weight: str
    output: Tensor
    scale: float
    kept: Tensor | None  # None ahead of the first layer that is cut, where `output` is only a sample


class _Mismatch(BaseException):
    """Not an Exception, so that no handler in the model can swallow it."""


def try_cut(
    model: nn.Module, graph: Graph, alive: np.ndarray, routes: Sequence[Route], most_layers: float = math.inf
) -> Failure | None:
    """Cut copies of `model` down to the units that are `alive`, and run them on each route, or on its first layers."""
    cut = graph.cut(graph.all_alive(), alive)
    narrows_heads = any(group.narrows_attention and not alive[group.units].all() for group in graph.groups)
    twin, shrunk = (scratch_copy(model, share_parameters=True) for _ in range(2))
    masks = zero_removed(twin, cut.kept, {layer.weight for layer in graph.layers.values()})
    apply_cut(shrunk, cut)
    for route in routes:
        recording = _Recording(twin, cut.kept, most_layers)
        replay = _Replay(recording)
        recording.narrows_heads = replay.narrows_heads = narrows_heads
        expected = None
        try:
            expected = _run(twin, route, recording, masks)
            if not _same_outputs(_run(shrunk, route, replay, {}), expected) or replay.position < len(recording.results):
                raise _Mismatch("the model's outputs change")
        except (Exception, _Mismatch) as error:
            raise_machine_failure(error)
            position = len(recording.results) if expected is None else replay.position  # the twin may fail too
            near = recording.results[max(0, position - 1) : position + 1]
            return Failure(_describe(error), route, [step.weight for step in near], position + 1)
    return None


def _run(model: nn.Module, route: Route, mode: OpMode, masks: Masks) -> list[Tensor]:
    set_mode(model, training=route.training)
    with (
        isolated(route.seed),
        exact_float32(),
        unrolled(model),
        computed_weights(model, masks),
        mode,
        contextlib.suppress(StopForward),
    ):
        result = route.program.run(model)
        return [tensor for _, tensor in OutputFilter(route.ignore_outputs).fixed(result, route.cache)]
    return []


def _describe(error: BaseException) -> FreezeReason:
    message = str(error).partition("\n")[0][:160]
    what = f"{message}, so the code depends on the width" if isinstance(error, _Mismatch) else message or repr(error)
    return FreezeReason(REHEARSAL, f"fails the rehearsal: with fewer channels, {what}", line=line_of(error))


def _close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape or not expected.numel():
        return actual.shape == expected.shape
    if not expected.is_floating_point():
        return torch.equal(actual, expected)
    actual, expected = (tensor.nan_to_num(0, 0, 0) for tensor in (actual, expected))
    is_exact = expected.element_size() >= 4  # a model may choose half precision for itself
    return bool((actual - expected).abs().max() <= (2e-4 if is_exact else 2e-2) * expected.abs().max() + 1e-7)


def _same_outputs(actual: list[Tensor], expected: list[Tensor]) -> bool:
    return len(actual) == len(expected) and all(map(_close, actual, expected))


class _LayerMode(OpMode):
    """Runs a model with the neutral ops, and shows each layer's result to the subclass."""

    after_statistic: Callable[..., Any]
    narrows_heads = False

    def after_layer(self, call: LayerCall, output: Tensor) -> Tensor:
        raise NotImplementedError

    def after_reshape(self, before: torch.Size, after: torch.Size) -> None:
        raise NotImplementedError

    @sees_into_attention
    def run_op(self, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name in SKIPPED:
            return tensors_in((args, kwargs))[0]
        if name == "scaled_dot_product_attention":  # without its dropout
            args, kwargs = ((*args[:4], 0.0, *args[5:]), kwargs) if args[4:] else (args, {**kwargs, "dropout_p": 0.0})
        output = function(*args, **kwargs)
        if name in TwinStatistics.OPS:
            return self.after_statistic(name, output, args, kwargs)
        if name in STAND_INS:
            return STAND_INS[name](output, args, kwargs)
        if name in SIZED_RESHAPES and args:
            self.after_reshape(args[0].shape, output.shape)
        call = LayerCall.of(name, args, kwargs)
        if self.narrows_heads and name == "matmul" and not call and output.numel() and output.is_floating_point():
            return output / output.abs().max().clamp_min(1e-30)  # attention scales by the width of its heads
        return self.after_layer(call, output) if call and output.is_floating_point() else output


class _Recording(_LayerMode):
    """The twin's run."""

    def __init__(self, twin: nn.Module, cut_keys: Container[str], most_layers: float) -> None:
        super().__init__()
        self.most_layers = most_layers
        self._cut_keys, self._is_past_cut = cut_keys, False
        self.results: list[_LayerResult] = []
        self.statistics = TwinStatistics()
        self.after_statistic = self.statistics.record
        self.reshapes: list[tuple[torch.Size, torch.Size]] = []
        self._keys = {id(slot.tensor): key for key, slot in reversed(named_tensors(twin).items())}

    def after_layer(self, call: LayerCall, output: Tensor) -> Tensor:
        peak = float(output.abs().max()) if output.numel() else 1.0
        scale = 1.0 if 0.2 < peak < 50 or not 1e-30 < peak < 1e30 else 3 / peak
        key = self._keys.get(id(call.weight), "")
        self._is_past_cut |= not key or key in self._cut_keys
        if self._is_past_cut:
            self.results.append(_LayerResult(key, output, scale, _surviving_outputs(call)))
        else:  # a frozen backbone's activations would take more memory than its training does
            self.results.append(_LayerResult(key, _sample(output), scale, None))
        if len(self.results) >= self.most_layers:
            raise StopForward
        return output * scale

    def after_reshape(self, before: torch.Size, after: torch.Size) -> None:
        self.reshapes.append((before, after))


def _sample(output: Tensor) -> Tensor:
    return output.flatten()[:: output.numel() // 1000 | 1].clone()


def _surviving_outputs(call: LayerCall) -> Tensor:
    """Read from the twin's weights, not from the trace, which is what is on trial."""
    if call.kind == "conv_transpose" and call.groups > 1:
        by_group = call.weight.reshape(call.groups, -1).any(dim=1)
        return by_group.repeat_interleave(call.weight.shape[1]).nonzero()[:, 0]
    others = [axis for axis in range(call.weight.ndim) if axis != call.weight_axes[1]]
    return ((call.weight.amax(others) != 0) | (call.weight.amin(others) != 0)).nonzero()[:, 0]


class _Replay(_LayerMode):
    """The shrunk copy's run, which must match a recording."""

    def __init__(self, recording: _Recording) -> None:
        super().__init__()
        self.results, self.most_layers, self.position = recording.results, recording.most_layers, 0
        self._reshapes = iter(recording.reshapes)
        self.after_statistic = recording.statistics.replay

    def after_reshape(self, before: torch.Size, after: torch.Size) -> None:
        """A size that follows another group's width may divide evenly in every trial, and not in the real cut."""
        dense_before, dense_after = next(self._reshapes, (before, after))
        if sum(map(operator.ne, after, dense_after)) > sum(map(operator.ne, before, dense_before)):
            raise _Mismatch("a reshape changes more axes than its input does")

    def after_layer(self, call: LayerCall, output: Tensor) -> Tensor:
        if self.position == len(self.results):
            raise _Mismatch("other layers run")
        weight, expected, scale, kept = self.results[self.position]
        if call.kind == "matmul" and output.ndim > 2 and kept is not None and expected.shape[:-1] != output.shape[:-1]:
            self.position += 1  # a table that fewer heads meet. The next layer will tell.
            return output * scale
        if kept is not None and expected.shape != output.shape and expected.ndim == output.ndim:
            expected = expected.index_select(call.channel_axis, kept)
        if not _close(_sample(output) if kept is None else output, expected):
            raise _Mismatch(f"the result of '{weight.removesuffix('.weight') or call.kind}' changes")
        self.position += 1
        if self.position >= self.most_layers:
            raise StopForward
        return (output if kept is None else output.copy_(expected)).mul_(scale)


def zero_removed(model: nn.Module, kept: Mapping[str, KeptAxes], layer_weights: Container[str]) -> Masks:
    """Replace the small tensors of a copy. Returns the masks of the large ones, for `computed_weights` to apply."""
    slots = named_tensors(model)
    zeroed, masks = {}, {}
    for key, axes in kept.items():
        tensor = slots[key].tensor
        if not isinstance(tensor, nn.Parameter) and key not in layer_weights:
            continue  # a norm divides by its running variance
        if tensor.numel() > _LARGE:
            masks[tensor] = functools.partial(_masked, axes=axes)
        else:
            values = _masked(tensor.detach(), axes)
            zeroed[tensor] = nn.Parameter(values, requires_grad=False) if isinstance(tensor, nn.Parameter) else values
    for module, name, tensor in slots.values():
        if tensor in zeroed:
            put_tensor(module, name, zeroed[tensor])
    return masks


def _masked(tensor: Tensor, axes: KeptAxes) -> Tensor:
    values = tensor
    for axis, indices in axes.items():
        mask = tensor.new_zeros(tensor.shape[axis])
        mask[indices] = 1
        mask = mask.view(-1, *[1] * (tensor.ndim - axis - 1))
        values = values * mask if values is tensor else values.mul_(mask)
    return values
