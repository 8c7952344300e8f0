"""What the command line and its recipes say, as one ordered list of keys and values.

jsonargparse does the parsing. This list answers what must be known before its parser can be made: which Lightning
package the classes belong to, and which checkpoint supplies the classes that nobody names.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import yaml

from prunekit.commands.shared.classes import PACKAGES, package_of
from prunekit.commands.shared.recipe_files import read_recipe
from prunekit.utils.files import is_file

# The keys that take a class's name in place of a `class_path` entry.
CLASS_KEYS = ("model", "data", "trainer.callbacks")


class Setting(NamedTuple):
    """One value, under its dotted key without `init_args`. The items of a list share the list's key."""

    key: str
    value: Any
    appends: bool = False


@dataclass
class Arguments:
    """`argv` is for jsonargparse. Each recipe in it has been checked, and is in a form that jsonargparse reads."""

    argv: list[str]
    settings: list[Setting]

    @classmethod
    def read(cls, argv: Sequence[str]) -> "Arguments":
        arguments = cls(list(argv), [])
        for place, word in enumerate(argv):
            option, joined, attached = word.partition("=")
            if option != "-c" and not option.startswith("--"):
                continue
            follows = place + 1 < len(argv) and not argv[place + 1].startswith("--")
            value = attached if joined else argv[place + 1] if follows else None
            if option in ("-c", "--config") and value is not None:
                recipe = read_recipe(value)
                arguments.argv[place + (not joined)] = f"--config={recipe.source}" if joined else recipe.source
                arguments.settings += [Setting("config", value), *_flattened("", recipe.content)]
            else:
                arguments.settings += _flattened(option.removeprefix("--"), _typed(value))
        return arguments

    def last(self, key: str) -> str | None:
        """The value of `key` that overrides the others, as text."""
        values = [setting.value for setting in self.settings if setting.key == key]
        return None if not values or values[-1] is None else str(values[-1])

    def only_extends(self, key: str) -> bool:
        """Whether `key` is added to, as by `--key+ ITEM` or `--key.NAME VALUE`, and never given as a whole."""
        return all(setting.appends for setting in self.settings if setting.key == key)

    @property
    def asks_for_help(self) -> bool:
        return "-h" in self.argv or any(key.rpartition(".")[2] in ("help", "print_config") for key, *_ in self.settings)

    @property
    def package(self) -> str:
        """The Lightning package whose CLI accepts the classes that are named."""
        paths = [self.last("model.class_path"), self.last("data.class_path")]
        paths += [value for key, value, _ in self.settings if key.endswith("class_path")]
        starts = tuple(f"{package}." for package in PACKAGES)
        return package_of([*paths, *(value for _, value, _ in self.settings if str(value).startswith(starts))])


def _typed(word: str | None) -> Any:
    if word and word.startswith(("{", "[")):
        with suppress(yaml.YAMLError, ValueError, RecursionError):
            return yaml.safe_load(word)
    return None if word == "null" else word


def _flattened(spelling: str, value: Any) -> Iterator[Setting]:
    key = ".".join(part for part in spelling.removesuffix("+").split(".") if part not in ("", "init_args"))
    if key in CLASS_KEYS and isinstance(value, str):
        is_included = value.endswith((".yaml", ".yml")) and is_file(value)
        value = read_recipe(value).content if is_included else {"class_path": value}
    if not spelling.endswith("init_args"):
        yield Setting(key, value, spelling.endswith("+"))
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, Mapping):
            for name in sorted(item, key=lambda name: name != "class_path"):
                yield from _flattened(f"{key}.{name}", item[name])
        elif key in CLASS_KEYS and isinstance(item, str):
            yield Setting(f"{key}.class_path", item)
