"""Choosing the training, validation and test images from the splits that a data set has."""

import hashlib
from collections.abc import Sequence

from prunekit.data.catalog import Catalog, Sample, first_few
from prunekit.data.names import split_of_file
from prunekit.errors import ConfigError, DataError, warn

SplitNames = str | list[str] | None
DEFAULT_HOLD_OUT = 0.1
_CHOOSE = "Choose with --data.train_split, --data.val_split and --data.test_split."


def choose_splits(
    catalog: Catalog,
    *,
    train: SplitNames = None,
    val: SplitNames = None,
    test: SplitNames = None,
    val_fraction: float | None = None,
    seed: int = 0,
) -> dict[str, list[Sample]]:
    """The `train`, `val` and `test` images. `test` is empty where the data has splits, but no such split."""
    if val_fraction is not None and not 0 < val_fraction < 1:
        raise ConfigError(f"val_fraction must lie between 0 and 1, not {val_fraction}.")
    if val and val_fraction:
        raise ConfigError("Give val_split or val_fraction, not both.")
    train_set = _named(catalog, train, "train", "trainval")
    val_set = [] if val_fraction else _named(catalog, val, "val")
    test_set = _named(catalog, test, "test")

    if not train_set:
        if empty := [name for name in catalog.splits if name.rpartition("/")[2] in ("train", "trainval")]:
            raise DataError(f"The split {empty[0]!r} of {catalog.root} lists no annotated image. Mend its list.")
        if folds := [name for name in catalog.splits if split_of_file(name) in ("train", "trainval")]:
            raise DataError(f"{catalog.root} has no split 'train', but {first_few(folds)}. {_CHOOSE}")
        held = {*val_set, *test_set}
        train_set = [sample for sample in catalog.samples if sample not in held]
        if others := [name for name, members in catalog.splits.items() if not held.issuperset(members)]:
            warn(f"{catalog.root} has no train split, so {first_few(others)} is trained on. {_CHOOSE}")
        if not catalog.splits and len(train_set) > 2:
            train_set, test_set = _hold_out(catalog, train_set, DEFAULT_HOLD_OUT, seed)
            warn(f"{catalog.root} has no splits: {len(test_set)} images are held out for test (split_seed={seed}).")
    # coco128 and many a data.yaml name one folder for every split.
    if len(train_set) > 2 and set(train_set) == set(test_set):
        train_set, test_set = _hold_out(catalog, train_set, DEFAULT_HOLD_OUT, seed)
        val_set = [] if set(val_set) == {*train_set, *test_set} else val_set
        warn(f"{catalog.root} tests on its training images: {len(test_set)} are held out instead (split_seed={seed}).")
    if len(train_set) > 1 and set(train_set) == set(val_set):
        train_set, val_set = _hold_out(catalog, train_set, DEFAULT_HOLD_OUT, seed)
        warn(
            f"{catalog.root} validates on its training images: {len(val_set)} are held out instead (split_seed={seed})."
        )
    for name, held_out in (("test", test_set), ("validation", val_set)):
        if shared := set(train_set) & set(held_out):
            warn(
                f"{len(shared)} {name} images are in the training split too, and are left out of training: "
                f"{first_few(sorted(sample.path.name for sample in shared))}."
            )
            train_set = [sample for sample in train_set if sample not in shared]
    if not val_set and len(train_set) > 1:
        train_set, val_set = _hold_out(catalog, train_set, val_fraction or DEFAULT_HOLD_OUT, seed)
        if val_fraction is None:
            spare = [name for name in catalog.splits if not split_of_file(name)]
            warn(
                f"{catalog.root} has no val split: {len(val_set)} training images are held out (split_seed={seed})."
                + (f" It has {first_few(spare)}. {_CHOOSE}" if spare else "")
            )
    return {"train": train_set, "val": val_set, "test": test_set}


def _named(catalog: Catalog, names: SplitNames, *defaults: str) -> list[Sample]:
    if not names:
        found = (_matching(catalog, name) for name in defaults)
        return next((samples for samples in found if samples), [])
    samples: list[Sample] = []
    for name in [names] if isinstance(names, str) else names:
        if not (matching := _matching(catalog, name)):
            raise DataError(f"{catalog.root} has no split {name!r}. It has: {first_few(catalog.splits, 20) or 'none'}.")
        samples += matching
    return list(dict.fromkeys(samples))


def _matching(catalog: Catalog, name: str) -> list[Sample]:
    """`trainval` stands for `VOC2007/trainval` and `VOC2012/trainval` together."""
    keys = [key for key in catalog.splits if key == name or key.endswith(f"/{name}")]
    return list(dict.fromkeys(sample for key in keys for sample in catalog.splits[key]))


def _hold_out(
    catalog: Catalog, samples: Sequence[Sample], fraction: float, seed: int
) -> tuple[list[Sample], list[Sample]]:
    # Ranking by a hash of the name gives the same split on every machine, in any listing order.
    def rank(sample: Sample) -> bytes:
        name = f"{seed}/{sample.id}" if catalog.layout != "coco" else f"{seed}/{sample.path.name}"
        return hashlib.sha256(name.encode(errors="surrogateescape")).digest()

    count = min(max(1, round(fraction * len(samples))), len(samples) - 1)
    held = set(sorted(samples, key=rank)[:count])
    return [s for s in samples if s not in held], [s for s in samples if s in held]
