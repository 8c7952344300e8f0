"""timm, whose folders name an architecture and do not hold its class's arguments."""

from collections.abc import Mapping
from typing import Any, NoReturn

from prunekit.errors import CheckpointError


def build(model_class: type, config: Mapping[str, Any]) -> NoReturn:
    """The class's default arguments would give another model, which the weights might pass for a pruned form of."""
    raise CheckpointError(
        f"A timm folder does not hold the arguments of {model_class.__name__}. Build the dense model yourself, with "
        f"timm.create_model({config.get('architecture')!r}, num_classes={config.get('num_classes')!r}), and pass that."
    )
