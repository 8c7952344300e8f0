"""Keeping parts of a network from training."""

from collections.abc import Sequence

from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from prunekit.errors import ConfigError, warn
from prunekit.utils.names import listing
from prunekit.utils.options import matching_modules
from prunekit.utils.torch_compat import BatchNorm


def freeze_batch_norm(net: nn.Module) -> None:
    """Replace each BatchNorm2d with a FrozenBatchNorm2d of the same values."""
    for parent in list(net.modules()):
        for name, layer in parent.named_children():
            # Not its subclasses: timm's hold an activation too.
            if type(layer) is nn.BatchNorm2d:
                frozen = FrozenBatchNorm2d(layer.num_features, layer.eps)
                frozen.load_state_dict(layer.state_dict(), strict=False)
                setattr(parent, name, frozen)
    if left := [path for path, layer in net.named_modules() if isinstance(layer, BatchNorm)]:
        warn(f"frozen_batch_norm replaces plain BatchNorm2d layers only, so these go on training: {listing(left)}.")


def freeze(module: nn.Module, patterns: Sequence[str]) -> None:
    """Stop the parameters of the submodules that match from training."""
    for matched in matching_modules(module, "frozen", patterns):
        matched.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise ConfigError(f"frozen={patterns} leaves nothing to train. Freeze less.")
