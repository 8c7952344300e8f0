"""The arguments that were saved with weights: building a model from them, or checking a built one against them."""

import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from torch import nn

from prunekit.checkpoint.plan import stored_plan
from prunekit.checkpoint.reading import FOLDER_CONFIG, read_config
from prunekit.checkpoint.resizing import resizing_on_load
from prunekit.errors import CheckpointError, PrunekitError, warn
from prunekit.utils.failures import raise_machine_failure
from prunekit.utils.files import PathLike, is_file, is_folder, join
from prunekit.utils.libraries import library_function
from prunekit.utils.names import listing
from prunekit.utils.nested import addressed
from prunekit.utils.torch_compat import CLI_CLASS_PATH, CLI_INSTANTIATOR

M = TypeVar("M", bound=nn.Module)

_ADVICE = "Build the dense model yourself, and pass that to load_pruned in place of its class."


def build_model(model_class: type[M], checkpoint: Mapping[str, Any], path: PathLike) -> M:
    """Call `model_class` with the saved arguments. They stay plain data: a class that they name is never imported."""
    if is_folder(path) and not is_file(path):
        return _from_folder(model_class, path)
    saved = checkpoint.get("hyper_parameters") or {}
    if not isinstance(saved, Mapping):
        raise CheckpointError(f"The hyperparameters in {path} are a {type(saved).__name__}, not a dict. {_ADVICE}")
    arguments = {name: value for name, value in saved.items() if name not in (CLI_INSTANTIATOR, CLI_CLASS_PATH)}
    # `save_hyperparameters(config)` stores the content of that one argument.
    if (single := checkpoint.get("hparams_name")) in _named_parameters(model_class):
        arguments = {single: arguments}
    model = _construct(model_class, arguments, path)
    if not saved and "pytorch-lightning_version" not in checkpoint and (names := _named_parameters(model_class)):
        warn(
            f"{path} holds no hyperparameters, so {model_class.__name__} has its defaults for {listing(names)}. "
            "If it was trained with others, build the model yourself and pass that to load_pruned."
        )
    if configure := getattr(model, "configure_model", None):
        configure()
    if "pytorch-lightning_version" in checkpoint and (hook := getattr(model, "on_load_checkpoint", None)):
        with resizing_on_load(stored_plan(checkpoint, str(path))):
            hook(checkpoint)
    return model


def check_config(model: nn.Module, path: PathLike) -> bool:
    """Raise if a folder's config describes another model. Returns whether it describes this one in full."""
    parts = list(library_parts(model, "settings"))
    config = read_config(path) if len(parts) == 1 else None
    if config is None:
        return False
    part, settings = parts[0]
    saved, own = json.loads(json.dumps(settings(part, config), default=str))  # tuples become lists on both sides
    for name in sorted(saved.keys() & own.keys()):
        if saved[name] is not None and saved[name] != own[name]:
            raise CheckpointError(
                f"{path} belongs to another architecture: its {FOLDER_CONFIG} has {name}={saved[name]!r}, and this "
                f"model has {own[name]!r}. Build the model with the folder's settings."
            )
    return bool(saved) and saved.keys() == own.keys()


def library_parts(model: nn.Module, name: str) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
    """The outermost modules whose library's integration has the function `name`, each with that function."""
    if function := library_function(type(model), name):
        yield model, function
    else:
        for child in model.children():
            yield from library_parts(child, name)


def _from_folder(model_class: type[M], folder: PathLike) -> M:
    if (config := read_config(folder)) is None:
        raise CheckpointError(f"{folder} has no {FOLDER_CONFIG} to build {model_class.__name__} from. {_ADVICE}")
    file = join(folder, FOLDER_CONFIG)
    if build := library_function(model_class, "build"):
        return _explaining_failure(lambda: build(model_class, config), model_class, file)
    if config.keys() - _accepted(model_class, config).keys():
        raise CheckpointError(f"{file} does not hold the arguments of {model_class.__name__}. {_ADVICE}")
    return _construct(model_class, config, file).eval()


def _construct(model_class: type[M], arguments: Mapping[str, Any], source: PathLike) -> M:
    arguments = _accepted(model_class, arguments)
    # LightningCLI stores an argument that is an object as the path of its class.
    if classes := [at[0] for at, _ in addressed(arguments, str) if at[-1] == "class_path"]:
        raise CheckpointError(f"The argument {classes[0]!r} in {source} names a class to import and build. {_ADVICE}")
    return _explaining_failure(lambda: model_class(**arguments), model_class, source)


def _explaining_failure(build: Callable[[], M], model_class: type, source: PathLike) -> M:
    try:
        return build()
    except PrunekitError:
        raise
    except Exception as error:
        raise_machine_failure(error)
        raise CheckpointError(
            f"{model_class.__name__} cannot be built from the arguments saved in {source} "
            f"({type(error).__name__}: {error}). {_ADVICE}"
        ) from error


def _accepted(model_class: type, arguments: Mapping[str, Any]) -> dict[str, Any]:
    takes_any = any(each.kind is each.VAR_KEYWORD for each in _parameters(model_class))
    return {name: value for name, value in arguments.items() if takes_any or name in _named_parameters(model_class)}


def _parameters(model_class: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(model_class.__init__).parameters.values())[1:]


def _named_parameters(model_class: type) -> list[str]:
    return [each.name for each in _parameters(model_class) if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
