"""What the command line and its recipes say, as one ordered list of keys and values.

jsonargparse does the parsing. This list answers what must be known before its parser can be made: which Lightning
package the classes belong to, and which checkpoint supplies the classes that nobody names.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import yaml

from prunekit.checkpoint.reading import FOLDER_WEIGHTS
from prunekit.commands import recipes
from prunekit.commands.shared.classes import PACKAGES, package_of
from prunekit.errors import ConfigError
from prunekit.utils.files import file_name, filesystem, is_file, is_same_file, join, local_path, read_bytes

# The keys that take a class's name in place of a `class_path` entry.
CLASS_KEYS = ("model", "data", "trainer.callbacks")
MAX_RECIPE_BYTES = 1 << 20
MAX_RECIPE_VALUES = 100_000


@dataclass
class Recipe:
    """A recipe's content, and the `source` to hand to jsonargparse: its path, or its text."""

    content: dict[str, Any]
    source: str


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
        for position, word in enumerate(argv):
            option, joined, attached = word.partition("=")
            if option != "-c" and not option.startswith("--"):
                continue
            follows = position + 1 < len(argv) and not argv[position + 1].startswith("--")
            value = attached if joined else argv[position + 1] if follows else None
            if option in ("-c", "--config") and value is not None:
                recipe = read_recipe(value)
                arguments.argv[position + (not joined)] = f"--config={recipe.source}" if joined else recipe.source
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

    def inputs(self) -> list[str]:
        """Every value that may name a file to read. Which of them do is up to the classes that get them."""
        values = [value for key, value, _ in self.settings if key not in ("output", "draw")]
        items = [item for value in values for item in (value if isinstance(value, list) else [value])]
        return [item for item in items if isinstance(item, str)]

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


def check_not_an_input(output: str, inputs: Iterable[str], advice: str = "Choose another --output.") -> None:
    """Refuse to write over a file that the command reads: one of `inputs`, or the weights in a model's folder."""
    if not is_file(output):
        return
    for name in inputs:
        if "\0" in name or _protocol(name) != _protocol(output):
            continue
        if any(is_same_file(output, path) for path in (name, *(join(name, weights) for weights in FOLDER_WEIGHTS))):
            raise ConfigError(f"Writing {output} would replace a file that this command reads. {advice}")


def _protocol(path: str) -> str:
    return path.partition("://")[0] if "://" in path else "file"


def _typed(word: str | None) -> Any:
    if word and word.startswith(("{", "[")):
        with suppress(yaml.YAMLError, ValueError, RecursionError):
            return yaml.safe_load(word)
    return None if word == "null" else word


def _flattened(spelling: str, value: Any) -> Iterator[Setting]:
    key = ".".join(part for part in spelling.removesuffix("+").split(".") if part not in ("", "init_args"))
    if key in CLASS_KEYS and isinstance(value, str):
        is_included = value.endswith((".yaml", ".yml")) and is_file(value)
        if is_included:
            yield Setting("included", value)
        value = read_recipe(value).content if is_included else {"class_path": value}
    if not spelling.endswith("init_args"):
        yield Setting(key, value, spelling.endswith("+"))
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, Mapping):
            for name in sorted(item, key=lambda name: name != "class_path"):
                yield from _flattened(f"{key}.{name}", item[name])
        elif key in CLASS_KEYS and isinstance(item, str):
            yield Setting(f"{key}.class_path", item)


def read_recipe(name: str) -> Recipe:
    if not is_file(name):
        known = recipes.find(file_name(name).name)
        advice = f"`prunekit recipes {known}` copies it out." if known else "`prunekit recipes` lists the bundled ones."
        raise ConfigError(f"There is no recipe file at {name}. {advice}")
    system, inner = filesystem(name)
    if system.size(inner) > MAX_RECIPE_BYTES:
        raise ConfigError(f"{name} is over {MAX_RECIPE_BYTES >> 20} MiB, so it is no recipe. Give a YAML file.")
    data = read_bytes(name)
    try:
        tree = yaml.compose(data, yaml.SafeLoader)
        _check_keys(tree, name)
        content = yaml.safe_load(data)
    except ConfigError:  # a ValueError too, but already worded
        raise
    except RecursionError as error:
        raise ConfigError(f"{name} is nested too deeply to be a recipe.") from error
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{name} is not utf-8 text (at position {error.position}). Save it as UTF-8.") from error
    except (yaml.YAMLError, ValueError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        where = f", line {mark.line + 1}," if mark else ""
        advice = " Indent with spaces, not tabs." if "\\t" in str(problem) else ""
        if mark and "\N{NO-BREAK SPACE}" in (mark.buffer or ""):
            advice += " It holds no-break spaces, as text from a web page does: replace them with plain ones."
        raise ConfigError(f"{name}{where} is not valid YAML: {problem}.{advice}") from error
    if tree is None or not isinstance(content, dict):
        raise ConfigError(f"{name} is not a recipe: it needs keys such as model, data and trainer.")
    # jsonargparse opens a path in the locale's encoding, but needs it to find the files that the recipe includes.
    path = local_path(name)
    return Recipe(content, str(path) if path and data.isascii() else yaml.serialize(tree))


def _check_keys(top: yaml.Node | None, name: str) -> None:
    """YAML keeps the last of two equal keys without a word, which would drop a whole `callbacks:` list."""
    nodes = [top]
    for node in nodes:
        if len(nodes) > MAX_RECIPE_VALUES:
            raise ConfigError(f"{name} expands to over {MAX_RECIPE_VALUES:,} values. Check its anchors.")
        if isinstance(node, yaml.SequenceNode):
            nodes += node.value
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise ConfigError(f"{name}, line {key.start_mark.line + 1}, has a key that is not a name.")
                if key.value in seen:
                    raise ConfigError(f"{name}, line {key.start_mark.line + 1}, repeats {key.value!r}. Merge the two.")
                seen.add(key.value)
                nodes.append(value)
