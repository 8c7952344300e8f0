"""segmentation_models_pytorch, whose models download their encoder's weights as they are built."""

from collections.abc import Mapping
from typing import Any

from torch import nn


def build(model_class: Any, config: Mapping[str, Any]) -> nn.Module:
    arguments = {name: value for name, value in config.items() if not name.startswith("_")}
    if "encoder_weights" in arguments:
        arguments["encoder_weights"] = None
    return model_class(**arguments).eval()
