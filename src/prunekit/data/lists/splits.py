"""Giving a catalog the splits that lists state."""

from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from prunekit.data.catalog import Catalog, Sample, counted, first_few
from prunekit.data.listing import Listing
from prunekit.data.lists.entries import Entry, Lists, list_files, names_splits, read_lists
from prunekit.errors import DataError


def add_listed_splits(listing: Listing, catalog: Catalog, annotations: Sequence[str] = ()) -> None:
    """For a detection set, whose labels stand in `annotations`: look for lists of splits, and follow them."""
    own = set(annotations)
    files = [file for file in list_files(listing) if file not in own and _may_list_splits(file)]
    if not files:
        return
    start = f"{catalog.root.as_posix()}/"
    samples = {sample.path.as_posix().removeprefix(start): sample for sample in catalog.samples}
    lists = read_lists(listing, files, list(samples), catalog.warnings)
    if listing.is_partial:
        lists.unread_splits.clear()  # one file was named, and its neighbours may be another data set's
    apply_splits(catalog, samples, lists)


def _may_list_splits(file: str) -> bool:
    if file.lower().endswith(".json"):
        return "split" in PurePosixPath(file).name.lower()  # train.json holds annotations
    return names_splits(file) or file.lower().endswith((".csv", ".tsv"))


def apply_splits(catalog: Catalog, samples: Mapping[str, Sample], lists: Lists) -> None:
    """Move each listed image into its stated split. `samples` has them by their paths below the root."""
    entries = [entry for entry in lists.entries if entry.split and entry.image in samples]
    # Food-101 has each list twice, as text and as JSON.
    read = {entry.file.rpartition(".")[0] for entry in entries}
    if unread := [file for file in lists.unread_splits if file.rpartition(".")[0] not in read]:
        message = f"{first_few(unread)} seems to state splits, but not as names of these images with train, val or test"
        if not catalog.splits and not entries:
            raise DataError(
                f"{catalog.root}: {message}. Write train.txt and val.txt with one image's path a line, "
                "or move the file away to have a seeded split."
            )
        catalog.warnings.append(f"{message}, and is not used.")
    if not entries:
        return

    stated: dict[Sample, set[str]] = {}
    for entry, split in zip(entries, _split_names(entries), strict=True):
        stated.setdefault(samples[entry.image], set()).add(split)
    moved = []
    for name, members in list(catalog.splits.items()):
        # `trainval` in a list agrees with a folder `train`.
        leaving = {s for s in members if s in stated and not any(name in split for split in stated[s])}
        moved += [sample.path.name for sample in members if sample in leaving and name != "trainval"]
        catalog.splits[name] = [sample for sample in members if sample not in leaving]
        if leaving and not catalog.splits[name]:
            del catalog.splits[name]
    files = first_few(entry.file for entry in entries)
    if moved:
        catalog.warnings.append(
            f"Followed {files} for {counted(len(moved), 'image')} whose folder or file names another split: "
            f"{first_few(moved)}."
        )
    for sample in catalog.samples:
        for split in sorted(stated.get(sample, ())):
            catalog.splits.setdefault(split, []).append(sample)
    catalog.splits = {name: list(dict.fromkeys(members)) for name, members in catalog.splits.items()}
    placed = {sample for members in catalog.splits.values() for sample in members}
    spare = [sample.path.name for sample in catalog.samples if sample not in placed]
    if spare and not {"train", "trainval"}.isdisjoint(catalog.splits):
        catalog.warnings.append(f"No split in {files} has {counted(len(spare), 'image')}: {first_few(spare)}.")


def _split_names(entries: list[Entry]) -> list[str]:
    """Folds (`train1.txt`, `train2.txt`) must not be joined, so each keeps its file's name: `train1`."""
    sources: dict[str | None, set[str]] = {}
    for entry in entries:
        sources.setdefault(entry.split, set()).add(entry.file.rpartition(".")[0])
    trained = {entry.image for entry in entries if entry.split == "train"}
    overlap = any(entry.image in trained for entry in entries if entry.split in ("val", "test"))
    if len(sources.get("train", ())) < 2 or not overlap:
        return [str(entry.split) for entry in entries]
    names = {}
    for split, files in sources.items():
        stems = {file: PurePosixPath(file).name for file in files}
        for file, stem in stems.items():
            own = stem if len(set(stems.values())) == len(files) else file.replace("/", "-")
            shared = sum(file in others for others in sources.values()) > 1
            names[split, file] = str(split) if len(files) == 1 else f"{own}-{split}" if shared else own
    return [names[entry.split, entry.file.rpartition(".")[0]] for entry in entries]
