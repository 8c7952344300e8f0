"""Loading pruned weights into a freshly built model."""

from collections.abc import Mapping
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from prunekit.checkpoint.building import build_model, check_config, library_parts
from prunekit.checkpoint.keys import PrefixMatch, match_prefix
from prunekit.checkpoint.plan import Plan, stored_plan
from prunekit.checkpoint.reading import read_checkpoint, weights_in
from prunekit.checkpoint.resizing import resize_to_match, stored_edits
from prunekit.errors import CheckpointError, ConfigError
from prunekit.surgery import resize
from prunekit.surgery.edits import Edits, edits_in, trying_edits
from prunekit.surgery.tensors import named_tensors
from prunekit.utils.files import PathLike, is_folder
from prunekit.utils.names import listing, without_compile_wrapper
from prunekit.utils.torch_compat import with_versions

M = TypeVar("M", bound=nn.Module)


def load_pruned(model: M | type[M], path: PathLike, prefix: str | None = None, weights_only: bool = True) -> M:
    """Shrink a freshly built `model` to a file's sizes and load its weights. After an error the model is untouched.

    Args:
        model: The dense model, or its class, which is then built from the saved hyperparameters.
        path: A Lightning checkpoint, a bare `state_dict`, a safetensors export or a `save_pretrained` folder, pruned
            or dense. It may be a URL.
        prefix: The part of the file to load, such as "net.". It is inferred where only one prefix fits.
        weights_only: False also loads the Python objects in a checkpoint, which can run any code.
    """
    if not (isinstance(model, nn.Module) or (isinstance(model, type) and issubclass(model, nn.Module))):
        raise ConfigError(f"load_pruned takes a torch.nn.Module, or the class of one, first; not {model!r}.")
    source, checkpoint = str(path), read_checkpoint(path, weights_only=weights_only)
    plan = stored_plan(checkpoint, source)
    built = build_model(model, checkpoint, path) if isinstance(model, type) else model
    stored = weights_in(checkpoint, source)
    is_built_as_saved = isinstance(model, type) and (is_folder(path) or bool(checkpoint.get("hyper_parameters")))
    is_described = is_built_as_saved or check_config(built, path)
    with trying_edits(built, _edits_for(built, stored, plan, prefix, source), source):
        state, match = _fit_keys(built, stored, prefix, source)
        if plan and plan.kept and plan.kept.keys().isdisjoint(state):
            raise CheckpointError(
                f"The plan in {source} is not that of its weights, which have no {listing(plan.kept, 3)}. "
                "Save `Plan.of(model)` of the very model whose weights are saved."
            )
        weights = {key: state[match.rename(key)] for key in built.state_dict() if match.rename(key) in state}
        resize_to_match(built, weights, plan, source=source, match=match, is_same_architecture=is_described)
    if isinstance(model, type) and is_folder(path):
        _take_dtypes(built, weights)
    whole = with_versions({**built.state_dict(), **weights}, built)
    built.load_state_dict(whole, **({} if _is_strict(built) else {"strict": False}))
    return built


def load_state(model: nn.Module, state: Mapping[str, Any], plan: Plan | None = None, *, source: str) -> None:
    """Load a state that prunekit itself took from `model`, or from a copy of it, at other widths.

    Args:
        state: A `state_dict`, or every tensor of `named_tensors`.
        plan: The model's plan at that time. Without one only the layers follow, not the numbers that parents keep.
        source: What to call the state in an error, such as "The checkpoint's teacher".
    """
    with trying_edits(model, stored_edits(model, edits_in(state)), source):
        _load_state(model, state, plan, source)


def _load_state(model: nn.Module, state: Mapping[str, Any], plan: Plan | None, source: str) -> None:
    slots, own_keys = named_tensors(model), model.state_dict().keys()
    renamed = {without_compile_wrapper(key): key for key in (*slots, *own_keys)}
    state = {renamed.get(without_compile_wrapper(key), key): value for key, value in state.items()}
    if state.keys() not in (own_keys, slots.keys()):
        strangers = sorted(state.keys() ^ own_keys)
        raise CheckpointError(
            f"{source} holds other layers than this run has: they differ in {listing(strangers)}. "
            "Resume with the model and the terms that it was saved with."
        )
    if plan:
        resize_to_match(model, state, plan, source=source, is_same_architecture=True)
    else:
        sized = [key for key, slot in slots.items() if key in state and not nn.parameter.is_lazy(slot.tensor)]
        resize(model, {key: state[key].shape for key in sized if state[key].shape != slots[key].tensor.shape})
    if state.keys() == own_keys:
        model.load_state_dict(with_versions(state, model))
    else:
        with torch.no_grad():
            for key, slot in named_tensors(model).items():
                slot.tensor.copy_(state[key])


def _take_dtypes(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """Give each tensor the precision that it was saved in, as `from_pretrained` does."""
    for key, slot in named_tensors(model).items():
        if key in weights and slot.tensor.is_floating_point() and weights[key].is_floating_point():
            slot.tensor.data = slot.tensor.data.to(weights[key].dtype)


def _is_strict(model: nn.Module) -> bool:
    """Whether every weight must be in the file. A LightningModule may leave some out, such as a frozen encoder's."""
    return getattr(model, "strict_loading", True) is not False


def _edits_for(model: nn.Module, state: Mapping[str, Any], plan: Plan | None, prefix: str | None, source: str) -> Edits:
    """What the file has cut from this model beyond widths. That changes the keys, so here they fit only roughly."""
    ours, found = [without_compile_wrapper(key) for key in model.state_dict()], []
    if not (edits_in(state) or (plan and plan.edits)):
        return {}
    for named in [state, *(convert(part, state) for part, convert in library_parts(model, "convert_weights"))]:
        match = match_prefix(ours, list(map(without_compile_wrapper, named)), source, added=prefix, exact=True)
        edits = plan.edits if plan and plan.edits else edits_in(named)
        found.append((len(match.missing), stored_edits(model, edits, match)))
    return min(found, key=lambda pair: pair[0])[1]


def _fit_keys(
    model: nn.Module, state: Mapping[str, Any], prefix: str | None, source: str
) -> tuple[dict[str, Any], PrefixMatch]:
    """The file's weights, in the naming that fits the model, and the match from the model's keys to theirs."""
    own = model.state_dict(keep_vars=True)
    ours, ties = [without_compile_wrapper(key) for key in own], _ties(own)
    converted = (convert(part, state) for part, convert in library_parts(model, "convert_weights"))
    misfits = []
    for named in chain([state], converted):
        theirs = {without_compile_wrapper(key): value for key, value in named.items()}
        match = match_prefix(ours, theirs, source, added=prefix, exact=True, optional=ties)
        for key, tied in ties.items():  # safetensors holds a tied tensor under one of its keys
            if stored := [name for name in map(match.rename, tied) if name in theirs]:
                theirs.setdefault(match.rename(key), theirs[stored[0]])
        missing = match.missing + [key for key in ties if match.rename(key) not in theirs]
        may_lack = not _is_strict(model) and any(match.rename(key) in theirs for key in ours)
        if not match.extra and (may_lack or not missing):
            return theirs, match
        misfits.append((missing, match.extra))
    missing, extra = min(misfits, key=lambda faults: sum(map(len, faults)))
    faults = [
        f"{words} {listing(keys)}" for words, keys in (("it lacks", missing), ("the model has no", extra)) if keys
    ]
    raise CheckpointError(
        f"{source} belongs to another architecture: {'; '.join(faults)}. Build the model that was saved, "
        "or load a part of it (such as the backbone alone) by passing that submodule or a prefix."
    )


def _ties(state: Mapping[str, Any]) -> dict[str, list[str]]:
    """For each key whose tensor the model holds more than once, all the keys of that tensor."""
    keys: dict[Tensor, list[str]] = {}
    for key, value in state.items():
        if isinstance(value, Tensor):
            keys.setdefault(value, []).append(without_compile_wrapper(key))
    return {key: shared for shared in keys.values() if len(shared) > 1 for key in shared}
