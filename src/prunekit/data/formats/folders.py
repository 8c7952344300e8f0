"""Image folders: one folder a class, optionally under one folder a split."""

from collections import Counter

import numpy as np

from prunekit.data.listing import Listing
from prunekit.data.names import merge_classes, name_key, split_of_folders
from prunekit.data.records import Catalog, Sample, counted, first_few


def read_folders(listing: Listing) -> Catalog | None:
    """None where the images do not lie in two or more class folders."""
    paths = [file.split("/") for file in listing.images]
    # Past the folder that unpacking an archive adds.
    skip = 0
    while paths and all(len(p) > skip + 2 and p[skip] == paths[0][skip] for p in paths):
        if split_of_folders([paths[0][skip]]):
            break
        skip += 1
    has_splits = any(len(p) > skip + 2 and split_of_folders([p[skip]]) for p in paths)
    level = skip + has_splits
    placed, loose = [], []
    for parts in paths:
        split = split_of_folders(parts[skip : skip + 1]) if has_splits else None
        if len(parts) > level + 1 and (split or not has_splits):
            placed.append(("/".join(parts), parts[level], split))
        else:
            loose.append("/".join(parts))

    warnings: list[str] = []
    uses = Counter(name for _, name, _ in placed)
    # By code point, as torchvision's ImageFolder numbers them, so that weights trained with it fit.
    classes, labels = merge_classes({name: uses[name] for name in sorted(uses)}, warnings)
    if len(classes) < 2 or all(split_of_folders([name]) or name_key(name) == "images" for name in classes):
        return None
    if loose:
        warnings.append(f"Left out {counted(len(loose), 'image')} in no class folder: {first_few(loose)}.")
    arrays = [np.array([label]) for label in range(len(classes))]
    empty = np.zeros(0)
    samples, splits = [], dict[str, list[Sample]]()
    for file, name, split in placed:
        samples.append(Sample(listing.root / file, file, arrays[labels[name]], empty, empty, empty, empty))
        if split:
            splits.setdefault(split, []).append(samples[-1])
    return Catalog(listing.root, "folders", classes, samples, splits, warnings)
