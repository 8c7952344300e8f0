"""What a pruned model must equal, and what it costs by torch's own count."""

import contextlib
import copy

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from oracles.removed_channels import SkipRemoved


def _filled_copy(dense, plan, value, tensors_of):
    # The older weight norm keeps a computed tensor, which `deepcopy` refuses.
    stored = [item for module in dense.modules() for item in vars(module).values() if isinstance(item, torch.Tensor)]
    twin = copy.deepcopy(dense, {id(tensor): tensor.detach() for tensor in stored if not tensor.is_leaf})
    tensors = tensors_of(twin)
    with torch.no_grad():
        for key, axes in plan.kept.items():
            if key not in tensors or not tensors[key].is_floating_point():
                continue
            for axis, kept in axes.items():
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
