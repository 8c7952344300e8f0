"""Reading the command line and its recipes ahead of LightningCLI, for what must be settled before it parses."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from prunekit.commands import recipes
from prunekit.commands.shared.classes import PACKAGES, class_paths_in, package_of, search_working_folder
from prunekit.commands.shared.stored_options import options_from_checkpoint
from prunekit.data.text import read_text
from prunekit.errors import ConfigError

MAX_RECIPE_BYTES = 1 << 20
MAX_RECIPE_VALUES = 100_000


@dataclass
class Arguments:
    """`argv` for LightningCLI, and the Lightning package whose CLI accepts the classes in it."""

    argv: list[str]
    package: str


def prepare(command: str, argv: Sequence[str]) -> Arguments:
    """A ready task's checkpoint supplies what the recipes and options leave open; they override it."""
    search_working_folder()
    configs, words = [], [part for word in argv for part in (word.split("=", 1) if word.startswith("-") else [word])]
    passed = list(argv)
    for place, word in enumerate(argv):
        option, joined, value = word.partition("=")
        if option in ("-c", "--config") and (joined or place + 1 < len(argv)):
            config, source = _recipe(value if joined else argv[place + 1])
            configs.append(config)
            passed[place + (not joined)] = f"--config={source}" if joined else source
    named = _named(configs, argv)
    if {"-h", "--help", "--print_config"}.isdisjoint(words) and not any(word.endswith(".help") for word in words):
        if command == "fit" and named.ckpt_path and not configs:
            raise ConfigError(
                "To resume, give the run's recipe too: -c config.yaml, from its log folder. "
                "To start a new run from these weights, pass them as --model.checkpoint."
            )
        # Last, so that the `ckpt_path: null` of a saved configuration does not undo it.
        passed = [
            *options_from_checkpoint(named),
            *passed,
            *([f"--ckpt_path={named.ckpt_path}"] if named.ckpt_path else []),
        ]
    paths = [named.model, named.data, *(path for config in configs for path in class_paths_in(config))]
    paths += [word for word in words if word.startswith(tuple(f"{package}." for package in PACKAGES))]
    return Arguments(passed, package_of(paths))


def _recipe(name: str) -> tuple[dict[str, Any], str]:
    """A recipe's content, and what to hand to LightningCLI, which reads only UTF-8 files: its path, or its text."""
    path = Path(name).expanduser()
    if not path.is_file():
        known = recipes.find(path.name)
        advice = f"`prunekit recipes {known}` copies it out." if known else "`prunekit recipes` lists the bundled ones."
        raise ConfigError(f"There is no recipe file at {name}. {advice}")
    text = read_text(path, MAX_RECIPE_BYTES)
    try:
        _check_keys(yaml.compose(text, yaml.SafeLoader), name)
        config = yaml.safe_load(text)
    except ConfigError:  # a ValueError too, but already worded
        raise
    except RecursionError as error:
        raise ConfigError(f"{name} is nested too deeply to be a recipe.") from error
    except (yaml.YAMLError, ValueError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        where = f", line {mark.line + 1}," if mark else ""
        advice = " Indent with spaces, not tabs." if "\\t" in str(problem) else ""
        raise ConfigError(f"{name}{where} is not valid YAML: {problem}.{advice}") from error
    if not isinstance(config, dict):
        raise ConfigError(f"{name} is not a recipe: it needs keys such as model, data and trainer.")
    return config, str(path) if text.isascii() and path.read_bytes() == text.encode() else text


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
                    continue
                if key.value in seen:
                    raise ConfigError(f"{name}, line {key.start_mark.line + 1}, repeats {key.value!r}. Merge the two.")
                seen.add(key.value)
                nodes.append(value)


def _named(configs: Sequence[Mapping[str, Any]], argv: Sequence[str]) -> argparse.Namespace:
    """The last model class, data class, `ckpt_path`, starting checkpoint and `weights_only` that the user gave."""
    spellings = {
        "model": ("model", "model.class_path"),
        "data": ("data", "data.class_path"),
        "ckpt_path": ("ckpt_path",),
        "checkpoint": ("model.checkpoint", "model.init_args.checkpoint"),
    }
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name, keys in spellings.items():
        given = [value for config in configs for key in keys if isinstance(value := _at(config, key), str)]
        parser.add_argument(*(f"--{key}" for key in keys), dest=name, nargs="?", default=given[-1] if given else None)
    stated = [config["weights_only"] for config in configs if "weights_only" in config]
    parser.add_argument("--weights_only", nargs="?", default=stated[-1] if stated else True)
    named = parser.parse_known_args(argv)[0]
    named.is_trusted = str(named.weights_only).lower() == "false"
    for name, value in vars(named).items():
        if value == "null":
            setattr(named, name, None)
        elif name in ("model", "data") and value and value.endswith((".yaml", ".yml")) and Path(value).is_file():
            setattr(named, name, _recipe(value)[0].get("class_path", value))
    return named


def _at(config: Any, key: str) -> Any:
    if not isinstance(config, Mapping) or key in config:
        return config[key] if isinstance(config, Mapping) else None
    first, _, rest = key.partition(".")
    return _at(config.get(first), rest) if rest else None
