"""A list of images as rows of cells, whatever separates them, and the image that a cell names."""

import csv
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from prunekit.data.listing import IMAGE_SUFFIXES, image_stem
from prunekit.data.names import name_key, split_of_folders
from prunekit.data.text import MAX_LIST_BYTES, read_json, read_lines
from prunekit.errors import DataError

TABLE_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list", ".json", ".jsonl")

_NAME_FIRST = re.compile(rf"(?i)\"?(.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))\"?(?:\s+(.*))?")

Line = tuple[int, str]
Row = tuple[int, list[str]]


def _parts(name: str) -> list[str]:
    *folders, base = name_key(name).replace("\\", "/").split("/")
    return [*(folder for folder in folders if folder not in ("", ".")), image_stem(base.removesuffix(".xml"))]


class ImageIndex:
    """Images by every ending of their paths, with or without the extension: `1`, `cat/1`, `train/cat/1.jpg`."""

    def __init__(self, images: Sequence[str]) -> None:
        self.images = images

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for image in self.images:
            parts = _parts(image)
            for first in range(len(parts)):
                index.setdefault("/".join(parts[first:]), []).append(image)
        return index

    @cached_property
    def _folders(self) -> set[str]:
        return {name_key(folder) for folder in {image.split("/")[-2] for image in self.images if "/" in image}}

    def matches(self, name: str) -> list[str]:
        """Folders from another machine are dropped, but not one of these: a missing `cat/1` is not `dog/1`."""
        parts = _parts(name)
        for first, part in enumerate(parts):
            if found := self._by_ending.get("/".join(parts[first:])):
                return found
            if first == len(parts) - 2 and part in self._folders:
                break
        return []

    def best_matches(self, name: str, list_file: str, split: str | None) -> list[str]:
        """`matches`, narrowed to the list's own folder, to its split, and to the name's exact spelling."""
        found, folder = self.matches(name), list_file[: list_file.rfind("/") + 1]
        for fits in (
            lambda image: image == folder + name,
            lambda image: image.startswith(folder),
            lambda image: split is not None and split_of_folders(image.split("/")[:-1]) == split,
            lambda image: image.endswith(name),
        ):
            if len(found) > 1:
                found = list(filter(fits, found)) or found
        return found


@dataclass
class Table:
    """Each row has its line's number. `column` is the one that names images; `start` is the first row that does."""

    rows: list[Row]
    column: int
    start: int


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?", cell))


def read_table(path: Path, index: ImageIndex, probe: int) -> Table | None:
    """None where none of the first `probe` rows names an image."""
    if path.suffix.lower() in (".json", ".jsonl"):
        rows = list(enumerate(_json_rows(path), 1))
    else:
        lines = read_lines(path)
        rows = list(_best_splitter(lines[:probe], index)(lines))
    found, column = _image_column(rows[:probe], index)
    if not found:
        return None
    return Table(rows, column, next(i for i, (_, cells) in enumerate(rows) if _names_image(cells, column, index)))


def _names_image(cells: list[str], column: int, index: ImageIndex) -> bool:
    return column < len(cells) and bool(index.matches(cells[column]))


def _image_column(rows: list[Row], index: ImageIndex) -> tuple[int, int]:
    """How many different images the best column names, and that column. A file name counts above a bare number."""
    ranks = []
    for column in range(min(max((len(cells) for _, cells in rows), default=1), 16)):
        names = {cells[column] for _, cells in rows if _names_image(cells, column, index)}
        ranks.append((any(not is_number(name) for name in names), len(names), -column))
    _, found, column = max(ranks, default=(False, 0, 0))
    return found, -column


def _best_splitter(lines: list[Line], index: ImageIndex) -> Callable[[list[Line]], Iterator[Row]]:
    """The first way to cut the lines that gives several cells, one of them an image; or else the most images."""
    splitters: list[Callable[[list[Line]], Iterator[Row]]] = [partial(_delimited, mark) for mark in "\t,;"]
    splitters.append(lambda lines: ((number, _spaced(line)) for number, line in lines))
    counts, has_cells = [], []
    for split in splitters:
        found, column = _image_column(rows := list(split(lines)), index)
        counts.append(found)
        has_cells.append(any(len(cells) > 1 and _names_image(cells, column, index) for _, cells in rows))
    fitting = (position for position, count in enumerate(counts) if has_cells[position] and 2 * count > max(counts))
    return splitters[next(fitting, counts.index(max(counts)))]


def _delimited(mark: str, lines: list[Line]) -> Iterator[Row]:
    reader = csv.reader((f"{line}\n" for _, line in lines), delimiter=mark, skipinitialspace=True)
    first = 0
    try:
        for cells in reader:
            if any(cells):
                yield lines[first][0], [cell.strip() for cell in cells]
            first = reader.line_num
    except csv.Error:
        # A quote that never closes. These rows name no image, and are reported as such.
        yield from ((number, [line]) for number, line in lines[first:])


def _spaced(line: str) -> list[str]:
    """Both the file's name and the class's may hold spaces: `my dog.jpg golden retriever 0 0 9 9`."""
    if not (found := _NAME_FIRST.fullmatch(line)):
        return line.split()
    rest = (found[2] or "").split()
    split = [rest.pop()] if len(rest) > 1 and rest[-1].lower() in ("train", "val", "valid", "test") else []
    words = list(takewhile(lambda word: not is_number(word), rest))
    return [found[1], *([" ".join(words)] if words else []), *rest[len(words) :], *split]


def _json_rows(path: Path) -> list[list[str]]:
    """Rows from records, from a list of names, from {name: label}, or from {label or split: [names]}."""
    content: Any = []
    if path.suffix.lower() == ".json":
        content = read_json(path, MAX_LIST_BYTES)
    else:
        for number, line in read_lines(path):
            try:
                content.append(json.loads(line))
            except (ValueError, RecursionError) as error:
                raise DataError(f"{path}, line {number}, is not valid JSON. Mend or remove that line.") from error
    rows: list[list[Any]] = []
    if isinstance(content, dict):
        for key, value in content.items():
            rows += [[name, key] for name in value] if isinstance(value, list) else [[key, value]]
    elif isinstance(content, list) and all(isinstance(record, dict) for record in content):
        keys = list(dict.fromkeys(key for record in content[:100] for key in record))[:64]
        rows = [keys, *([record.get(key) for key in keys] for record in content)]
    elif isinstance(content, list):
        rows = [item if isinstance(item, list) else [item] for item in content]
    return [[str(cell) if isinstance(cell, str | int | float) else "" for cell in row] for row in rows]
