"""Hugging Face transformers, which saves weights under other keys than its models have."""

import copy
import functools
import json
import re
import weakref
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import Cache, EncoderDecoderCache, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils import CONFIG_NAME

from prunekit.errors import ConfigError
from prunekit.integrations.peft import guard_adapters
from prunekit.surgery.attribute_uses import names_read
from prunekit.surgery.edits import SideWork, edits_in, edits_of, possible_edits
from prunekit.utils.files import write_text
from prunekit.utils.torch_compat import STATIC_CACHE_SHAPE

_WEIGHTS_FILE = "transformers_weights"  # the one setting that only `from_pretrained` reads
_OTHER_STATE = re.compile("^update_|shared")  # a recurrent state, or keys that later layers read
_REFUSAL = "this model is pruned, and from_pretrained would undo the cuts. Load it with prunekit.load_pruned"
# A config may name code to fetch and run, or weights to download.
_NOT_FROM_A_FILE = ("auto_map", "custom_pipelines", "trust_remote_code", "use_pretrained_backbone", _WEIGHTS_FILE)
# Settings of training, of generation and of the file, which leave a forward pass in eval mode as it is.
_NOT_ARCHITECTURE = re.compile(
    r"^_|^out(put)?_|^mask_|^return_|_token_id$|drop|init|loss|cost|coef|cache|label|pretrained|checkpointing|augment"
    r"|dtype|version|architectures|problem_type|chunk_size|is_encoder_decoder|tokens$|_params$|^max_length$"
)


def convert_weights(model: nn.Module, weights: Mapping[str, Any]) -> Mapping[str, Any]:
    """Rename, split and join the tensors as `from_pretrained` does. That function itself insists on dense shapes."""
    if not isinstance(model, PreTrainedModel) or not find_spec("transformers.core_model_loading"):
        return weights  # before version 5, files have the model's keys
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    own_keys = {*model.state_dict(), *possible_edits(model, edits_in(weights))}
    converted: dict[str, Any] = {}
    pending: dict[str, WeightConverter] = {}
    for key in sorted(weights, key=dot_natural_key):
        renamed, pattern = rename_source_key(key, renamings, converters)
        if renamed not in own_keys:
            converted[key] = weights[key]
        elif pattern is None:
            converted[renamed] = weights[key]
        else:
            converter = next(rule for rule in converters if pattern in rule.source_patterns)
            pending.setdefault(renamed, copy.deepcopy(converter)).add_tensor(renamed, key, pattern, weights[key])
    for renamed, converter in pending.items():
        for key, value in converter.convert(renamed, model=model, config=model.config).items():
            converted[key] = value[0] if isinstance(value, list) else value
    return converted


def after_resize(model: nn.Module, is_dense: bool) -> None:
    if isinstance(model, Conv1D):
        model.nx, model.nf = model.weight.shape
    if isinstance(model, PreTrainedModel):
        guard_adapters(model)
        # A static cache must take each layer's heads from its first keys, as it mostly does, and not from the config.
        if is_dense:
            vars(model).pop(STATIC_CACHE_SHAPE, None)
        elif hasattr(model, STATIC_CACHE_SHAPE):
            vars(model)[STATIC_CACHE_SHAPE] = type(None)  # which gives None, and pickles without prunekit
        # `from_pretrained` refuses other widths, but would fill a removed module at random, and leave out a merge.
        if edits_of(model):
            vars(model)["save_pretrained"] = _GuardedSave(model)
        elif isinstance(vars(model).get("save_pretrained"), _GuardedSave):
            del vars(model)["save_pretrained"]


def side_work(module: nn.Module) -> SideWork | None:
    """For a module around one attention, whose only dealing with a cache is to `update` its own layer of it."""
    attentions = [inner for inner in module.modules() if {"layer_idx", "update"} <= names_read(inner)]
    names = (name for inner in module.modules() for name in names_read(inner))
    if len(attentions) != 1 or "Attention" not in type(attentions[0]).__name__ or any(map(_OTHER_STATE.search, names)):
        return None
    return functools.partial(_keep_count, getattr(attentions[0], "layer_idx", None))


def _keep_count(layer: int | None, x: Tensor, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Put one zero a position into the cache. Its length, its masks and beam search all go by every layer's."""
    given = [*args, *kwargs.values()]
    cache: Any = next((value for value in given if isinstance(value, Cache)), None)
    if isinstance(cache, EncoderDecoderCache):
        states = [value for value in given if isinstance(value, Tensor) and value.ndim == 3]
        if len(states) == 1:
            cache = cache.self_attention_cache
        else:  # cross attention, which stores the encoder's positions once
            x, is_stored, cache.is_updated[layer] = states[1], cache.is_updated.get(layer), True
            cache = None if is_stored else cache.cross_attention_cache
    if cache is not None:
        zeros = x.new_zeros(len(x), 1, x.shape[1], 1)
        cache.update(zeros, zeros, layer)
    return (kwargs.get("position_bias"),)  # which T5 and its kin hand from layer to layer


class _GuardedSave:
    """A model's `save_pretrained`, with a config that makes `from_pretrained` stop and say why."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = weakref.ref(model)  # a cycle would keep each copy's weights until the next collection

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model(),)

    def __call__(self, save_directory: Any, is_main_process: bool = True, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("push_to_hub"):
            raise ConfigError(
                "push_to_hub=True would upload a config with which from_pretrained undoes this model's cuts. "
                "Call model.push_to_hub instead."
            )
        model: Any = self._model()
        type(model).save_pretrained(model, save_directory, is_main_process, *args, **kwargs)
        has_written = getattr(model, "should_save_on_this_rank", bool)(is_main_process)
        # Afterwards, since transformers drops this setting from a config as it saves.
        if has_written and (file := Path(save_directory, CONFIG_NAME)).is_file():
            config = json.loads(file.read_bytes()) | {_WEIGHTS_FILE: _REFUSAL}
            write_text(file, json.dumps(config, indent=2))


def build(model_class: Any, config: Mapping[str, Any]) -> nn.Module:
    return model_class(model_class.config_class.from_dict(_architecture_only(config))).eval()


def settings(model: Any, config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    if not isinstance(model, PreTrainedModel) or "model_type" not in config:
        return {}, {}
    own = model.config.to_dict()
    # The model may be one tower of the saved one.
    towers = [part for part in (config, *config.values()) if isinstance(part, Mapping)]
    saved = next((part for part in towers if part.get("model_type") == own["model_type"]), config)
    return _flat_settings(_architecture_only(saved)), _flat_settings(_architecture_only(own))


def _flat_settings(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in config.items():
        if not _NOT_ARCHITECTURE.search(str(name)):
            found |= (
                _flat_settings(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
            )
    return found


def _architecture_only(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _architecture_only(value) if isinstance(value, Mapping) else value
        for name, value in config.items()
        # `attn_implementation` and its like may name a kernel on the hub.
        if name not in _NOT_FROM_A_FILE and "_implementation" not in str(name)
    }
