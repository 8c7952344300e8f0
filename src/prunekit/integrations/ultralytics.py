"""Ultralytics, whose `train` builds a new network from the model's yaml and copies only the weights that fit."""

import functools
from typing import Any

from prunekit.utils.log import logger

_NO_REBUILD = (
    "This model is pruned, and train() would rebuild it dense. Use the trainer in prunekit's Ultralytics guide"
)


def after_resize(model: Any, is_dense: bool) -> None:
    """No yaml describes a pruned network, so give it one that stops the rebuilding, and that needs no prunekit."""
    yaml = vars(model).get("yaml")
    if not isinstance(yaml, dict) or "backbone" not in yaml:
        return
    model.yaml = yaml = dict(yaml)  # the old one may be shared with a dense model
    if is_dense:
        yaml["backbone"] = yaml.pop("dense_backbone", yaml["backbone"])
    else:
        yaml.setdefault("dense_backbone", yaml["backbone"])
        yaml["backbone"] = [[-1, 1, _NO_REBUILD, []]]  # Ultralytics looks a layer's name up, and raises a KeyError
        if not hasattr(model, "pt_path"):
            _advise_saving()


@functools.cache  # once, since every copy that is cut comes here
def _advise_saving() -> None:
    """A `YOLO` that has read no weights never looks at its network in `train`, so nothing there can stop it."""
    logger.warning(
        "This YOLO was built from a yaml, which its train() would read again to build a dense network. "
        "Save the pruned model, and open that file."
    )
