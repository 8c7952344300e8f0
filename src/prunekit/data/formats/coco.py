"""COCO JSON: one file, or one file a split."""

import gc
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from prunekit.data.catalog import BoxTable, Catalog, Sample, attach_boxes, counted, first_few
from prunekit.data.images import image_size
from prunekit.data.listing import Listing
from prunekit.data.lists.splits import add_listed_splits
from prunekit.data.names import merge_classes, name_key, normalize_name, split_of_file, split_of_folders
from prunekit.data.text import parse_flag, parse_number, read_json, stated_size
from prunekit.errors import DataError

_BACKGROUND = re.compile(r"_*(background|bg)_*|n/a")
MAX_JSON_BYTES = 4 << 30

Id = int | str


@dataclass
class CocoFile:
    """One file's content. `table.labels` index its own `categories`; `parents` are the supercategories."""

    name: str
    categories: list[tuple[Id, str]]
    images: list[tuple[Id, str, tuple[int, int] | None]]
    table: BoxTable
    parents: set[str]
    image_splits: list[str | None]


def read_coco(listing: Listing, only: str | None = None) -> Catalog | None:
    """The folder's COCO files, or `only` that one. None where there is none."""
    names = [only] if only else listing.ending(".json")
    # COCO's own download keeps captions and keypoints of the same images beside the boxes.
    if any(PurePosixPath(name).name.startswith("instances") for name in names):
        names = [
            n for n in names if not PurePosixPath(n).name.startswith(("captions", "person_", "stuff_", "panoptic_"))
        ]
    with _without_cycle_collection():
        files = [file for name in names if (file := _parse_file(listing.root, name))]
        if not files:
            return None
        catalog = _catalog(listing, files)
    if not (only and catalog.splits):
        add_listed_splits(listing, catalog, [file.name for file in files])
    return catalog


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Millions of new dicts set the collector off again and again, and none of them is in a cycle."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _catalog(listing: Listing, files: list[CocoFile]) -> Catalog:
    warnings: list[str] = []
    counts = [np.bincount(file.table.labels, minlength=len(file.categories)).tolist() for file in files]
    classes, labels, declared = _classes(files, counts, warnings)

    known: dict[str, Sample] = {}
    missing: dict[str, Sample] = {}
    splits: dict[str, list[Sample]] = {}
    for file, own in zip(files, counts, strict=True):
        path = PurePosixPath(file.name)
        split = split_of_file(path.stem) or split_of_folders(path.parts[:-1])
        # Where two ids bear one name, the one in use speaks for it.
        by_use = sorted(zip(own, file.categories, strict=True), key=lambda pair: pair[0])
        category_ids = {labels[name]: category for _, (category, name) in by_use if name in labels}
        file.table.labels = np.array([labels.get(name, -1) for _, name in file.categories], int)[file.table.labels]
        whole = split or (path.stem if len(files) > 1 else None)
        if whole and not any(file.image_splits):
            splits.setdefault(whole, [])
        images = _samples(listing, file, split, warnings).items()
        for (key, (sample, found)), own_split in zip(images, file.image_splits, strict=True):
            sample.category_ids = category_ids
            first = (known if found else missing).setdefault(key, sample)
            if first is not sample and not _same_objects(first, sample):
                raise DataError(
                    f"{listing.root / file.name} and an earlier JSON file give {key} different boxes. "
                    "Remove one of the files, or name the one to read."
                )
            if name := own_split or whole or (split_of_folders(key.split("/")[:-1]) if found else None):
                splits.setdefault(name, []).append(first)
    if not known and not missing:
        raise DataError(f"{listing.root / files[0].name} lists no images.")
    if not known:
        warnings.append(f"None of the annotated images is under {listing.root}: {first_few(missing)}.")
    elif missing:
        warnings.append(f"Left out {counted(len(missing), 'image')} whose file is missing: {first_few(missing)}.")
    samples = list((known or missing).values())
    usable = set(samples)
    splits = {name: [s for s in dict.fromkeys(members) if s in usable] for name, members in splits.items()}
    return Catalog(listing.root, "coco", classes, samples, splits, warnings, bool(known), declared)


def _classes(
    files: list[CocoFile], counts: list[list[int]], warnings: list[str]
) -> tuple[list[str], dict[str, int], list[str] | None]:
    """The classes in the order of their ids, each name's label, and the classes with the placeholders, if any."""
    declared: Counter[str] = Counter()
    uses: Counter[str] = Counter()
    # An id that one split does not use may be a class in another.
    used = {
        (str(category), name)
        for file, own in zip(files, counts, strict=True)
        for (category, name), count in zip(file.categories, own, strict=True)
        if count
    }
    for file, own in zip(files, counts, strict=True):
        for (category, name), count in sorted(zip(file.categories, own, strict=True), key=lambda c: _id_order(c[0][0])):
            declared[name] += count
            is_placeholder = name_key(name) in file.parents or _BACKGROUND.fullmatch(name_key(name))
            if not is_placeholder or (str(category), name) in used or not used:
                uses[name] += count
    classes, labels = merge_classes(uses, warnings)
    if (with_placeholders := merge_classes(declared, [])[0]) == classes:
        return classes, labels, None
    if dropped := [name for name in with_placeholders if name not in classes]:
        warnings.append(f"Not a class: {first_few(dropped)}, a parent or background category that no object has.")
    return classes, labels, with_placeholders


def _samples(
    listing: Listing, file: CocoFile, split: str | None, warnings: list[str]
) -> dict[str, tuple[Sample, bool]]:
    """Each image under its path, and whether it is on disk."""
    folder = file.name[: file.name.rfind("/") + 1]
    # instances_val2017.json describes val2017/.
    own_folder = PurePosixPath(file.name).stem.rpartition("_")[2]
    starts = (folder, f"{folder}images/", f"{own_folder}/", f"images/{own_folder}/", "")
    result: dict[str, tuple[Sample, bool]] = {}
    sizes: list[tuple[float, float]] = []
    empty = np.zeros(0)
    for image_id, name, size in file.images:
        found = listing.find_image(name, file.name, split, [start + name for start in starts])
        key = found or folder + name
        if key in result:
            raise DataError(
                f"{listing.root / file.name}: the images {result[key][0].id!r} and {image_id!r} are both {key}. "
                "Merge them, or restore the missing file."
            )
        path = listing.root / key
        result[key] = Sample(path, image_id, empty, empty, empty, empty, empty, size), found is not None
        sizes.append(size or (image_size(path) if found else (np.inf, np.inf)))
    samples = [sample for sample, _ in result.values()]
    if corrections := attach_boxes(samples, np.array(sizes, float).reshape(-1, 2), file.table, list(result)):
        warnings.append(f"{file.name}: {corrections}")
    return result


def _id_order(value: Id) -> tuple[int, str]:
    text = str(value)
    return len(text), text


def _same_objects(first: Sample, second: Sample) -> bool:
    rows = [sorted(np.column_stack([sample.labels, sample.boxes]).round(2).tolist()) for sample in (first, second)]
    return rows[0] == rows[1]


def _parse_file(root: Path, name: str) -> CocoFile | None:
    """None where the file is other JSON."""
    path = root / name
    data = read_json(path, MAX_JSON_BYTES)
    if not isinstance(data, dict) or "images" not in data or not {"annotations", "categories"} & set(data):
        return None

    def column(section: str, key: str, convert: Callable[[Any], Any], whole: bool = False) -> list[Any]:
        """One field of every entry (`convert` gets the `whole` entry, or that field). An error names a bad one."""
        values = []
        for position, entry in enumerate(sections[section]):
            try:
                values.append(convert(entry if whole else entry.get(key)))
            except ValueError as error:
                raise DataError(
                    f"{path}, {section}[{position}], {key!r}: {error}. Mend or remove that entry."
                ) from error
        return values

    sections = {key: _section(data, key, path) for key in ("images", "annotations", "categories")}
    if "annotations" not in data and any(key.lower().startswith("annot") for key in data):
        raise DataError(f"{path} has no 'annotations', only {first_few(data)}. Rename that key.")
    image_ids, category_ids = column("images", "id", _id), column("categories", "id", _id)
    sizes = [stated_size(image.get("width"), image.get("height")) for image in sections["images"]]
    boxes = _plain_boxes(sections["annotations"])
    if boxes is None:
        boxes = np.array(column("annotations", "bbox", _box, whole=True), float).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    table = BoxTable(
        image=np.array(column("annotations", "image_id", _finder(image_ids, "images", path)), int),
        labels=np.array(column("annotations", "category_id", _finder(category_ids, "categories", path)), int),
        boxes=boxes,
        difficult=np.array([parse_flag(entry.get("difficult")) for entry in sections["annotations"]], bool),
        crowd=np.array([parse_flag(entry.get("iscrowd")) for entry in sections["annotations"]], bool),
        area=np.array(column("annotations", "area", _area), float),
    )
    categories = list(zip(category_ids, column("categories", "name", _name), strict=True))
    images = list(zip(image_ids, column("images", "file_name", _name), sizes, strict=True))
    parents = {
        name_key(parent)
        for (_, own), entry in zip(categories, sections["categories"], strict=True)
        if isinstance(parent := entry.get("supercategory"), str) and _is_other(parent, own, categories)
    }
    return CocoFile(name, categories, images, table, parents, column("images", "split", _split))


def _is_other(parent: str, own: str, categories: list[tuple[Id, str]]) -> bool:
    """COCO's `person` is its own supercategory. Roboflow's placeholder may bear the name of its only class."""
    return parent != own or sum(name == own for _, name in categories) > 1


def _split(value: Any) -> str | None:
    if value in (None, ""):
        return None
    if not isinstance(value, str):
        raise ValueError(f"{value!r:.40} is not train, val or test")
    return split_of_folders([value.strip()]) or value


def _section(data: dict[str, Any], key: str, path: Path) -> list[dict[str, Any]]:
    entries = data.get(key) or []
    if not isinstance(entries, list) or not all(type(entry) is dict for entry in entries):
        raise DataError(f"{path}: {key!r} must be a list of objects. Export the file again as COCO JSON.")
    return entries


def _id(value: Any) -> Id:
    if type(value) is float and value.is_integer():
        return int(value)
    if type(value) not in (int, str):
        raise ValueError("it is missing" if value is None else f"{value!r:.40} is not an id")
    return value


def _finder(ids: Sequence[Id], section: str, path: Path) -> Callable[[Any], int]:
    """Looks an id's position up. Tools mix 7 and "7"."""
    positions = {str(value): position for position, value in enumerate(ids)}
    if len(positions) < len(ids):
        repeated = [value for value, count in Counter(map(str, ids)).items() if count > 1]
        raise DataError(f"{path}: several {section} share the id {first_few(repeated)}. Give each its own.")
    exact = {value: position for position, value in enumerate(ids)}

    def find(value: Any) -> int:
        position = exact.get(value) if type(value) is int else None
        if position is None and (position := positions.get(str(_id(value)).strip())) is None:
            raise ValueError(f"none of the {section} has the id {value!r:.40}")
        return position

    return find


def _name(value: Any) -> str:
    if type(value) not in (str, int) or not normalize_name(str(value)):
        raise ValueError("it is missing" if value is None else f"{value!r:.40} is not a name")
    return str(value)


def _area(value: Any) -> float:
    try:
        return parse_number(value)
    except ValueError:
        return 0.0


def _box(entry: dict[str, Any]) -> list[float]:
    value, outline = entry.get("bbox"), entry.get("segmentation")
    if outline and value in (None, [], "", [0, 0, 0, 0]):
        return _mask_box(outline) if isinstance(outline, dict) else _polygon_box(outline)
    if not isinstance(value, list) or len(value) != 4:
        raise ValueError("it is missing" if value is None else f"{value!r:.60} is not [x, y, width, height]")
    return [parse_number(item) for item in value]


def _polygon_box(outline: Any) -> list[float]:
    """The box around all parts. Tools write [[x, y, ...]], [x, y, ...] or [[[x, y], ...]]."""
    values = [outline]
    for _ in range(3):
        values = [inner for value in values for inner in (value if isinstance(value, list) else [value])]
    if len(values) < 4 or len(values) % 2:
        raise ValueError("it is empty, and 'segmentation' is not a list of points")
    points = np.array([parse_number(value) for value in values]).reshape(-1, 2)
    return [*points.min(0), *np.ptp(points, axis=0)]


def _mask_box(mask: dict[str, Any]) -> list[float]:
    """The box around a run-length mask."""
    from pycocotools import mask as masks

    size, counts = mask.get("size"), mask.get("counts")
    try:
        height, width = stated_size(*size) or (0, 0)  # type: ignore[misc]
        # pycocotools checks neither, and would divide by zero or read past the text's end.
        is_whole = isinstance(counts, list) or re.fullmatch("[0-o]*[0-O]", counts or "")
        if not (0 < height * width < 1 << 31 and counts and is_whole):
            raise ValueError
        encoded = {"size": [height, width], "counts": counts}
        encoded = masks.frPyObjects(encoded, height, width) if isinstance(counts, list) else encoded
        return masks.toBbox(encoded).tolist()
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError("it is empty, and 'segmentation' is not a run-length mask") from error


def _plain_boxes(annotations: list[dict[str, Any]]) -> np.ndarray | None:
    """All the boxes in one step, where each is four finite numbers and not all zeros."""
    try:
        boxes = np.array([entry.get("bbox") for entry in annotations], float)
    except (TypeError, ValueError, OverflowError):
        return None
    is_plain = boxes.shape == (len(annotations), 4) and np.isfinite(boxes).all() and boxes.any(1).all()
    return boxes if is_plain else None
