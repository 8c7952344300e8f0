"""Making annotated boxes usable, all of a data set's at once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prunekit.data.records import Sample, counted, first_few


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
            files = first_few(names[place] for place in np.unique(table.image[found]))
            sentences.append(f"{what.format(counted(int(found.sum()), 'box'))}: {files}.")
    return " ".join(sentences) or None
