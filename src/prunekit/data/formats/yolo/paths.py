"""Finding the images that a data.yaml means, and each image's label file."""

import os
import re
from collections import Counter
from functools import cache
from pathlib import Path
from typing import NamedTuple

from prunekit.data.catalog import counted, first_few
from prunekit.data.formats.yolo.config import YoloConfig
from prunekit.data.listing import IMAGE_SUFFIXES, Listing
from prunekit.data.names import IMAGE_FOLDERS, name_key, split_of_file
from prunekit.data.text import read_lines
from prunekit.errors import DataError

_LABEL_FOLDERS = ("labels", "label", "annotations")


class Found(NamedTuple):
    path: Path | None
    dropped: str  # the last of the written path's leading folders that are not here


class _Listed(NamedTuple):
    """An image that a line of a list led to."""

    where: str
    written: str
    image: Path
    dropped: str

    @property
    def is_absolute_with_folder(self) -> bool:
        """An absolute path from another machine is told by the folders that it ends in. A bare name tells nothing."""
        parts = re.split(r"[/\\]", self.written)
        is_absolute = len(parts) > 1 and re.fullmatch(r"|~|\w:", parts[0]) is not None
        return is_absolute and name_key(parts[-2]) == name_key(self.image.parent.name)


class Locator:
    """Looks files up whatever the case and Unicode form of their names, listing each folder once."""

    def __init__(self) -> None:
        self.entries = cache(_entries)
        self.label_folders = cache(self._label_folders)

    def child(self, folder: Path, name: str) -> Path | None:
        found = self.entries(folder).get(name_key(name), [])
        return folder / name if name in found else folder / found[0] if len(found) == 1 else None

    def follow(self, start: Path, written: str) -> Path | None:
        """The file or folder that the path `written` names from `start`."""
        written = os.path.expanduser(written.replace("\\", "/"))
        if os.path.exists(path := start / written):
            # Without `..` where that is the same file, so that an image has one path however it is reached.
            short = Path(os.path.normpath(path))
            return short if short == path or os.path.realpath(short) == os.path.realpath(path) else path
        found: Path | None = None if written.startswith("/") else start
        for part in Path(written).parts:
            found = found and self.child(found, part)
        return found

    def find(self, starts: list[Path], written: str) -> Found:
        """As `follow`, from the first start that has it. Leading folders from another machine are dropped."""
        parts = re.split(r"[/\\]", written)
        for first in range(len(parts)):
            tail = "/".join(parts[first:])
            # What is left of `val/images` without `val` would be another split's.
            dropped = parts[max(first - 2, 0) : first]
            if not tail or (any(map(split_of_file, dropped)) and not any(map(split_of_file, parts[first:]))):
                continue
            for start in starts:
                if found := self.follow(start, tail):
                    parent = next((name_key(part) for part in reversed(parts[:first]) if part.strip(".")), "")
                    return Found(found, "" if parent == name_key(start.resolve().name) else parent)
        return Found(None, "")

    def label_file(self, image: Path) -> Path | None:
        for folder in self.label_folders(image.parent):
            for name in (image.stem, image.name):
                # `A.txt` is not `a.jpg`'s where there is an `A.jpg` too.
                found = self.child(folder, f"{name}.txt")
                if found and (found.stem == name or len(self.entries(image.parent).get(name_key(image.name), ())) < 2):
                    return found
        return None

    def _label_folders(self, images: Path) -> list[Path]:
        """`labels/train` for `images/train`, then the images' own folder and a `labels` in it."""
        parts = images.parts
        folders = [
            self.follow(Path(*parts[:position]), "/".join([name, *parts[position + 1 :]]))
            for position in reversed(range(len(parts)))
            if parts[position].lower() in IMAGE_FOLDERS
            for name in _LABEL_FOLDERS
        ]
        return list(filter(None, [*folders, images, self.child(images, "labels")]))


def _entries(folder: Path) -> dict[str, list[str]]:
    entries: dict[str, list[str]] = {}
    try:
        for name in sorted(os.listdir(folder)):
            if not name.startswith("."):
                entries.setdefault(name_key(name), []).append(name)
    except PermissionError as error:
        raise DataError(f"Cannot list {folder}: {error.strerror}.") from error
    except OSError:
        pass
    return entries


def stated_splits(config: YoloConfig, locator: Locator, warnings: list[str]) -> dict[str, list[Path]]:
    """The images of each split that `config` names."""
    home = config.file.parent
    # `path` is written from the file, from a folder near it, from the working folder, or for another machine.
    origins = [home, home / "datasets", home / "..", home / "../datasets", Path()]
    bases = (locator.follow(origin, config.path) for origin in (origins if config.path else []))
    starts = list(dict.fromkeys([next(filter(None, bases), home), home]))
    if config.path and (moved := locator.find([home], config.path).path):
        starts.append(moved)
    located = {
        entry: _find_entry(entry, starts, locator, warnings) for each in config.splits.values() for entry in each
    }
    # A set is moved as a whole. An entry that was written for another folder than the rest lies somewhere else.
    usual = min((dropped for found, dropped in located.values() if found), key=bool, default="")
    splits: dict[str, list[Path]] = {}
    listed: list[_Listed] = []
    for split, entries in config.splits.items():
        for entry in entries:
            found = located[entry].path if located[entry].dropped == usual else None
            images = _images(found, starts, locator, listed, warnings) if found else []
            if images:
                splits.setdefault(split, []).extend(images)
                continue
            fault = f"has no images ({found})" if found else f"is not under {' or '.join(map(str, starts))}"
            message = f"{config.file}: {split} is {entry!r}, which {fault}."
            if split != "test":
                raise DataError(f"{message} Correct that line or `path`, or remove the line.")
            warnings.append(message)  # Roboflow names a test folder even where it writes none.
    _refuse_namesakes(listed)
    return {split: list(dict.fromkeys(images)) for split, images in splits.items()}


def _find_entry(entry: str, starts: list[Path], locator: Locator, warnings: list[str]) -> Found:
    found, dropped = locator.find(starts, entry)
    # Roboflow writes `../train/images` for a folder beside data.yaml.
    if entry.startswith(("../", "..\\")) and (inside := locator.follow(starts[0], entry[3:])) and inside != found:
        warnings.append(f"{entry!r} is taken as {inside}, not as {found}. For the latter, write its full path.")
        return Found(inside, "")
    return Found(found, dropped)


def _refuse_namesakes(listed: list[_Listed]) -> None:
    """A line that needs other folders dropped than the rest names a missing image, and has met one of its name."""
    for is_absolute in (False, True):
        lines = [line for line in listed if line.is_absolute_with_folder == is_absolute]
        uses = Counter(line.dropped for line in lines)
        usual = "" if "" in uses else max(uses, key=uses.__getitem__, default="")
        for line in lines:
            if line.dropped != usual:
                raise _namesake_error(line)


def _namesake_error(line: _Listed) -> DataError:
    return DataError(
        f"{line.where}: {line.written} cannot be found, and {line.image} may be another image of that name. "
        "Correct that line, or remove it."
    )


def _images(
    source: Path, starts: list[Path], locator: Locator, listed: list[_Listed], warnings: list[str]
) -> list[Path]:
    """The images in a folder, or those that a text file lists. The latter are added to `listed`."""
    if source.is_dir():
        return [source / file for file in Listing(source).images]
    if source.suffix.lower() in IMAGE_SUFFIXES:
        return [source]
    images, missing = [], []
    for number, line in read_lines(source):
        line = line.strip("\"'")
        order = [source.parent, *starts] if line.startswith(".") else [*starts, source.parent]
        where, (found, dropped) = f"{source}, line {number}", locator.find(order, line)
        if found and found.suffix.lower() in IMAGE_SUFFIXES:
            images.append(found)
            listed.append(_Listed(where, line, found, dropped))
        elif not found and (namesake := locator.find(order, re.split(r"[/\\]", line)[-1]).path):
            raise _namesake_error(_Listed(where, line, namesake, ""))
        else:
            missing.append(f"{line} (line {number})")
    if missing:
        message = f"{source} lists {counted(len(missing), 'image')} that cannot be found: {first_few(missing)}."
        if not images:
            raise DataError(f"{message} Write each path from the list's own folder.")
        warnings.append(message)
    return images
