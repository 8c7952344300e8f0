"""One COCO file's entries, checked."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from prunekit.data.boxes import BoxTable
from prunekit.data.names import name_key, normalize_name, split_of_folders
from prunekit.data.records import first_few
from prunekit.data.text import parse_flag, parse_number, read_json, stated_size
from prunekit.errors import DataError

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


def parse(root: Path, name: str) -> CocoFile | None:
    """None where the file is other JSON."""
    path = root / name
    data = read_json(path, MAX_JSON_BYTES)
    if not isinstance(data, dict) or "images" not in data or not {"annotations", "categories"} & set(data):
        return None

    def column(section: str, key: str, convert: Callable[[Any], Any], whole: bool = False) -> list[Any]:
        """One field of every entry (`convert` gets the `whole` entry, or that field). An error names a bad one."""
        values = []
        for place, entry in enumerate(sections[section]):
            try:
                values.append(convert(entry if whole else entry.get(key)))
            except ValueError as error:
                raise DataError(f"{path}, {section}[{place}], {key!r}: {error}. Mend or remove that entry.") from error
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
    """Looks an id's place up. Tools mix 7 and "7"."""
    places = {str(value): place for place, value in enumerate(ids)}
    if len(places) < len(ids):
        repeated = [value for value, count in Counter(map(str, ids)).items() if count > 1]
        raise DataError(f"{path}: several {section} share the id {first_few(repeated)}. Give each its own.")
    exact = {value: place for place, value in enumerate(ids)}

    def find(value: Any) -> int:
        place = exact.get(value) if type(value) is int else None
        if place is None and (place := places.get(str(_id(value)).strip())) is None:
            raise ValueError(f"none of the {section} has the id {value!r:.40}")
        return place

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
