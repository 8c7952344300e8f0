"""Independent answers to compare prunekit with."""

import copy

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode


def zeroed_twin(dense, plan):
    """The dense model with every parameter entry that the plan removes set to zero."""
    twin = copy.deepcopy(dense)
    parameters = dict(twin.named_parameters(remove_duplicate=False))
    with torch.no_grad():
        for key, axes in plan.kept.items():
            for axis, kept in axes.items() if key in parameters else ():
                gone = sorted(set(range(parameters[key].shape[axis])) - set(kept))
                parameters[key].index_fill_(axis, torch.tensor(gone, device=parameters[key].device), 0)
    return twin


def flat(value):
    if isinstance(value, torch.Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else []
    return [tensor for item in items for tensor in flat(item)]


def assert_equals_twin(pruned, dense, plan, x, tolerance=1e-4):
    twin = zeroed_twin(dense, plan)
    for training in (False, True):
        with torch.no_grad():
            actual, expected = (flat(copy.deepcopy(model).train(training)(x)) for model in (pruned, twin))
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


class _NoFastPath(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def torch_macs(model, x):
    """By torch's own counter, with attention written out so that it is seen."""
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), _NoFastPath(), FlopCounterMode(display=False) as counter:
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
