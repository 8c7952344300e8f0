"""The model and the data that a ready task's checkpoint describes.

A checkpoint is data. Its class is looked up among prunekit's own, and its options go straight to that class's
constructor. They never reach jsonargparse, which would import and build whatever a string or a dict in them spells.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from prunekit.checkpoint import read_checkpoint
from prunekit.commands.shared.arguments import Arguments
from prunekit.commands.shared.classes import find_class, is_subclass, options_parser, ready_classes
from prunekit.data.base import ReadyDataModule
from prunekit.errors import CheckpointError, ConfigError, PrunekitError
from prunekit.tasks.base import STARTING_POINTS, TASK_ENTRY, ReadyTask
from prunekit.tasks.networks import without_first_weights

# `ckpt_path` values that Lightning resolves by itself.
SYMBOLIC_PATHS = ("last", "hpc")
_ARCHITECTURE = ("model", "num_classes", "model_args", "frozen_batch_norm")
_MOST_VALUES = 100_000
_WITHOUT_TEXT = (bool, int, float, list, tuple, dict, type(None))


@dataclass
class Stored:
    """One of prunekit's own classes, with the options that the checkpoint `source` holds for it."""

    cls: type
    options: dict[str, Any]
    source: str

    @property
    def class_path(self) -> str:
        return f"{self.cls.__module__}.{self.cls.__name__}"

    def forget(self, name: str) -> None:
        self.options.pop(name, None)

    def merged(self, given: Mapping[str, Any], extended: set[str]) -> dict[str, Any]:
        """The stored options in place of the `given` defaults, and ahead of the user's additions to `extended`."""
        merged = {**given, **self.options}
        for name in extended & self.options.keys():
            stored, added = self.options[name], given[name]
            if isinstance(stored, dict) and isinstance(added, dict):
                merged[name] = {**stored, **added}
            else:
                merged[name] = [*stored, *added] if isinstance(stored, list) and isinstance(added, list) else added
        return merged

    def build(self, options: Mapping[str, Any]) -> Any:
        try:
            return self.cls(**options)
        except PrunekitError:
            raise
        except (TypeError, ValueError, AttributeError, LookupError) as error:
            raise CheckpointError(
                f"{self.cls.__name__} cannot be built from the options in {self.source} ({error}). "
                "Give them in a recipe, with -c."
            ) from error


def stored_sections(arguments: Arguments) -> dict[str, Stored]:
    """What the checkpoint supplies for the sections `model` and `data`."""
    model, resumed = arguments.last("model.class_path"), arguments.last("ckpt_path")
    path = arguments.last("model.checkpoint") if resumed in (None, *SYMBOLIC_PATHS) else resumed
    if not path or (model and "." in model and not is_subclass(model, ReadyTask)):
        if not model:
            raise ConfigError(
                "No model is named. Give a recipe with -c (`prunekit recipes` lists some), or --ckpt_path FILE."
            )
        return {}
    is_trusted = path == resumed and str(arguments.last("weights_only")).lower() == "false"
    checkpoint = read_checkpoint(path, weights_only=not is_trusted)
    entry, sections = _mapping(checkpoint, TASK_ENTRY, path), {}
    task = _ready_class(entry.get("model"), ReadyTask)
    if task and (not model or model == task.__name__ or find_class(model) is task):
        options = _mapping(checkpoint, "hyper_parameters", path)
        if path != resumed:
            options = {name: options[name] for name in _ARCHITECTURE if name in options}
        sections["model"] = _checked(Stored(task, options, path), is_trusted=is_trusted)
    elif not model:
        raise CheckpointError(
            f"{path} does not say how to build its model. Add its recipe: -c config.yaml, from the log folder."
        )
    if not arguments.last("data.class_path") and (data := _ready_class(entry.get("data"), ReadyDataModule)):
        options = _mapping(checkpoint, "datamodule_hyper_parameters", path)
        sections["data"] = _checked(Stored(data, options, path), is_trusted=is_trusted)
    return sections


def is_safe_in_recipe(value: Any) -> bool:
    """Whether a stored option may go into a saved recipe, which will be parsed. Text in a free-form dict may not."""
    return not isinstance(value, dict) or all(type(item) in _WITHOUT_TEXT for item in _values_in(value))


def _ready_class(class_path: object, base: type) -> type | None:
    """Only the last name is used, as a key: nothing that the path names is imported."""
    if not isinstance(class_path, str) or not class_path.startswith("prunekit."):
        return None
    cls = ready_classes().get(class_path.rpartition(".")[2])
    return cls if cls and issubclass(cls, base) else None


def _mapping(checkpoint: Mapping[str, Any], key: str, source: str) -> dict[str, Any]:
    entry = checkpoint.get(key)
    if not isinstance(entry, Mapping | None):
        raise CheckpointError(f"{source} is damaged: its {key} is a {type(entry).__name__}, not a dict.")
    return dict(entry or {})


def _checked(stored: Stored, *, is_trusted: bool) -> Stored:
    """Refuse what prunekit never stores: an option of another name, or a value that is not plain data."""
    known = set(options_parser(stored.cls)[1]) - set(STARTING_POINTS)
    if unknown := [name for name in stored.options if name not in known]:
        raise CheckpointError(
            f"{stored.source} holds the option {unknown[0]!r:.80}, which a {stored.cls.__name__} does not take from a "
            "checkpoint. If a newer prunekit wrote it, upgrade."
        )
    if not is_trusted:
        _check_plain_data(stored)
    if "model_args" in stored.options:
        stored.options["model_args"] = without_first_weights(_mapping(stored.options, "model_args", stored.source))
    return stored


def _check_plain_data(stored: Stored) -> None:
    for count, value in enumerate(_values_in(stored.options)):
        if count > _MOST_VALUES:
            raise CheckpointError(f"{stored.source} is damaged: its options hold over {_MOST_VALUES:,} values.")
        if type(value) not in (str, *_WITHOUT_TEXT) or (isinstance(value, dict) and "class_path" in value):
            raise CheckpointError(
                f"The options in {stored.source} name a class or an object to build, which only a recipe may do."
            )


def _values_in(value: Any) -> Iterator[Any]:
    """`value` and all that is in it. Without recursion, since a file's containers may be deep or circular."""
    waiting = [value]
    while waiting:
        yield (value := waiting.pop())
        if isinstance(value, list | tuple | dict):
            waiting += value.values() if isinstance(value, dict) else value
