"""Replacements for the ops whose results differ between a shrunk model and its twin though nothing is wrong."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from prunekit.graph.rules.reducing import STATISTICS, named_axes
from prunekit.utils.nested import tensors_in
from prunekit.utils.ops import DROPOUTS

StandIn = Callable[[Tensor, Sequence[Any], dict[str, Any]], Tensor]


def _argument(args: Sequence[Any], kwargs: dict[str, Any], position: int, name: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(name)


def _affine_only(output: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """A norm across channels has other statistics once some are gone."""
    result = _argument(args, kwargs, 0, "input").clone()
    weight, bias = _argument(args, kwargs, 2, "weight"), _argument(args, kwargs, 3, "bias")
    result = result * weight if isinstance(weight, Tensor) else result
    return result + bias if isinstance(bias, Tensor) else result


def _batch_norm(output: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """With batch statistics it may be weight standardisation, which spans the input channels."""
    if not _argument(args, kwargs, 5, "training"):
        return output
    result = _argument(args, kwargs, 0, "input").clone()
    weight = _argument(args, kwargs, 3, "weight")
    return result if weight is None else result * weight.reshape(-1, *[1] * (result.ndim - 2))


def _unchanged(output: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    return _argument(args, kwargs, 0, "input").clone()


def _filled(value: float) -> StandIn:
    return lambda output, args, kwargs: output.fill_(value)


STAND_INS: dict[str, StandIn] = {
    **dict.fromkeys(("layer_norm", "rms_norm"), _affine_only),
    "batch_norm": _batch_norm,
    "normalize": _unchanged,
    "weight_norm": lambda output, args, kwargs: output.nan_to_num(0),  # a zeroed filter has no direction
    # Noise is drawn by position, so it would fall on other channels. These values keep dropped branches alive.
    "bernoulli": _filled(1),
    **dict.fromkeys(("rand", "rand_like", "uniform"), _filled(0.9)),
    **dict.fromkeys(("randn", "randn_like", "normal"), _filled(0.5)),
}

SKIPPED = {*DROPOUTS, "rrelu"}


class TwinStatistics:
    """Gives a shrunk model the statistics that its twin took over channels which it has since lost.

    No fixed stand-in serves here: a mean over positions, or over a whole group of channels, must still be compared.
    """

    OPS = frozenset({*STATISTICS, "group_norm"})

    def __init__(self) -> None:
        self._calls: deque[tuple[Tensor, list[Tensor]] | None] = deque()

    def record(self, name: str, output: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call with each of `OPS` that the twin runs, and return the result in place of `output`."""
        x = tensors_in((args, kwargs))[0]
        if name != "group_norm":
            self._calls.append((x, [result.clone() for result in tensors_in(output)]))
            return output
        is_layer_norm = _argument(args, kwargs, 1, "num_groups") == 1
        self._calls.append((x, []) if is_layer_norm else None)
        return _channel_affine_only(x, args, kwargs) if is_layer_norm else output

    def replay(self, name: str, output: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The same for the shrunk model, afterwards."""
        x, recorded = tensors_in((args, kwargs))[0], self._calls.popleft() if self._calls else None
        if recorded is None or recorded[0].ndim != x.ndim:
            return output
        if name == "group_norm":
            return _channel_affine_only(x, args, kwargs)
        (dense, dense_results), values = recorded, tensors_in(output)
        dims = _argument(args, kwargs, 1, "dim")
        if isinstance(dims, Tensor) or "other" in kwargs or not values[0].ndim:  # the larger of two; a single number
            return output
        reduced = named_axes(kwargs.get("axis", dims), x.ndim)
        has_spread = values[0].numel() < x.numel()  # the variance of one channel is 0 or NaN, so that cut must fail
        if has_spread and any(dense.shape[axis] != x.shape[axis] for axis in reduced):
            for value, dense_value in zip(values, dense_results, strict=False):
                if value.is_floating_point():
                    _copy_surviving(value, dense_value, dense, x.shape, reduced)
        return output


def _channel_affine_only(x: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    return _affine_only(x, (x.movedim(1, -1), *args[1:]), kwargs).movedim(-1, 1).contiguous()


def _copy_surviving(value: Tensor, dense_value: Tensor, dense: Tensor, shape: Sequence[int], reduced: set[int]) -> None:
    """A weight may have lost filters as well as inputs. Its twin, `dense`, has zeros there."""
    remaining = [axis for axis in range(dense.ndim) if value.ndim == dense.ndim or axis not in reduced]
    for position, axis in enumerate(remaining):
        if axis not in reduced and dense.shape[axis] != shape[axis]:
            survives = dense.movedim(axis, 0).flatten(1).any(dim=1)
            dense_value = dense_value.index_select(position, survives.nonzero()[:, 0])
    if dense_value.shape == value.shape:
        value.copy_(dense_value)
