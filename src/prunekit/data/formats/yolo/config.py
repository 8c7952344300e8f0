"""What a YOLO data set says about itself: data.yaml, or Darknet's obj.data and its file of names."""

import os
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from prunekit.data.catalog import first_few
from prunekit.data.listing import Listing
from prunekit.data.names import name_key, normalize_name, split_of_folders
from prunekit.data.text import read_bytes, read_lines, read_text
from prunekit.errors import DataError

CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
MAX_CONFIG_BYTES = 16 << 20
MAX_CLASSES = 100_000

_USUAL_NAMES = ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml", "obj.data")
_NAMES_FILE = re.compile(r"(?i)(.*/)?(classes\.txt|[^/]*\.names|_darknet\.labels)")
_NULLS = ("", "~", "null", "Null", "NULL", "None")


@dataclass
class YoloConfig:
    """`splits` has each split's folders and lists as written, and `keypoints` the values after a pose row's box."""

    file: Path
    path: str = ""
    splits: dict[str, list[str]] = field(default_factory=dict)
    names: list[str] | None = None
    class_count: int | None = None
    keypoints: int = 0


class _TextLoader(yaml.BaseLoader):
    """Keeps every value as typed, so that `no`, `on` and `007` are class names, and refuses a repeated key."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} stands twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def find_config(listing: Listing, only: str | None = None) -> YoloConfig | None:
    """The file that describes the data set, among whatever other YAML files the folder has."""
    files = [only] if only else [file for file in listing.ending(*CONFIG_SUFFIXES) if _is_config(listing.root / file)]
    if not files:
        return None
    ranks = {
        file: (file.count("/"), PurePosixPath(file).name.lower() not in _USUAL_NAMES, file.endswith(".data"))
        for file in files
    }
    best = [file for file in files if ranks[file] == min(ranks.values())]
    if len(best) > 1:
        raise DataError(f"{listing.root} has several YOLO data sets: {first_few(best)}. Name one of these files.")
    return _parse(listing.root / best[0])


def _is_config(path: Path) -> bool:
    """Judged before parsing, so that a broken data.yaml is named and another program's broken file is not."""
    if path.name.lower() in _USUAL_NAMES:
        return True
    try:
        text = read_text(path, MAX_CONFIG_BYTES)
    except DataError:
        return False
    return all(re.search(rf"(?mi)^\W*({keys})\W*[:=]", text) for keys in ("names|nc", "train|val|valid|test"))


def _load(file: Path) -> Any:
    if file.suffix.lower() == ".data":
        pairs = (line.partition("=") for _, line in read_lines(file, MAX_CONFIG_BYTES))
        return {"nc" if key.strip() == "classes" else key: value for key, _, value in pairs}
    content = read_bytes(file, MAX_CONFIG_BYTES)
    try:
        return yaml.load(content, _TextLoader)
    except RecursionError as error:
        raise DataError(f"{file} is nested too deeply to describe a data set.") from error
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        advice = "Indent with spaces, not tabs" if "\\t" in str(error.problem) else "Mend that line"
        advice = "Write paths with / in place of \\" if "escape" in str(error.problem) else advice
        if "\N{NO-BREAK SPACE}".encode() in content:
            advice = "Replace the file's no-break spaces with plain ones"
        raise DataError(f"{file}{where} is not valid YAML: {error.problem}. {advice}.") from error
    except yaml.YAMLError as error:
        raise DataError(f"{file} is not YAML text ({str(error).splitlines()[0]}). Save it as UTF-8.") from error


def _parse(file: Path) -> YoloConfig | None:
    content = _load(file)
    if not isinstance(content, dict):
        raise DataError(f"{file} needs lines such as `train: images/train` and `names: [cat, dog]`.")
    content = {name_key(key): value for key, value in content.items() if value not in _NULLS}
    config = YoloConfig(file, _text(content.get("path", ""), file, "path"))
    for key, value in content.items():
        if split := key.isalpha() and split_of_folders([key]):
            entries = [_text(entry, file, key) for entry in (value if isinstance(value, list) else [value])]
            if entries := [entry for entry in entries if entry not in _NULLS]:
                config.splits.setdefault(split, []).extend(entries)
    if "nc" in content:
        config.class_count = _count(content["nc"], file, "nc")
    if "names" in content:
        config.names = _names(content["names"], file)
    if config.names and config.class_count not in (None, len(config.names)):
        raise DataError(
            f"{file} says nc: {config.class_count}, but has {len(config.names)} names. Correct one of them."
        )
    if shape := content.get("kpt_shape"):
        if not isinstance(shape, list) or len(shape) != 2:
            raise DataError(f"{file}: kpt_shape must be two numbers, such as [17, 3].")
        config.keypoints = _count(shape[0], file, "kpt_shape") * _count(shape[1], file, "kpt_shape")
    return config if config.splits or config.names or config.class_count else None


def _text(value: Any, file: Path, key: str) -> str:
    if not isinstance(value, str):
        raise DataError(f"{file}: {key!r} holds a {type(value).__name__} where a text belongs. Put it in quotes.")
    return value.strip()


def _count(value: Any, file: Path, key: str) -> int:
    found = re.fullmatch(r"(\d{1,9})(\.0*)?", text := _text(value, file, key))
    if not found or int(found[1]) > MAX_CLASSES:
        raise DataError(f"{file}, {key!r}: {text!r:.40} is not a whole number from 0 to the limit of {MAX_CLASSES:,}.")
    return int(found[1])


def _names(value: Any, file: Path) -> list[str] | None:
    if isinstance(value, str):
        # Darknet writes the path from its own folder: `data/obj.names`.
        for path in (file.parent / value.strip(), file.parent / re.split(r"[/\\]", value.strip())[-1]):
            if os.path.isfile(path):
                return _read_names(path)
        if file.suffix.lower() == ".data":
            return None
        raise DataError(f"{file}: names is neither a list nor a file: {value!r:.60}. Write `names: [cat, dog]`.")
    if isinstance(value, list) and value and all(isinstance(item, dict) and len(item) == 1 for item in value):
        pairs = [next(iter(item.items())) for item in value]  # `- 0: cat`
    else:
        pairs = list(value.items()) if isinstance(value, dict) else [(str(i), name) for i, name in enumerate(value)]
    numbered = sorted((_count(key, file, "names"), normalize_name(_text(name, file, "names"))) for key, name in pairs)
    for position, (number, name) in enumerate(numbered):
        if number != position or not name:
            raise DataError(f"{file}: class {position} has no name, or several. Number the names from 0, without gaps.")
    return [name for _, name in numbered] or None


def is_names_file(file: str) -> bool:
    return bool(_NAMES_FILE.fullmatch(file))


def _read_names(path: Path) -> list[str]:
    # Not `read_lines`: `#` can be a class.
    names = (normalize_name(line.strip("\x1a\0")) for line in read_text(path, MAX_CONFIG_BYTES).splitlines())
    return [name for name in names if name]


def class_names(config: YoloConfig | None, files: list[Path], warnings: list[str]) -> list[str] | None:
    """The classes, by number, that `config` or else the `files` of names state. None where nothing does."""
    lists = {file: own for file in files if (own := _read_names(file))}
    # labelImg adds to its list as it goes, so each folder's may be the start of another's.
    source = max(lists, key=lambda file: len(lists[file]), default=None)
    names = lists[source] if source else []
    if config and config.names:
        source, names = config.file, config.names
    if not names:
        return [str(number) for number in range(config.class_count)] if config and config.class_count else None
    keys = [name_key(name) for name in names]
    if others := [file for file, own in lists.items() if [name_key(name) for name in own] != keys[: len(own)]]:
        if not (config and config.names):
            raise DataError(f"{source} and {others[0]} number the classes differently. Make them agree.")
        warnings.append(f"{first_few(others)} names the classes otherwise than {config.file.name}, which is followed.")
    if config and config.class_count not in (None, len(names)):
        raise DataError(f"{config.file} counts {config.class_count} classes, but {source} names {len(names)}.")
    uses = Counter(names)
    if repeated := [name for name in uses if uses[name] > 1]:
        warnings.append(f"Several classes are called {first_few(repeated)}: each has its number added to its name.")
    return [f"{name} ({number})" if uses[name] > 1 else name for number, name in enumerate(names)]
