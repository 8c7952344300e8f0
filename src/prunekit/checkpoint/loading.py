"""Loading pruned weights into a freshly built model."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, TypeVar

from torch import Tensor, nn

from prunekit.checkpoint.building import build_model
from prunekit.checkpoint.entry import stored_plan
from prunekit.checkpoint.prefixes import match_prefix
from prunekit.checkpoint.reading import read_checkpoint, weights_in
from prunekit.checkpoint.resizing import resize_to_match
from prunekit.errors import CheckpointError, ConfigError
from prunekit.utils.files import PathLike
from prunekit.utils.libraries import library_function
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
    state, names = _fit_keys(built, weights_in(checkpoint, source), prefix, source)
    if plan and plan.kept and plan.kept.keys().isdisjoint(map(without_compile_wrapper, state)):
        raise CheckpointError(
            f"The plan in {source} is not that of its weights, which have no {listing(plan.kept, 3)}. "
            "Save `Plan.of(model)` of the very model whose weights are saved."
        )
    weights = {ours: state[theirs] for ours, theirs in names.items()}
    resize_to_match(built, weights, plan, source=source, names=names)
    whole = with_versions({**built.state_dict(), **weights}, built)
    built.load_state_dict(whole, **({} if _is_strict(built) else {"strict": False}))
    return built


def _is_strict(model: nn.Module) -> bool:
    """A LightningModule that leaves weights out of its checkpoints, such as a frozen encoder's, says so."""
    return getattr(model, "strict_loading", True) is not False


def _fit_keys(
    model: nn.Module, state: Mapping[str, Any], prefix: str | None, source: str
) -> tuple[Mapping[str, Any], dict[str, str]]:
    """The file's weights, in the naming that fits the model, and their key for each of the model's."""
    own = model.state_dict(keep_vars=True)
    ours, ties = {without_compile_wrapper(key): key for key in own}, _ties(own)
    misfits = []
    for named in chain([state], _converted(model, state)):
        theirs = {without_compile_wrapper(key): key for key in named}
        match = match_prefix(ours, theirs, source, added=prefix, exact=True, optional=ties)
        # safetensors holds a tied tensor under one of its keys.
        stored = {name: [n for n in map(match.rename, (name, *ties.get(name, ()))) if n in theirs] for name in ours}
        missing = match.missing + [name for name in ties if not stored[name]]
        if not match.extra and (not missing or (not _is_strict(model) and any(stored.values()))):
            names = {ours[name]: match.rename(name) for name in ours if stored[name]}
            return {**named, **{names[ours[name]]: named[theirs[k[0]]] for name, k in stored.items() if k}}, names
        misfits.append((missing, match.extra))
    missing, extra = min(misfits, key=lambda faults: sum(map(len, faults)))
    faults = [f"it lacks {listing(missing)}"] * bool(missing) + [f"the model has no {listing(extra)}"] * bool(extra)
    raise CheckpointError(
        f"{source} belongs to another architecture: {'; '.join(faults)}. Build the model that was saved, "
        "or load a part of it (such as the backbone alone) by passing that submodule or a prefix."
    )


def _converted(module: nn.Module, state: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The weights as the library of the model, or of each network inside it, would rename them on loading."""
    if convert := library_function(type(module), "convert_weights"):
        yield convert(module, state)
    else:
        for child in module.children():
            yield from _converted(child, state)


def _ties(state: Mapping[str, Any]) -> dict[str, list[str]]:
    """For each key whose tensor the model holds more than once, all the keys of that tensor."""
    keys: dict[Tensor, list[str]] = {}
    for key, value in state.items():
        if isinstance(value, Tensor):
            keys.setdefault(value, []).append(without_compile_wrapper(key))
    return {key: shared for shared in keys.values() if len(shared) > 1 for key in shared}
