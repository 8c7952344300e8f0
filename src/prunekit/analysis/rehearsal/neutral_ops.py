"""Replacements for the ops whose results differ between a shrunk model and its twin though nothing is wrong."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from prunekit.graph.rules.elementwise import DROPOUTS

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
    # Noise is drawn by position, so it would fall on other channels. These values keep dropped branches alive.
    "bernoulli": _filled(1),
    **dict.fromkeys(("rand", "rand_like", "uniform"), _filled(0.9)),
    **dict.fromkeys(("randn", "randn_like", "normal"), _filled(0.5)),
}

SKIPPED = {*DROPOUTS, "rrelu"}
