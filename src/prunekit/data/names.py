"""Names as people write them: of classes, of files and of splits."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath

# Folders that hold images of any class.
IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages")

_SPLITS = {
    "train": "train",
    "training": "train",
    "trainval": "trainval",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


def normalize_name(name: str) -> str:
    """With single, plain, inner spaces only, and composed: macOS writes an accent as a character of its own."""
    if not name.isascii():
        # Under an ASCII locale, Python hands over a file name's UTF-8 bytes undecoded.
        name = re.sub("[\udc80-\udcff]+", lambda run: os.fsencode(run[0]).decode(errors="surrogateescape"), name)
    return unicodedata.normalize("NFC", " ".join(name.strip("\ufeff\u200b\0").split()))


def name_key(name: str) -> str:
    """Equal for names that differ only in case, in spacing or in Unicode form."""
    return normalize_name(name).casefold()


def merge_classes(uses: Mapping[str, int], warnings: list[str]) -> tuple[list[str], dict[str, int]]:
    """The classes, in the order given and each under its commonest spelling, and every spelling's label."""
    spellings: dict[str, Counter[str]] = {}
    for name, count in uses.items():
        spellings.setdefault(name_key(name), Counter())[name] += count
    if merged := [" = ".join(map(repr, names)) for names in spellings.values() if len(names) > 1]:
        warnings.append(f"Class names that differ only in case or in spaces are one class: {'; '.join(merged)}.")
    labels = {name: label for label, names in enumerate(spellings.values()) for name in names}
    return [normalize_name(names.most_common(1)[0][0]) for names in spellings.values()], labels


def split_of_folders(folders: Iterable[str]) -> str | None:
    """The split that a path's folders name: `val` for `images/valid` and for `val2017`."""
    found = (_SPLITS.get(folder.lower().rstrip("0123456789_- ")) for folder in folders)
    return next(filter(None, found), None)


def words(name: str) -> list[str]:
    """The words of `TrainImages` or `instances_val2017`, in lower case and without numbers."""
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_of_file(stem: str) -> str | None:
    """The split that one word of a file's name gives: `train` for `instances_train2017` and for `trainlist`."""
    found = {_SPLITS[key] for word in words(stem) if (key := re.sub("(list|set)$", "", word)) in _SPLITS}
    return "trainval" if found == {"train", "val"} else found.pop() if len(found) == 1 else None


def unique_stems(files: Sequence[str]) -> list[str]:
    """Each file's name without its extension; with its folders too, where two files share one."""
    stems = [PurePosixPath(file).stem for file in files]
    uses = Counter(stems)
    return [stem if uses[stem] == 1 else file.rpartition(".")[0] for stem, file in zip(stems, files, strict=True)]
