"""Independent answers to compare prunekit with."""

import contextlib
import copy

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from tests.removed_channels import SkipRemoved


def _filled_copy(dense, plan, value, tensors_of):
    # The older weight norm keeps a computed tensor, which `deepcopy` refuses.
    stored = [item for module in dense.modules() for item in vars(module).values() if isinstance(item, torch.Tensor)]
    twin = copy.deepcopy(dense, {id(tensor): tensor.detach() for tensor in stored if not tensor.is_leaf})
    tensors = tensors_of(twin)
    with torch.no_grad():
        for key, axes in plan.kept.items():
            for axis, kept in axes.items() if key in tensors and tensors[key].is_floating_point() else ():
                gone = sorted(set(range(tensors[key].shape[axis])) - set(kept))
                tensors[key].index_fill_(axis, torch.tensor(gone, device=tensors[key].device), value)
    return twin


def zeroed_twin(dense, plan):
    """The dense model with every parameter entry that the plan removes set to zero."""
    return _filled_copy(dense, plan, 0, lambda twin: dict(twin.named_parameters(remove_duplicate=False)))


def kept_twin(dense, plan, rescale_heads=False):
    """The zeroed twin, but that its norms, means and maxima run over the kept channels only. For forward passes.

    `rescale_heads` is for attention that loses channels within its heads and takes its scale from what is left.
    """
    twin = _filled_copy(dense, plan, torch.nan, lambda twin: twin.state_dict(keep_vars=True))

    def forward(self, *args, **kwargs):
        unfused = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
        with torch.no_grad(), unfused, attention_written_out(), SkipRemoved(rescale_heads):
            return type(dense).forward(self, *args, **kwargs)

    twin.__class__ = type(type(dense).__name__, (type(dense),), {"forward": forward})
    return twin


def flat(value):
    if isinstance(value, torch.Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else []
    return [tensor for item in items for tensor in flat(item)]


def assert_equals_twin(pruned, dense, plan, x, tolerance=1e-4, twin_of=zeroed_twin):
    twin = twin_of(dense, plan)
    for training in (False, True):
        with torch.no_grad():
            actual, expected = (flat(copy.deepcopy(model).train(training)(x)) for model in (pruned, twin))
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


class _NoFastPath(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def attention_written_out():
    """As matrix products and a softmax, in place of a fused kernel."""
    with sdpa_kernel(SDPBackend.MATH), _NoFastPath():
        yield


def torch_macs(model, x):
    """By torch's own counter."""
    with torch.no_grad(), attention_written_out(), FlopCounterMode(display=False) as counter:
        copy.deepcopy(model).eval().requires_grad_(False)(x)
    return counter.get_total_flops() // 2


def randomized(model):
    """Norm layers start with equal channels, which would hide a wrong index."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and tensor.ndim == 1:
                tensor.uniform_(0.5, 1.5) if name.endswith(("weight", "var")) else tensor.uniform_(-0.3, 0.3)
    return model


def leftovers(model: nn.Module):
    """Every hook, and every method that is replaced on an instance."""
    found = []
    for path, module in model.named_modules():
        found += [(path, name) for name, hooks in vars(module).items() if "hooks" in name and hooks]
        found += [(path, name) for name in vars(module) if callable(getattr(type(module), name, None))]
    return found
