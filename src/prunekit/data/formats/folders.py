"""Images for classification: one folder a class, optionally under one folder a split, or a list of their labels."""

from collections import Counter

import numpy as np

from prunekit.data.catalog import Catalog, Sample, counted, first_few
from prunekit.data.listing import Listing
from prunekit.data.lists.entries import list_files, read_lists
from prunekit.data.lists.labels import stated_classes
from prunekit.data.lists.splits import apply_splits
from prunekit.data.names import IMAGE_FOLDERS, merge_classes, split_of_file, split_of_folders
from prunekit.errors import DataError

Folder = tuple[str, ...]


def read_folders(listing: Listing) -> Catalog | None:
    """None where neither folders nor lists give the images two or more classes."""
    warnings: list[str] = []
    homes = {image: tuple(image.split("/")[:-1]) for image in listing.images}
    roles = _folder_roles(set(homes.values()))
    folders = {image: name for image, home in homes.items() if (name := roles[home][1])}
    lists = read_lists(listing, list_files(listing), listing.images, warnings)
    names, order = stated_classes(listing.root, folders, lists.entries, warnings)

    unlabelled = [image for image in homes if image not in names]
    unread = f"{first_few(lists.unread_labels)} may state their labels, but not as one image and one class a line."
    if lists.unread_labels and any(not names or roles[homes[image]][0] in ("train", "val") for image in unlabelled):
        raise DataError(
            f"{listing.root} has {counted(len(unlabelled), 'image')} in no class folder: {first_few(unlabelled)}. "
            f"{unread} Write a labels.csv with the columns `image,label`, or put each image in its class's folder. "
            "Boxes are read from VOC, COCO or YOLO files, not from a list: export them as one of those."
        )
    uses = Counter(names.values())
    classes, labels = merge_classes({name: uses[name] for name in order}, warnings)
    if len(classes) < 2:
        return None
    if unlabelled:
        message = f"Left out {counted(len(unlabelled), 'image')} in no class folder: {first_few(unlabelled)}."
        warnings.append(f"{message} {unread}" if lists.unread_labels else message)

    arrays, empty = [np.array([label]) for label in range(len(classes))], np.zeros(0)
    samples, splits = dict[str, Sample](), dict[str, list[Sample]]()
    for image in filter(names.__contains__, homes):
        samples[image] = Sample(listing.root / image, image, arrays[labels[names[image]]], empty, empty, empty, empty)
        split, folder = roles[homes[image]]
        # A folder `test` that turned out to be no class is a split.
        if not split and folder and folder != names[image]:
            split = split_of_folders([folder])
        if split:
            splits.setdefault(split, []).append(samples[image])
    catalog = Catalog(listing.root, "folders", classes, list(samples.values()), splits, warnings)
    apply_splits(catalog, samples, lists)
    return catalog


def _folder_roles(folders: set[Folder]) -> dict[Folder, tuple[str | None, str | None]]:
    """The split and the class that each folder of images stands for."""
    # Past the folder that unpacking an archive adds.
    level = 0
    while len(tops := {f[level] for f in folders if len(f) > level}) == 1 and not split_of_folders(tops):
        level += 1
    splits = {top: split_of_folders([top]) for top in tops}
    worded = {top: split_of_file(top) for top in tops}
    if all(worded.values()) and (len(set(worded.values())) > 1 or all(splits.values())):
        splits = worded  # `seg_train` and `seg_test`, or `train` and `test` with no class folders
    elif not any(len(f) > level + 1 and splits[f[level]] for f in folders):
        splits = {}  # `train` may be a class

    parts: dict[str | None, list[Folder]] = {}
    roles: dict[Folder, tuple[str | None, str | None]] = dict.fromkeys(folders, (None, None))
    for folder in folders:
        if len(folder) > level and (not splits or splits[folder[level]]):
            parts.setdefault(folder[level] if splits else None, []).append(folder)
    for top, own in parts.items():
        depth = level + bool(top)
        # `val/images/1.jpg` and `test/test/1.jpg` name no class.
        while top and _only_holds_images({f[depth] for f in own if len(f) > depth}, top):
            depth += 1
        roles.update({f: (splits[top] if top else None, f[depth] if len(f) > depth else None) for f in own})
    return roles


def _only_holds_images(names: set[str], split_folder: str) -> bool:
    return len(names) == 1 and min(names).lower() in (*IMAGE_FOLDERS, split_folder.lower())
