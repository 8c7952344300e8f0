"""What every reader returns, whatever the layout on disk."""

from collections.abc import Iterable, Mapping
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
