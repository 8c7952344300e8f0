"""A list of images as rows of cells, whatever separates them."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from prunekit.data.listing import IMAGE_SUFFIXES
from prunekit.data.lists.index import ImageIndex
from prunekit.data.text import MAX_LIST_BYTES, read_json, read_lines
from prunekit.errors import DataError

TABLE_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list", ".json", ".jsonl")

_NAME_FIRST = re.compile(rf"(?i)\"?(.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))\"?(?:\s+(.*))?")

Line = tuple[int, str]
Row = tuple[int, list[str]]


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
    fitting = (place for place, count in enumerate(counts) if has_cells[place] and 2 * count > max(counts))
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
