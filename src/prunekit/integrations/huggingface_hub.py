"""Models with huggingface_hub's mixin, such as segmentation_models_pytorch's, whose config holds their arguments."""

import dataclasses
import re
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from prunekit.checkpoint.reading import EDITED_WEIGHTS, FOLDER_WEIGHTS
from prunekit.surgery.edits import edits_of
from prunekit.utils.torch_compat import HUB_SAVE, hub_config

# Arguments for the first weights and for training, which leave a forward pass in eval mode as it is.
_NOT_ARCHITECTURE = re.compile(r"^_|^lr$|_rate$|decay|drop|init|loss|pretrained|weights|path|device|dtype|checkpoint")


def after_resize(model: nn.Module, is_dense: bool) -> None:
    """`from_pretrained` does not load strictly: it would fill a removed module at random, and leave out a merge."""
    if edits_of(model):
        vars(model)[HUB_SAVE] = _SaveUnderAnotherName(model)
    elif isinstance(vars(model).get(HUB_SAVE), _SaveUnderAnotherName):
        del vars(model)[HUB_SAVE]


class _SaveUnderAnotherName:
    """Writes a model's weights where `load_pruned` finds them and `from_pretrained` does not."""

    def __init__(self, model: nn.Module) -> None:
        self._model: Any = weakref.ref(model)  # a cycle would keep each copy's weights until the next collection

    def __call__(self, folder: Path) -> None:
        model = self._model()
        getattr(type(model), HUB_SAVE)(model, folder)
        if (file := Path(folder, FOLDER_WEIGHTS[0])).is_file():
            file.replace(file.with_name(EDITED_WEIGHTS))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model(),)


def settings(model: nn.Module, config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    own: Any = hub_config(model) or {}
    return _architecture(config), _architecture(own if isinstance(own, Mapping) else dataclasses.asdict(own))


def _architecture(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if not _NOT_ARCHITECTURE.search(name)}
