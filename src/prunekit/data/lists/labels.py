"""Reconciling the labels that lists state with the class folders that the images lie in."""

from collections.abc import Mapping
from pathlib import Path

from prunekit.data.catalog import first_few
from prunekit.data.lists.entries import Entry
from prunekit.data.names import name_key
from prunekit.errors import DataError

_MAX_CLASS_NUMBER = 100_000


def stated_classes(
    root: Path, folders: Mapping[str, str], entries: list[Entry], warnings: list[str]
) -> tuple[dict[str, str], list[str]]:
    """Each labelled image's class, and the classes in order. `folders` has the images that lie in a class folder."""
    stated = _one_label_each(root, [e for e in entries if e.label and not (e.is_guess and e.image in folders)])
    keys = {name_key(name) for name in set(folders.values())}
    # What each label stands for, where a list writes numbers or other words for the folders.
    meanings: dict[str, str] = {}
    spellings: dict[tuple[str, str], str] = {}
    for image, (label, entry) in stated.items():
        if image not in folders or name_key(label) == name_key(folder := folders[image]):
            continue
        agrees = meanings.setdefault(label, folder) == folder
        agrees &= spellings.setdefault((entry.file, folder), label) == label
        if agrees and name_key(label) not in keys:
            continue
        if set(folders) <= set(stated) and keys.isdisjoint(name_key(label) for label, _ in stated.values()):
            warnings.append(f"The labels are taken from {entry.file}, not from the folders {first_few(sorted(keys))}.")
            return stated_classes(root, {}, entries, warnings)
        raise DataError(
            f"{root / entry.file}, line {entry.line}, labels {image} {label!r}, which disagrees with the class "
            "folders. Move the image, or correct or remove the list."
        )

    classes = dict(folders)
    loose = {image: pair for image, pair in stated.items() if image not in folders}
    for image, (label, entry) in loose.items():
        if keys and label not in meanings and name_key(label) not in keys:
            raise DataError(
                f"{root / entry.file}, line {entry.line}, labels {image} {label!r}, but the classes are "
                f"{first_few(sorted(set(folders.values())))}. Write those names in the list."
            )
        classes[image] = meanings.get(label, label)
    return classes, _order(set(classes.values()), meanings, from_folders=bool(folders), warnings=warnings)


def _one_label_each(root: Path, entries: list[Entry]) -> dict[str, tuple[str, Entry]]:
    stated: dict[str, tuple[str, Entry]] = {}
    for entry in entries:
        label = str(entry.label)
        first, source = stated.setdefault(entry.image, (label, entry))
        if entry.file != source.file and first.isdecimal() != label.isdecimal():
            # One list gives numbers, and another the names.
            stated[entry.image] = (label, entry) if first.isdecimal() else (first, source)
        elif name_key(first) != name_key(label):
            raise DataError(
                f"{root / entry.file}, line {entry.line}, labels {entry.image} {label!r}, but {source.file}, line "
                f"{source.line}, labels it {first!r}. An image can have one class: remove one of the lines."
            )
    return stated


def _order(names: set[str], meanings: Mapping[str, str], *, from_folders: bool, warnings: list[str]) -> list[str]:
    # By code point, as torchvision's ImageFolder numbers them, so that weights trained with it fit.
    usual = sorted(names)
    numbers = {folder: int(label) for label, folder in meanings.items() if _is_class_number(label)}
    if numbers and set(numbers) == names:
        if (order := sorted(names, key=numbers.__getitem__)) != usual:
            warnings.append(f"The classes are in the order of their numbers in the lists: {first_few(order)}.")
        return order
    if from_folders or not names or not all(map(_is_class_number, names)):
        return usual
    # Where numbers look like a model's outputs, one that no image has keeps its place. 1 to n, or years, do not.
    used = set(map(int, names))
    is_index = max(used) < 2 * len(used) + 10 and used != set(range(1, len(used) + 1))
    unused = set(range(max(used))) - used if is_index else set()
    return sorted([*usual, *map(str, unused)], key=int)


def _is_class_number(label: str) -> bool:
    return label.isdecimal() and len(label) < 10 and int(label) < _MAX_CLASS_NUMBER
