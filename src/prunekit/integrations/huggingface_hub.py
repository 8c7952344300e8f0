"""Models with huggingface_hub's mixin, such as segmentation_models_pytorch's, whose config holds their arguments."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from prunekit.utils.torch_compat import hub_config

# Arguments for the first weights and for training, which leave a forward pass in eval mode as it is.
_NOT_ARCHITECTURE = re.compile(r"^_|^lr$|_rate$|decay|drop|init|loss|pretrained|weights|path|device|dtype|checkpoint")


def settings(model: nn.Module, config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    own: Any = hub_config(model) or {}
    return _architecture(config), _architecture(own if isinstance(own, Mapping) else dataclasses.asdict(own))


def _architecture(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if not _NOT_ARCHITECTURE.search(name)}
