"""COCO JSON: one file, or one file a split."""

import gc
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath

import numpy as np

from prunekit.data.boxes import attach_boxes
from prunekit.data.formats.coco.parsing import CocoFile, Id, parse
from prunekit.data.images import image_size
from prunekit.data.listing import Listing
from prunekit.data.lists.splits import add_listed_splits
from prunekit.data.names import merge_classes, name_key, split_of_file, split_of_folders
from prunekit.data.records import Catalog, Sample, counted, first_few
from prunekit.errors import DataError

_BACKGROUND = re.compile(r"_*(background|bg)_*|n/a")


def read_coco(listing: Listing, only: str | None = None) -> Catalog | None:
    """The folder's COCO files, or `only` that one. None where there is none."""
    names = [only] if only else listing.ending(".json")
    # COCO's own download keeps captions and keypoints of the same images beside the boxes.
    if any(PurePosixPath(name).name.startswith("instances") for name in names):
        names = [
            n for n in names if not PurePosixPath(n).name.startswith(("captions", "person_", "stuff_", "panoptic_"))
        ]
    with _without_cycle_collection():
        files = [file for name in names if (file := parse(listing.root, name))]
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
