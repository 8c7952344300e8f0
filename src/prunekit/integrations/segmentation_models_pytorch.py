"""segmentation_models_pytorch, whose models download their encoder's weights as they are built."""

from collections.abc import Mapping
from typing import Any

from torch import nn


def build(model_class: Any, config: Mapping[str, Any]) -> nn.Module:
    arguments = {name: value for name, value in config.items() if not name.startswith("_")}
    if "encoder_weights" in arguments:
        arguments["encoder_weights"] = None
    return model_class(**arguments).eval()


def settings(model: Any, config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    def architecture(arguments: Mapping[str, Any]) -> dict[str, Any]:
        skipped = ("encoder_weights", "activation")  # which is often added only for inference
        return {
            name: x for name, x in arguments.items() if name[0] != "_" and name not in skipped and "drop" not in name
        }

    return architecture(config), architecture(getattr(model, "config", None) or {})
