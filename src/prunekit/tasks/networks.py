"""Building networks by name, untrained and without any download, and freezing parts of them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from inspect import signature
from typing import Any

from torch import nn
from torchvision import models
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import FrozenBatchNorm2d

from prunekit.errors import ConfigError, PrunekitError, nearest, warn
from prunekit.tasks.small_models import small_resnet, small_retinanet, small_ssd
from prunekit.utils.failures import raise_machine_failure
from prunekit.utils.names import listing
from prunekit.utils.options import matching_modules
from prunekit.utils.torch_compat import BatchNorm

_SMALL_DETECTORS: dict[str, Callable[..., nn.Module]] = {"small_retinanet": small_retinanet, "small_ssd": small_ssd}
# What SSDlite's builder hands to its MobileNet.
_PASSED_ON = {"width_mult", "dilated"}
# The branches of Mask and Keypoint R-CNN that learn from something other than boxes.
NON_BOX_BRANCHES = ("mask_", "keypoint_")
# The arguments with which timm's and torchvision's builders open a file or download one.
_LOADS_WEIGHTS = ("checkpoint_path", "pretrained_backbone")


def without_first_weights(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`model_args` for a network whose weights a checkpoint replaces, so that the checkpoint can name no other file."""
    return {name: value for name, value in arguments.items() if name not in _LOADS_WEIGHTS}


def build_detector(name: str, num_classes: int, arguments: Mapping[str, Any]) -> nn.Module:
    """`num_classes` is without the background."""
    known = [*models.list_models(models.detection), *_SMALL_DETECTORS]
    if name not in known:
        raise ConfigError(f"There is no detector {name!r}. Nearest: {nearest(name, known)}.")
    builder = _SMALL_DETECTORS.get(name) or partial(models.get_model_builder(name), weights_backbone=None)
    net = _build(name, builder, num_classes + 1, arguments)
    # torchvision's detectors swallow any keyword that they do not know.
    takers = [builder, GeneralizedRCNNTransform, *(cls for cls in type(net).__mro__ if issubclass(cls, nn.Module))]
    accepted = {parameter for taker in takers for parameter in signature(taker).parameters} | _PASSED_ON
    for argument in arguments:
        if argument not in accepted:
            raise ConfigError(f"{name} takes no {argument!r} in model_args. Nearest: {nearest(argument, accepted)}.")
    heads = getattr(net, "roi_heads", nn.Module())
    for branch in [child for child, _ in heads.named_children() if child.startswith(NON_BOX_BRANCHES)]:
        delattr(heads, branch)
        setattr(heads, branch, None)
    return net


def build_classifier(name: str, num_classes: int, arguments: Mapping[str, Any]) -> nn.Module:
    """torchvision's network of that name, or else timm's; `timm/resnet18` is always timm's."""
    known = models.list_models(models)
    if name == "small_resnet":
        return _build(name, small_resnet, num_classes, arguments)
    if name in known:
        return _build(name, partial(models.get_model, name), num_classes, arguments)
    if find_spec("timm") is None:
        raise ConfigError(
            f"{name!r} is not one of torchvision's classifiers (nearest: {nearest(name, known)}), and timm is not "
            "installed. For timm's, run in prunekit's checkout: pip install '.[timm]'"
        )
    import timm

    bare = name.removeprefix("timm/")
    if not timm.is_model(bare) or ":" in bare:
        choices = {*known, "small_resnet", *timm.list_models()}
        raise ConfigError(f"There is no classifier {name!r}. Nearest: {nearest(bare, choices)}.")
    return _build(name, partial(timm.create_model, bare), num_classes, arguments)


def _build(name: str, builder: Callable[..., nn.Module], num_classes: int, arguments: Mapping[str, Any]) -> nn.Module:
    if misplaced := sorted({"weights", "weights_backbone", "pretrained", "num_classes"} & set(arguments)):
        raise ConfigError(
            f"model_args cannot hold {misplaced[0]!r}: use the task's own weights, backbone_weights and num_classes."
        )
    try:
        return builder(num_classes=num_classes, **arguments)
    except PrunekitError:
        raise
    except (TypeError, ValueError, IndexError, RuntimeError, AssertionError) as error:
        raise_machine_failure(error)
        raise ConfigError(f"{name} cannot be built with model_args {dict(arguments)}: {error}") from error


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
