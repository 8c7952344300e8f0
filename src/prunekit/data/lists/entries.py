"""What the lists in a data set's folder say about each image."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from prunekit.data.catalog import counted, first_few
from prunekit.data.listing import IMAGE_SUFFIXES, Listing
from prunekit.data.lists.tables import TABLE_SUFFIXES, ImageIndex, Row, Table, is_number, read_table
from prunekit.data.names import split_of_file, split_of_folders, words
from prunekit.data.text import parse_flag
from prunekit.errors import DataError

_UNREAD_SUFFIXES = (".mat", ".xlsx", ".xls", ".ods", ".parquet", ".pkl", ".npy", ".npz")
_NO_LIST = re.compile(r"licen[cs]e|readme|credit|attribution|submission|\bpred|result|\blogs?\b|metric|\bbox|caption")
_SPLIT_NAME = re.compile(r"split|partition|\bsetid\b")
# These may mean validation or test, so they keep their names, for `val_split` or `test_split` to choose.
_OTHER_SPLITS = ("dev", "eval", "evaluation", "holdout", "heldout")
_LABEL_NAME = re.compile(r"label|annot|class|truth|solution|\bgt\b|\blist\b")
# A file whose name has no other word than these and a split's is a list, even where it cannot be read.
_LIST_WORD = re.compile(
    r"(auto)?splits?|partitions?|setid|(image)?labels?|annotations?|(file)?lists?|ground|truth|gt|ids?|"
    r"images?|files?|set|data|eval|official|ilsvrc"
)

_IMAGE_COLUMN = re.compile(r"(image|img|file|photo)? ?(id|name|path|file)?s?")
_LABEL_COLUMNS = (
    *("class name", "label name", "category name", "label", "labels", "class", "category", "target"),
    *("class id", "label id", "category id", "class index", "breed", "species"),
)
_SPLIT_COLUMNS = ("split", "subset", "partition", "usage", "phase")
_FLAG_COLUMNS = {
    "is valid": ("train", "val"),
    "is val": ("train", "val"),
    "is test": ("train", "test"),
    "is train": ("test", "train"),
    "is training": ("test", "train"),
}
_BOX_COLUMNS = {"xmin", "x min", "bbox", "x"}
# Four numbers in a row, as in `10,20,60,70,0` or `cat [0.1 0.2 0.6 0.7]`.
_BOX = re.compile(r"\d(?:[\s,;:|()\[\]]+-?\d[\d.]*){3}")
_MARKS = {"1": 1.0, "0": 0.0, "": 0.0, "true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}


@dataclass(slots=True)
class Entry:
    """One row of a list. `is_guess` marks a label from a column that nothing calls a label."""

    file: str
    line: int
    image: str
    split: str | None
    label: str | None
    is_guess: bool


@dataclass
class Lists:
    """The unread files are named like lists of splits or of labels, but state none in a form that can be used."""

    entries: list[Entry] = field(default_factory=list)
    unread_splits: list[str] = field(default_factory=list)
    unread_labels: list[str] = field(default_factory=list)


def read_lists(listing: Listing, files: Sequence[str], images: Sequence[str], warnings: list[str]) -> Lists:
    """Read those of `files` that list some of `images`. All are paths in `listing`."""
    lists, index = Lists(), ImageIndex(images)
    for file in files:
        stem = PurePosixPath(file).stem
        name = " ".join(words(stem))
        is_caption = file.lower().endswith((".txt", ".json")) and not split_of_folders([stem]) and index.matches(stem)
        if is_caption or _NO_LIST.search(name):
            continue
        about_splits, about_labels = names_splits(file), bool(_LABEL_NAME.search(name))
        is_list = all(_LIST_WORD.fullmatch(word) or split_of_file(word) for word in words(stem))
        table = None
        if file.lower().endswith(TABLE_SUFFIXES):
            try:
                table = read_table(listing.root / file, index, probe=2000 if about_splits or about_labels else 20)
            except DataError:
                if is_list and (about_splits or about_labels):
                    raise
        entries = _entries(listing, file, table, index, warnings) if table else []
        lists.entries += entries
        if about_splits and (is_list or table) and not any(entry.split for entry in entries):
            lists.unread_splits.append(file)
        if (table or about_labels or (is_list and about_splits)) and not any(entry.label for entry in entries):
            lists.unread_labels.append(file)
    return lists


def list_files(listing: Listing) -> list[str]:
    return listing.ending(*TABLE_SUFFIXES, *_UNREAD_SUFFIXES)


def names_splits(file: str) -> bool:
    """Whether a file's name says that it lists a split, or all splits."""
    found = words(PurePosixPath(file).stem)
    name = " ".join(found)
    return any(map(split_of_file, found)) or name in _OTHER_SPLITS or bool(_SPLIT_NAME.search(name))


def _header(table: Table) -> tuple[list[str], list[Row]]:
    """The columns' titles as written, if there are any, and the rows below them. A caption may stand above."""
    for position, (_, cells) in reversed(list(enumerate(table.rows[: table.start]))):
        names = _plain(cells)
        if table.column < len(cells) and not cells[table.column].lower().endswith(IMAGE_SUFFIXES):
            known = not {*_LABEL_COLUMNS, *_SPLIT_COLUMNS, *_FLAG_COLUMNS}.isdisjoint(names)
            if known or (_IMAGE_COLUMN.fullmatch(names[table.column]) and not re.search(r"\d", cells[table.column])):
                return cells, table.rows[position + 1 :]
    return [], table.rows


def _plain(titles: list[str]) -> list[str]:
    return [" ".join(words(title)) for title in titles]


def _cell(cells: list[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""


def _split_column(header: list[str], values: dict[int, set[str]]) -> int | None:
    for column in values:
        if _cell(header, column) in (*_SPLIT_COLUMNS, *_FLAG_COLUMNS):
            return column
    for column, found in values.items():
        if _cell(header, column) not in _LABEL_COLUMNS and all(split_of_folders([value]) for value in found):
            return column
    return None


def _unnamed_label_column(header: list[str], rows: list[Row], image: int, values: dict[int, set[str]]) -> int | None:
    """The column of labels, where no title says which it is. `values` has those of each column that may be it."""
    if not values:
        return None
    first, *more = values
    # Tiny ImageNet has a box after each label. Several numbers alone, or several words, could be anything.
    if more and (header or all(map(is_number, values[first])) or not any(map(is_number, values[more[0]]))):
        return None
    if len(values[first]) == len(rows) and all(is_number(_cell(cells, image)) for _, cells in rows):
        return None  # `0 cat`, `1 dog` names classes
    return first


def _mark(cell: str) -> float | None:
    """1 or 0, however it is spelled. None for anything else."""
    value = float(cell.replace(",", ".")) if len(cell) > 1 and is_number(cell) else _MARKS.get(cell.lower())
    return value if value in (0, 1) else None


def _one_hot_labels(titles: list[str], rows: list[Row], taken: tuple[int | None, ...]) -> list[str] | None:
    """Each row's class, where the table has a column a class, and no row has a 1 in two of them."""
    labels, columns = [""] * len(rows), 0
    for column, title in enumerate(titles):
        marks = [_mark(_cell(cells, column)) for _, cells in rows] if title and column not in taken else []
        if 2 * marks.count(None) >= len(marks):
            continue  # a column of something else
        columns += 1
        for position, mark in enumerate(marks):
            if mark is None or (mark and labels[position]):
                return None
            if mark:
                labels[position] = title
    return labels if columns > 1 and 2 * labels.count("") < len(rows) else None


def _are_classes(labels: list[str]) -> bool:
    """Boxes and measurements stand where a label would, and each would pass for a class of its own."""
    distinct = set(labels) - {""}
    fractions = [label for label in distinct if is_number(label) and not float(label.replace(",", ".")).is_integer()]
    return not any(map(_BOX.search, distinct)) and 2 * len(fractions) <= len(labels)


def _columns(file: str, titles: list[str], rows: list[Row], image: int) -> tuple[int | None, list[str] | None, bool]:
    """The column of splits, each row's label, and whether the labels are a guess."""
    header, stem = _plain(titles), PurePosixPath(file).stem
    name = " ".join(words(stem))
    width = len(header) or max(len(cells) for _, cells in rows)
    values = {c: {_cell(cells, c) for _, cells in rows} - {""} for c in range(min(width, 64)) if c != image}
    values = {column: found for column, found in values.items() if found and (not header or header[column])}
    split = _split_column(header, values)
    values = {column: found for column, found in values.items() if column != split}
    is_named, is_guess = bool(_LABEL_NAME.search(name) or split_of_file(stem)), False
    label = next((header.index(known) for known in _LABEL_COLUMNS if known in header), None)
    has_label_column = label is not None and header.count(header[label]) == 1  # not `class_0, class_1`
    if not has_label_column and (one_hot := _one_hot_labels(titles, rows, (image, split))):
        return split, one_hot, not is_named
    if not _BOX_COLUMNS.isdisjoint(header):
        return split, None, False
    if label is None and (split is not None or not _SPLIT_NAME.search(name)):
        is_guess = not is_named
        label = _unnamed_label_column(header, rows, image, values)
        if label is not None and is_guess and len(values[label]) == len(rows):
            label = None
    labels = [_cell(cells, label) for _, cells in rows]
    return split, labels if label is not None and _are_classes(labels) else None, is_guess


def _entries(listing: Listing, file: str, table: Table, index: ImageIndex, warnings: list[str]) -> list[Entry]:
    titles, rows = _header(table)
    header = _plain(titles)
    rows = [(line, cells) for line, cells in rows if cells != titles]  # joined files repeat them
    split_column, labels, is_guess = _columns(file, titles, rows, table.column)
    stem = PurePosixPath(file).stem
    own_split = stem.lower() if stem.lower() in _OTHER_SPLITS else split_of_file(stem)
    if split_column is None and labels is None and own_split is None:
        return []
    entries, unknown = [], []
    for (line, cells), written in zip(rows, labels or [""] * len(rows), strict=True):
        where, name, split = f"{listing.root / file}, line {line}", _cell(cells, table.column), own_split
        if (stated := _cell(cells, split_column)) and (flagged := _FLAG_COLUMNS.get(_cell(header, split_column))):
            split = flagged[parse_flag(stated)]
        elif is_number(stated):
            raise DataError(f"{where}: the split is {stated!r}. Write train, val or test in place of numbers.")
        elif stated:
            split = split_of_folders([stated]) or stated
        found = index.best_matches(name, file, split)
        if len(found) > 1:
            raise DataError(f"{where}: {name!r} could be any of {first_few(found)}. Write its folders too.")
        label = re.sub(r"^(\d+)[.,]0*$", r"\1", written)
        if found:
            entries.append(Entry(file, line, found[0], split, None if label in ("", "-1") else label, is_guess))
        else:
            unknown.append(name)
    if unknown:
        warnings.append(f"{file} lists {counted(len(unknown), 'name')} with no usable image: {first_few(unknown)}.")
    return entries
