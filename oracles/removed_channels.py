"""Arithmetic in which NaN marks a removed entry: products and statistics skip it, and every other op passes it on.

So a dense model with NaN in its removed weights finds its own removed channels, with no help from prunekit's trace.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class SkipRemoved(TorchDispatchMode):
    def __init__(self, rescale_heads=False):
        super().__init__()
        self.rescale_heads = rescale_heads

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if name not in SKIPPING or not any(tensor.isnan().any() for tensor in tensors):
            return function(*args, **kwargs)
        given = dict(zip((argument.name for argument in function._schema.arguments), args, strict=False)) | kwargs
        result = SKIPPING[name](function, {key.replace("self", "input"): value for key, value in given.items()})
        if name == "bmm" and self.rescale_heads:
            result *= (args[0].shape[-1] / (~args[0].isnan()).sum(-1, keepdim=True)).sqrt()
        return result


def zeroed(x):
    return x.masked_fill(x.isnan(), 0)


def product(function, given):
    *added, left, right = (value for value in given.values() if isinstance(value, torch.Tensor))
    removed = left.isnan().all(-1, keepdim=True) | right.isnan().all(-2, keepdim=True)
    result = (zeroed(left) @ zeroed(right)).masked_fill(removed, torch.nan) * given.get("alpha", 1)
    return result + given.get("beta", 1) * added[0] if added else result


def convolution(function, given):
    x, weight, *rest = given.values()
    result, removed = function(zeroed(x), zeroed(weight), *rest), weight.isnan()
    if given.get("transposed"):
        removed = removed.unflatten(0, (given["groups"], -1)).transpose(1, 2).flatten(0, 1)
    result[:, removed.flatten(1).all(1)] = torch.nan
    return result


def axes_of(given):
    dim = given.get("dim")
    return [dim] if isinstance(dim, int) else list(dim or range(given["input"].ndim))


def moments(x, axes, correction=0):
    mean, count = x.nanmean(axes, keepdim=True), (~x.isnan()).sum(axes, keepdim=True)
    return mean, (x - mean).square().nanmean(axes, keepdim=True) * count / (count - correction)


def statistic(*wanted):
    def compute(function, given):
        x, axes, correction = given["input"], axes_of(given), given.get("correction")
        mean, var = moments(x, axes, given.get("unbiased", 1) if correction is None else correction)
        results = [{"mean": mean, "var": var, "std": var.sqrt()}[name] for name in wanted]
        results = [result if given.get("keepdim") else result.squeeze(axes) for result in results]
        return results[0] if len(results) == 1 else tuple(results)

    return compute


def reduction(neutral):
    def compute(function, given):
        positional = [argument.name for argument in function._schema.arguments if not argument.kwarg_only]
        x, *rest = (value for key, value in given.items() if key == "input" or key in positional)
        options = {key: value for key, value in given.items() if key != "input" and key not in positional}
        result = function(x.masked_fill(x.isnan(), neutral), *rest, **options)
        values = result[0] if isinstance(result, tuple) else result
        values.masked_fill_(x.isnan().all(axes_of(given)).view_as(values), torch.nan)
        return result

    return compute


def standardised(x, axes, given, affine_shape, centred=True):
    """`x` has the norm's own axes; `affine_shape` lines the weight and the bias up with them."""
    weight, bias = (None if given.get(name) is None else given[name].view(affine_shape) for name in ("weight", "bias"))
    x = x if weight is None else x.masked_fill(weight.isnan(), torch.nan)  # zero padding has no mark of its own
    mean, var = moments(x, axes) if centred else (0, x.square().nanmean(axes, keepdim=True))
    scale = (var + (given.get("eps") or torch.finfo(x.dtype).eps)).rsqrt()
    result = (x - mean) * scale * (1 if weight is None else weight) + (0 if bias is None else bias)
    return result.reshape(given["input"].shape).contiguous(), mean, scale


def layer_norm(function, given, centred=True):
    shape = given["normalized_shape"]
    return standardised(given["input"], list(range(-len(shape), 0)), given, shape, centred)


def group_norm(function, given):
    x = given["input"].reshape(given["N"], given["group"], -1, given["HxW"])
    return standardised(x, [2, 3], given, (given["group"], -1, 1))


def batch_norm(function, given):
    """With batch statistics, and on a weight, it is weight standardisation."""
    if not given["training"]:
        return function(*given.values())
    x = given["input"]
    return standardised(x.reshape(*x.shape[:2], -1), [0, 2], given, (-1, 1))


def weight_norm(function, given):
    v, kept_axis = given["v"], given.get("dim", 0)
    norm = v.square().nansum([axis for axis in range(v.ndim) if axis != kept_axis], keepdim=True).sqrt()
    return given["g"] * v / norm, norm


SKIPPING = {
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), product),
    **dict.fromkeys(("convolution", "deform_conv2d"), convolution),
    **{name: statistic(*name.split("_")) for name in ("mean", "var", "std", "var_mean", "std_mean")},
    **dict.fromkeys(("sum", "linalg_vector_norm", "norm"), reduction(0)),
    **dict.fromkeys(("max", "amax"), reduction(-torch.inf)),
    **dict.fromkeys(("min", "amin"), reduction(torch.inf)),
    "native_layer_norm": layer_norm,
    "_fused_rms_norm": lambda function, given: layer_norm(function, given, centred=False)[::2],
    "native_group_norm": group_norm,
    "native_batch_norm": batch_norm,
    "_weight_norm_interface": weight_norm,
}
