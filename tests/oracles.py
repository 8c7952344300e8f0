"""What the tests compare a model with: the shared oracles, and checks of their own."""

import copy

import torch
from torch import nn

from oracles.twins import attention_written_out, flat, kept_twin, torch_macs, zeroed_twin

__all__ = [
    "assert_equals_twin",
    "attention_written_out",
    "flat",
    "kept_twin",
    "leftovers",
    "randomized",
    "torch_macs",
    "zeroed_twin",
]


def assert_equals_twin(pruned, dense, plan, x, tolerance=1e-4, twin_of=zeroed_twin):
    twin = twin_of(dense, plan)
    for training in (False, True):
        with torch.no_grad():
            actual, expected = (flat(copy.deepcopy(model).train(training)(x)) for model in (pruned, twin))
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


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
