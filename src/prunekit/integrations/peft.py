"""peft, which saves adapters alone, although a cut has shrunk and refitted their base too."""

import functools
import json
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import nn

from prunekit.checkpoint.plan import Plan
from prunekit.checkpoint.reading import FOLDER_PLAN, FOLDER_WEIGHTS
from prunekit.errors import CheckpointError
from prunekit.utils.files import atomic_path, write_text
from prunekit.utils.hooks import WrappedMethod, wrap_method
from prunekit.utils.torch_compat import state_dict_pre_hooks

_CONFIG, _TRUE_CONFIG = "adapter_config.json", "true_config"
_REFUSAL = (
    "these adapters belong to a pruned base, which is in the same folder. Load both with prunekit.load_pruned("
    f'get_peft_model(dense_base, PeftConfig.from_pretrained(folder, subfolder="{_TRUE_CONFIG}")), folder)'
)


def after_resize(model: nn.Module, is_dense: bool) -> None:
    if hasattr(model, "peft_config"):
        guard_adapters(model)


def guard_adapters(model: nn.Module) -> None:
    """Have the adapters of `model`, also those that it gets later, saved with their base for as long as it is pruned.

    Every way of saving them reads the `state_dict`, and then has each adapter's config save itself.
    """
    if not any(isinstance(hook, _Guard) for hook in state_dict_pre_hooks(model).values()):
        model.register_state_dict_pre_hook(_Guard(has_adapters=hasattr(model, "peft_config")))


class _Guard:
    def __init__(self, has_adapters: bool) -> None:
        self.has_adapters = has_adapters

    def __call__(self, model: nn.Module, *_: Any) -> None:
        for config in getattr(model, "peft_config", {}).values():
            self.has_adapters = True
            if isinstance(vars(config).get("save_pretrained"), WrappedMethod):
                del vars(config)["save_pretrained"]  # it may be for a module around this one, or for another model
            wrap_method(config, "save_pretrained", functools.partial(_save_with_base, weakref.ref(model)))

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Guard":
        return _Guard(self.has_adapters)

    def __reduce__(self) -> tuple[Any, ...]:
        # Without adapters a pickle must open without prunekit, so it gets a built-in that takes a hook's arguments.
        return (_Guard, (True,)) if self.has_adapters else (functools.partial, (slice,))


def _save_with_base(owner: Any, save_config: Callable[..., None], /, save_directory: Any, **options: Any) -> None:
    model, folder = owner(), Path(save_directory)
    if model is None or (plan := Plan.of(model)).is_empty:
        save_config(save_directory, **options)
        return
    if not (folder / _TRUE_CONFIG).is_dir() and any(any(folder.glob(f"{name}*")) for name in FOLDER_WEIGHTS):
        raise CheckpointError(
            f"{folder} holds a model's weights, and these adapters are saved with their pruned base, which would "
            "replace those. Save them to a folder of their own."
        )
    save_config(save_directory, **options)
    save_config(folder / _TRUE_CONFIG, **options)
    # peft looks this name up, and raises a KeyError.
    write_text(folder / _CONFIG, json.dumps(json.loads((folder / _CONFIG).read_bytes()) | {"peft_type": _REFUSAL}))
    keys = {tensor: key for key, tensor in reversed(model.state_dict(keep_vars=True).items())}  # a tied one's first
    with atomic_path(folder / FOLDER_WEIGHTS[0]) as draft:
        save_file({key: tensor.detach().contiguous() for tensor, key in keys.items()}, draft, {"format": "pt"})
    plan.save(folder / FOLDER_PLAN)
