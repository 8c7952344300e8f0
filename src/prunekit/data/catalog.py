"""What every reader returns, whatever the layout on disk, and how its samples get usable boxes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from prunekit.errors import escape_controls
from prunekit.utils.names import listing


@dataclass(slots=True, eq=False)
class Sample:
    """One image.

    Attributes:
        id: The COCO file's image id, or else the name that a split file would list.
        labels: Indices into `Catalog.classes`: one a box, or a single one in a classification set.
        boxes: xyxy, in pixels.
        size: The (width, height) that the annotation states.
        category_ids: The id that this image's COCO file gives to each label.
    """

    path: Path
    id: int | str
    labels: np.ndarray
    boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))
    difficult: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    crowd: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    area: np.ndarray = field(default_factory=lambda: np.zeros(0))
    size: tuple[int, int] | None = None
    category_ids: Mapping[int, int | str] | None = None


@dataclass
class Catalog:
    """A data set's index. Splits may overlap (`train` and `trainval`); `samples` has each image once."""

    root: Path
    layout: str
    classes: list[str]
    samples: list[Sample]
    splits: dict[str, list[Sample]]
    warnings: list[str]
    has_images: bool = True
    # With the placeholders that a COCO file declares, where it has any.
    declared_classes: list[str] | None = None

    @property
    def has_boxes(self) -> bool:
        return self.layout in ("voc", "coco", "yolo")

    def class_counts(self) -> dict[str, int]:
        labels = np.concatenate([sample.labels for sample in self.samples])
        return dict(zip(self.classes, np.bincount(labels, minlength=len(self.classes)).tolist(), strict=True))


def first_few(names: Iterable[object], limit: int = 5) -> str:
    """The first few distinct names, for a message."""
    return escape_controls(listing(dict.fromkeys(map(str, names)), limit))


def counted(count: int, noun: str) -> str:
    """`1 box`, `2,000 boxes`."""
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith(("x", "s")) else "s")


@dataclass
class BoxTable:
    """One row a box. `image` indexes a list of samples; `area` is 0 where the file gives none."""

    image: np.ndarray
    labels: np.ndarray
    boxes: np.ndarray
    difficult: np.ndarray
    crowd: np.ndarray
    area: np.ndarray


def attach_boxes(samples: Sequence[Sample], sizes: np.ndarray, table: BoxTable, names: Sequence[str]) -> str | None:
    """Give each sample its boxes, clipped to its (width, height). Returns one warning about all corrections."""
    first, second = table.boxes[:, :2], table.boxes[:, 2:]
    swapped = (first > second).any(1)
    ordered = np.hstack([np.minimum(first, second), np.maximum(first, second)])
    boxes = np.clip(ordered, 0, np.tile(sizes[table.image], 2))
    # In the precision of training, where a sliver would have no size.
    usable = (boxes[:, 2:].astype(np.float32) > boxes[:, :2].astype(np.float32)).all(1)
    # x + width overshoots the edge by a rounding error in many clean files.
    clipped = (np.abs(boxes - ordered) > 0.011).any(1)
    area = np.where(table.area > 0, table.area, (boxes[:, 2:] - boxes[:, :2]).prod(1))

    rows = np.flatnonzero(usable)
    rows = rows[np.argsort(table.image[rows], kind="stable")]
    bounds = np.searchsorted(table.image[rows], np.arange(len(samples) + 1)).tolist()
    labels, boxes, difficult, crowd, area = (c[rows] for c in (table.labels, boxes, table.difficult, table.crowd, area))
    for sample, start, stop in zip(samples, bounds, bounds[1:], strict=False):
        own = slice(start, stop)
        sample.labels, sample.boxes, sample.area = labels[own], boxes[own], area[own]
        sample.difficult, sample.crowd = difficult[own], crowd[own]

    faults = (
        ("Dropped {} with no size inside the image", ~usable),
        ("Clipped {} to the image", usable & clipped),
        ("Reordered the corners of {}", usable & swapped),
    )
    sentences = []
    for what, found in faults:
        if found.any():
            files = first_few(names[position] for position in np.unique(table.image[found]))
            sentences.append(f"{what.format(counted(int(found.sum()), 'box'))}: {files}.")
    return " ".join(sentences) or None
