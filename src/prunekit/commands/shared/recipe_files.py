"""Reading a recipe, with a clear error for YAML that is malformed or would be misread."""

from dataclasses import dataclass
from typing import Any

import yaml

from prunekit.commands import recipes
from prunekit.errors import ConfigError
from prunekit.utils.files import file_name, filesystem, is_file, local_path, read_bytes

MAX_RECIPE_BYTES = 1 << 20
MAX_RECIPE_VALUES = 100_000


@dataclass
class Recipe:
    """A recipe's content, and the `source` to hand to jsonargparse: its path, or its text."""

    content: dict[str, Any]
    source: str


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
