"""IDX files, as MNIST and Fashion-MNIST come."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from prunekit.data.listing import Listing
from prunekit.data.records import Catalog, Sample
from prunekit.errors import DataError

MAX_IDX_BYTES = 4 << 30

_IMAGES = re.compile(r"(?:.*[/-])?(train|t10k|test)-images[-.]idx3-ubyte(?:\.gz)?")


def read_idx(listing: Listing) -> Catalog | None:
    """None where there is no IDX file. A sample's `path` is its file of images, and its `id` the row there."""
    splits: dict[str, list[Sample]] = {}
    sources: dict[str, str] = {}
    empty = np.zeros(0)
    for file in listing.files:
        if not (found := _IMAGES.fullmatch(file)):
            continue
        split, unpacked = "train" if found[1] == "train" else "test", file.removesuffix(".gz")
        if sources.setdefault(split, unpacked) != unpacked:
            raise DataError(f"{listing.root} has two {split} sets: {sources[split]} and {file}. Keep one.")
        if split in splits:
            continue
        path, name = listing.root / file, re.sub(r"images([-.])idx3", r"labels\1idx1", unpacked)
        label_file = next((other for other in (name, f"{name}.gz") if other in listing.files), None)
        if label_file is None:
            raise DataError(f"{path} has no labels: {name} is missing.")
        labels = read_array(listing.root / label_file, 1).astype(int)[:, None]
        if (images := len(read_array(path, 3))) != len(labels):
            raise DataError(f"{path} has {images} images, but {label_file} has {len(labels)} labels. Copy them again.")
        splits[split] = [Sample(path, row, label, empty, empty, empty, empty) for row, label in enumerate(labels)]
    samples = [sample for split in ("train", "test") for sample in splits.get(split, [])]
    if not samples:
        return None
    classes = [str(label) for label in range(max(sample.labels[0] for sample in samples) + 1)]
    return Catalog(listing.root, "idx", classes, samples, splits, [])


def read_array(path: Path, dimensions: int) -> np.ndarray:
    """The bytes of an IDX file, in its shape. It may be gzipped, whatever its name says."""
    try:
        with path.open("rb") as raw:
            packed = raw.read(2) == b"\x1f\x8b"
        with gzip.open(path) if packed else path.open("rb") as file:
            magic, *shape = struct.unpack(f">{dimensions + 1}I", file.read(4 * dimensions + 4))
            if magic != 0x800 + dimensions:
                raise DataError(f"{path} is not an IDX file of bytes in {dimensions} dimensions. Copy it again.")
            if (size := math.prod(shape)) > MAX_IDX_BYTES:
                raise DataError(f"{path} declares the shape {shape}, over the limit of {MAX_IDX_BYTES >> 30} GiB.")
            return np.frombuffer(bytearray(file.read(size + 1)), np.uint8).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise DataError(f"{path} is truncated or damaged ({error}). Copy it again.") from error
