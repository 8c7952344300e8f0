"""YOLO: one text file of labels an image, described by a data.yaml or by Darknet's files."""

import os
import re
from pathlib import Path

import numpy as np

from prunekit.data.catalog import BoxTable, Catalog, Sample, attach_boxes, counted, first_few
from prunekit.data.formats.yolo.config import MAX_CLASSES, YoloConfig, class_names, find_config, is_names_file
from prunekit.data.formats.yolo.paths import Locator, stated_splits
from prunekit.data.images import image_size
from prunekit.data.listing import Listing
from prunekit.data.lists.splits import add_listed_splits
from prunekit.data.names import IMAGE_FOLDERS, split_of_folders, unique_stems
from prunekit.data.text import parse_number, read_lines
from prunekit.errors import DataError

MAX_LABEL_BYTES = 16 << 20

# How far past 0 and 1 a value may lie, to be clipped. A turned rectangle's corners leave the image by much.
_BOX_MARGIN, _POLYGON_MARGIN = 0.05, 0.5
# Writing a centre and a size with three decimals moves an edge by less than this.
_ROUNDING = 0.001


def read_yolo(listing: Listing, only: str | None = None) -> Catalog | None:
    """The folder's data set, or the one that the file `only` describes. None where there are no YOLO labels."""
    root, locator, warnings = listing.root, Locator(), list[str]()
    config = find_config(listing, only)
    if config is None and (only or not listing.ending(".txt")):
        return None
    if config and only and not config.splits:
        listing = Listing(root)
    stated = stated_splits(config, locator, warnings) if config else {}
    images = list(dict.fromkeys(image for members in stated.values() for image in members))
    found = [] if {"train", "trainval"} & set(stated) else _data_images(listing, locator)
    splits = stated or _folder_splits(root, found)
    images = list(dict.fromkeys([*images, *found]))
    label_files = {image: file for image in images if (file := locator.label_file(image))}
    label_files = {image: file for image, file in label_files.items() if not is_names_file(file.name)}
    if not _is_yolo(config, images, label_files):
        return None

    folders = dict.fromkeys(folder for image in images for folder in locator.label_folders(image.parent))
    nearby = [folder / name for folder in folders for names in locator.entries(folder).values() for name in names]
    nearby = list(dict.fromkeys([*(root / file for file in listing.ending(".txt", ".names", ".labels")), *nearby]))
    classes = class_names(config, [file for file in nearby if is_names_file(file.name)], warnings)
    unpaired = _check_pairs(root, splits, label_files, nearby, warnings)
    if unused := sorted({os.path.abspath(root / file) for file in listing.images} - set(map(os.path.abspath, images))):
        names = first_few(_relative(Path(image), root) for image in unused)
        warnings.append(f"Left out {counted(len(unused), 'image')} outside the data set's folders and lists: {names}.")

    ids = unique_stems([_relative(image, root) for image in images])
    samples = {image: Sample(image, name, np.zeros(0, int)) for image, name in zip(images, ids, strict=True)}
    count = _attach_labels(root, samples, label_files, classes, config, warnings)
    if classes is None:
        classes = [str(number) for number in range(count)]
        warnings.append("The classes are named by their numbers. To name them, add a data.yaml or a classes.txt.")
    members = {split: [samples[image] for image in splits[split]] for split in splits}
    catalog = Catalog(root, "yolo", classes, list(samples.values()), members, warnings)
    if not stated:
        add_listed_splits(listing, catalog, [_relative(file, root) for file in [*label_files.values(), *unpaired]])
    return catalog


def _relative(path: Path, root: Path) -> str:
    return Path(os.path.relpath(path, root)).as_posix() if path.anchor == root.anchor else path.as_posix()


def _data_images(listing: Listing, locator: Locator) -> list[Path]:
    """Where no file says which images belong: not a training run's plots, which would pass for background."""
    images = {file: listing.root / file for file in listing.images}
    labelled = {image.parent for image in images.values() if locator.label_file(image)}

    def belongs(folders: list[str]) -> bool:
        return any(folder.lower() in IMAGE_FOLDERS for folder in folders) or bool(split_of_folders(folders[:1]))

    return [image for file, image in images.items() if image.parent in labelled or belongs(file.split("/")[:-1])]


def _folder_splits(root: Path, images: list[Path]) -> dict[str, list[Path]]:
    splits: dict[str, list[Path]] = {}
    for image in images:
        folders = image.relative_to(root).parts[:-1]
        if split := split_of_folders(folder.removeprefix("obj_").removesuffix("_data") for folder in folders):
            splits.setdefault(split, []).append(image)
    return splits


def _is_yolo(config: YoloConfig | None, images: list[Path], label_files: dict[Path, Path]) -> bool:
    """Image folders may have text files beside their images too (captions), or a data.yaml of their own."""
    if config is None:
        in_labels = any(file.parent != image.parent and "labels" in file.parts for image, file in label_files.items())
        return in_labels or any(map(_looks_like_labels, label_files.values()))
    folders = {image.parent.name for image in images}
    if label_files or len([f for f in folders if f.lower() not in IMAGE_FOLDERS and not split_of_folders([f])]) > 1:
        return bool(label_files)
    raise DataError(
        f"{config.file} describes {counted(len(images), 'image')}, and none has a label file. "
        "The labels of images/train/a.jpg belong in labels/train/a.txt, or beside the image."
    )


def _check_pairs(
    root: Path, splits: dict[str, list[Path]], label_files: dict[Path, Path], nearby: list[Path], warnings: list[str]
) -> list[Path]:
    """Name, and return, the label files without an image: the image that lacks one would pass for background."""
    owners: dict[Path, Path] = {}
    for image, file in label_files.items():
        if owners.setdefault(file, image) != image:
            warnings.append(f"{_relative(file, root)} labels both {owners[file].name} and {image.name}.")
    used = set(map(os.path.abspath, owners))
    spare = [file for file in nearby if file.suffix.lower() == ".txt" and os.path.abspath(file) not in used]
    unpaired = list(filter(_looks_like_labels, spare))
    if lost := [_relative(file, root) for file in unpaired]:
        warnings.append(
            f"Left out {counted(len(lost), 'label file')} whose image is missing or in no split: {first_few(lost)}."
        )
    for split, images in splits.items():
        if not any(image in label_files for image in images):
            message = f"None of the {split} images, such as {images[0]}, has a label file."
            if lost and split != "test":
                raise DataError(f"{message} Are they {first_few(lost)}? Give labels/ the folders and names of images/.")
            warnings.append(f"{message} They count as background.")
    return unpaired


def _attach_labels(
    root: Path,
    samples: dict[Path, Sample],
    label_files: dict[Path, Path],
    classes: list[str] | None,
    config: YoloConfig | None,
    warnings: list[str],
) -> int:
    """Give each sample its boxes in pixels. Returns the number of classes that the rows imply."""
    class_count, keypoints = len(classes) if classes else None, config.keypoints if config else 0
    labelled = [samples[image] for image in label_files]
    found, repeating = [], []
    for file in label_files.values():
        objects, repeats = _read_rows(file, class_count, keypoints)
        found.append(np.array(objects).reshape(-1, 5))
        repeating += [_relative(file, root)] * repeats
    if repeating:
        warnings.append(f"Dropped {counted(len(repeating), 'repeated row')}: {first_few(repeating)}.")
    sizes = np.array([image_size(image) for image in label_files], float)
    rows, image = np.concatenate(found), np.repeat(np.arange(len(found)), [len(own) for own in found])
    unset = np.zeros(len(rows), bool)
    boxes = rows[:, 1:] * np.tile(sizes[image], 2)
    table = BoxTable(image, rows[:, 0].astype(int), boxes, difficult=unset, crowd=unset, area=np.zeros(len(rows)))
    if corrections := attach_boxes(labelled, sizes, table, [_relative(file, root) for file in label_files.values()]):
        warnings.append(corrections)
    return int(table.labels.max(initial=-1)) + 1


def _read_rows(path: Path, class_count: int | None, keypoints: int) -> tuple[list[list[float]], int]:
    """Each object as [class, left, top, right, bottom], and the number of rows that only repeat an earlier one.

    A pose row has `keypoints` more values, which are dropped.
    """
    lines, objects = read_lines(path, MAX_LABEL_BYTES), {}
    for number, line in lines:
        try:
            label, *values = _values(line)
            objects[label, tuple(values)] = [_label(label, class_count), *_corners(values, keypoints)]
        except ValueError as error:
            raise DataError(f"{path}, line {number}: {error}. Mend or remove that line.") from error
    return list(objects.values()), len(lines) - len(objects)


def _looks_like_labels(path: Path) -> bool:
    """Whether a text file has a row of five or more numbers, and so is no caption, list or licence."""
    try:
        lines = read_lines(path, MAX_LABEL_BYTES)[:5]
    except DataError:
        return False
    return any(re.match(r"\d[\d.]*([\s,;]+[-+\d.][-+\d.eE]*){4}", line[:200]) for _, line in lines)


def _values(line: str) -> list[float]:
    cells = re.split(r"[,;]?\s[\s;]*|;", line.partition("#")[0].strip().rstrip(",;"))
    # Commas separate the values only where nothing else does; otherwise they are decimal commas.
    return [parse_number(cell.replace(",", ".")) for cell in (cells if len(cells) > 1 else cells[0].split(","))]


def _label(value: float, class_count: int | None) -> float:
    if not value.is_integer() or value < 0:
        raise ValueError(f"the class, {value:g}, is not a whole number from 0")
    if value >= (class_count or MAX_CLASSES):
        known = f"the names go from 0 to {class_count - 1}" if class_count else f"the limit is {MAX_CLASSES:,}"
        raise ValueError(f"there is no class {value:.0f}: {known}")
    return value


def _corners(values: list[float], keypoints: int) -> list[float]:
    if len(values) in (4, 4 + keypoints):
        x, y, width, height = _shares(values[:4], _BOX_MARGIN)
        if min(width, height) < 0:
            raise ValueError("the box has a negative size")
        corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    elif keypoints:
        raise ValueError(f"it has {len(values) + 1} values, but kpt_shape asks for {5 + keypoints}")
    elif len(values) >= 6 and len(values) % 2 == 0:
        points = _shares(values, _POLYGON_MARGIN)
        corners = [min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])]
    else:
        hint = " (a sixth is a prediction's score, or a track's id)" if len(values) == 5 else ""
        raise ValueError(
            f"a row is `class x y width height`, or a class and 3 or more points, not {len(values) + 1} values{hint}"
        )
    return [min(max(value, 0), 1) if -_ROUNDING < value < 1 + _ROUNDING else value for value in corners]


def _shares(values: list[float], margin: float) -> list[float]:
    for value in values:
        if not -margin <= value <= 1 + margin:
            raise ValueError(f"{value:g} is not between 0 and 1 (pixels must be divided by the image's size)")
    return values
