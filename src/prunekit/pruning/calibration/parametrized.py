"""Giving a computed weight a wanted value: weight norm, a mask, a standardisation or any other parametrization."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from prunekit.graph.tape import Value
from prunekit.pruning.calibration.patches import as_matrix, write_matrix
from prunekit.utils.failures import suppress_model_errors

_STEPS = 40
_REACHED = 1e-8  # the share of the wanted matrix's squares that may be missed

Parameters = dict[str, Tensor]


def parameters_for(
    weight: Value, kind: str, tensors: Mapping[str, Tensor], keys: Sequence[str], wanted: Tensor, gram: Tensor | None
) -> tuple[Parameters, Tensor]:
    """Values for the parameters `keys` at which the weight is nearest to the matrix `wanted`, and the matrix they give.

    Most forms can take any value, and reach it in a few steps. For one that cannot, near is measured by the layer's
    outputs, through `gram`. The result is never further off than `tensors` are.
    """

    def matrix(values: Parameters) -> Tensor:
        return as_matrix(weight.computed({**tensors, **values}), kind).to(wanted)

    def distance(values: Parameters) -> Tensor:
        return (matrix(values) - wanted).square().sum() / wanted.square().sum()

    def output_error(values: Parameters) -> Tensor:
        if gram is None:
            return distance(values)
        error = matrix(values) - wanted
        return (error * (gram @ error)).sum() / (wanted * (gram @ wanted)).sum()

    old = {key: tensors[key].detach() for key in keys}
    if distance(old) < _REACHED:
        return old, matrix(old)
    as_weight = write_matrix(wanted.new_empty(weight.shape), kind, wanted)
    starts = [{**old, key: as_weight.to(old[key])} for key in keys if old[key].shape == weight.shape]
    found = _minimised(distance, starts[0] if starts else old)
    if not distance(found) < _REACHED:
        found = _minimised(output_error, _best(output_error, [old, found]))
    return found, matrix(found)


def _best(loss: Callable[[Parameters], Tensor], candidates: list[Parameters]) -> Parameters:
    return min(candidates, key=lambda values: float(loss(values).nan_to_num(torch.inf)))


def _minimised(loss: Callable[[Parameters], Tensor], start: Parameters) -> Parameters:
    values = {key: tensor.clone().contiguous().requires_grad_() for key, tensor in start.items()}
    scale = 1 / max(float(loss(start)), _REACHED)  # the optimizer's tolerances are absolute
    optimizer = torch.optim.LBFGS(values.values(), max_iter=_STEPS, history_size=5, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        value = scale * loss(values)
        for tensor, gradient in zip(values.values(), torch.autograd.grad(value, list(values.values())), strict=True):
            tensor.grad = gradient.contiguous()
        return value

    with suppress_model_errors(RuntimeError):  # a form without a gradient, such as a rounding
        optimizer.step(closure)
    return _best(loss, [start, {key: tensor.detach() for key, tensor in values.items()}])
