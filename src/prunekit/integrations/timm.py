"""timm, whose folders name an architecture and do not hold its class's arguments."""

from collections.abc import Mapping
from typing import Any, NoReturn

import timm

from prunekit.errors import CheckpointError


def build(model_class: type, config: Mapping[str, Any]) -> NoReturn:
    """The class's default arguments would give another model, which the weights might pass for a pruned form of."""
    raise CheckpointError(
        f"A timm folder does not hold the arguments of {model_class.__name__}. Build the dense model yourself, with "
        f"timm.create_model({config.get('architecture')!r}, num_classes={config.get('num_classes')!r}), and pass that."
    )


def folds_children(module: Any) -> bool:
    """By the methods that timm's `reparameterize_model` looks for."""
    return any(hasattr(module, name) for name in ("fuse", "reparameterize", "switch_to_deploy"))


def settings(model: Any, config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    architecture = getattr(model, "pretrained_cfg", {}).get("architecture")
    if not architecture or "architecture" not in config:
        return {}, {}
    saved, own = {"architecture": config["architecture"]}, {"architecture": architecture}
    if not hasattr(timm.models, "get_model_args"):  # older versions record no arguments, so nothing is known in full
        return saved, own | {"model_args": None}
    return saved | config.get("model_args", {}), own | timm.models.get_model_args(model)
