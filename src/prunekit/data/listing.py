"""The files under a data set's folder, and finding the image that an annotation means."""

import os
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote, unquote_plus

from prunekit.data.catalog import first_few
from prunekit.data.names import name_key, split_of_folders
from prunekit.errors import DataError

MAX_FILES = 20_000_000
MAX_FOLDER_DEPTH = 16
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
)
# Pictures that Pillow does not open.
OTHER_IMAGE_SUFFIXES = (".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".arw", ".exr", ".dcm")

_SYSTEM_FOLDERS = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
# These hold pictures under the images' own names.
_VOC_MASKS = {"segmentationclass", "segmentationobject", "segmentationclassaug"}


class Listing:
    """Every file below `root`, as a sorted relative path with forward slashes, without what operating systems leave.

    With `depth`, folders below that many levels, and unreadable ones, are passed over instead of refused.
    """

    def __init__(self, root: Path, depth: int | None = None) -> None:
        self.root = root
        self.files: list[str] = []
        self.is_partial = depth is not None
        self._depth = depth
        self._walk(os.fspath(root), "", (os.path.realpath(root),))
        self.files.sort()

    def _walk(self, folder: str, prefix: str, ancestors: tuple[str, ...]) -> None:
        if self._depth is not None and len(ancestors) > self._depth + 1:
            return
        if len(ancestors) > MAX_FOLDER_DEPTH + 1:
            raise DataError(
                f"{folder} is over the limit of {MAX_FOLDER_DEPTH} folders deep. Name the data's own folder."
            )
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.name.startswith((".", "~$")) or entry.name.lower() in _SYSTEM_FOLDERS:
                        continue
                    if entry.is_file():
                        self.files.append(prefix + entry.name)
                        if len(self.files) > MAX_FILES:
                            raise DataError(f"{self.root} is over the limit of {MAX_FILES:,} files. Name a part of it.")
                    elif entry.is_dir() and (real := os.path.realpath(entry)) not in ancestors:
                        self._walk(entry.path, f"{prefix}{entry.name}/", (*ancestors, real))
        except OSError as error:
            if self._depth is None:
                raise DataError(f"Cannot list {folder}: {error.strerror}.") from error

    def ending(self, *suffixes: str) -> list[str]:
        return [file for file in self.files if file.lower().endswith(suffixes)]

    @cached_property
    def images(self) -> list[str]:
        return [file for file in self.ending(*IMAGE_SUFFIXES) if _VOC_MASKS.isdisjoint(file.lower().split("/"))]

    @cached_property
    def _by_path(self) -> set[str]:
        return set(self.images)

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for file in self.images:
            index.setdefault(name_key(image_stem(file)), []).append(file)
        return index

    def find_image(self, name: str, annotation: str, split: str | None, likely: Sequence[str] = ()) -> str | None:
        """The image that the file `annotation` calls `name`, a path or URL whose folders, case and type may be wrong.

        Paths in `likely` are taken at once. A picture in another split's folder is never taken for it.
        """
        for path in likely:
            if path in self._by_path:
                return path
        found = (self._find_by_stem(spelling, annotation, split) for spelling in _spellings(name))
        return next(filter(None, found), None)

    def _find_by_stem(self, name: str, annotation: str, split: str | None) -> str | None:
        candidates = self._by_stem.get(name_key(image_stem(name)), [])
        if len(candidates) > 1 or split:
            candidates = [file for file in candidates if _may_belong(file, split)]
        if len(candidates) < 2:
            return candidates[0] if candidates else None
        ranks = [_closeness(file, name, annotation, split) for file in candidates]
        closest = max(ranks)
        best = [file for file, rank in zip(candidates, ranks, strict=True) if rank == closest]
        if len(best) > 1:
            raise DataError(
                f"{self.root / annotation}: the image {name!r} could be any of {first_few(best)}. Keep one of them."
            )
        return best[0]


def image_stem(name: str) -> str:
    """A file's name without its folders and its image extension. Other dots (`a.rf.3f2`) stay."""
    base = name.replace("\\", "/").rpartition("/")[2].strip()
    return base.rpartition(".")[0] if base.lower().endswith(IMAGE_SUFFIXES) else base


def _spellings(name: str) -> list[str]:
    """The paths that `name` may stand for. Labelling servers write URLs: `/data/local-files/?d=shots/caf%C3%A9.jpg`."""
    path, _, query = name.partition("?")
    values = [value for part in query.split("&") if (value := part.partition("=")[2])]
    paths = [value for value in values if unquote(value).lower().endswith(IMAGE_SUFFIXES)] or [path]
    plain = [decode(path) for path in paths for decode in (str, unquote, unquote_plus)]
    plain += [unquote(path.partition("#")[0]) for path in paths]
    # Label Studio puts eight hexadecimal digits before an uploaded file's name.
    original = [re.sub(r"(/upload/(?:\d+/)?)[0-9a-f]{8}-", r"\1", path) for path in plain]
    return list(dict.fromkeys([*plain, name, *original]))


def _may_belong(file: str, split: str | None) -> bool:
    theirs = split_of_folders(file.split("/")[:-1])
    return split is None or theirs is None or theirs in split or split in theirs


def _shared_start(first: Sequence[str], second: Sequence[str]) -> int:
    return sum(1 for _ in takewhile(bool, map(str.__eq__, first, second)))


def _closeness(file: str, name: str, annotation: str, split: str | None) -> tuple[int, ...]:
    *folders, base = file.lower().split("/")
    *named_folders, named_base = name.replace("\\", "/").lower().split("/")
    own = annotation.lower().split("/")[:-1]
    return (
        _shared_start(folders[::-1], named_folders[::-1]),
        _shared_start(folders, own),
        split is not None and split_of_folders(folders) == split,
        len(set(folders) & set(own)),
        folders == own or not {"jpegimages", "images"}.isdisjoint(folders[-1:]),
        base == named_base,
    )
