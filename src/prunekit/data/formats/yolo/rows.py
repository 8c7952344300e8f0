"""One YOLO label file: a class and a box or a polygon on each line, in shares of the image's size."""

import re
from pathlib import Path

from prunekit.data.formats.yolo.config import MAX_CLASSES
from prunekit.data.text import parse_number, read_lines
from prunekit.errors import DataError

MAX_LABEL_BYTES = 16 << 20

# How far past 0 and 1 a value may lie, to be clipped. A turned rectangle's corners leave the image by much.
_BOX_MARGIN, _POLYGON_MARGIN = 0.05, 0.5
# Writing a centre and a size with three decimals moves an edge by less than this.
_ROUNDING = 0.001


def read_rows(path: Path, class_count: int | None, keypoints: int) -> list[list[float]]:
    """Each object as [class, left, top, right, bottom]. A pose row has `keypoints` more values, which are dropped."""
    rows = []
    for number, line in read_lines(path, MAX_LABEL_BYTES):
        try:
            label, *values = _values(line)
            rows.append([_label(label, class_count), *_corners(values, keypoints)])
        except ValueError as error:
            raise DataError(f"{path}, line {number}: {error}. Mend or remove that line.") from error
    return rows


def looks_like_labels(path: Path) -> bool:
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
