"""IDX files, as MNIST and Fashion-MNIST come."""

import gzip
import math
import re
import struct
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from prunekit.data.catalog import Catalog, Sample
from prunekit.data.listing import Listing
from prunekit.errors import DataError

MAX_IDX_BYTES = 4 << 30
# Each image costs some 200 bytes of index, however small it is. EMNIST has 814,000.
MAX_IDX_IMAGES = 2_000_000
_CHUNK = 1 << 20

_IMAGES = re.compile(r"(?:.*[/-])?(train|t10k|test)-images[-.]idx3-ubyte(?:\.gz)?")


def read_idx(listing: Listing) -> Catalog | None:
    """None where there is no IDX file. A sample's `path` is its file of images, and its `id` the row there."""
    splits: dict[str, list[Sample]] = {}
    sources: dict[str, str] = {}
    empty, arrays = np.zeros(0), list(np.arange(256)[:, None])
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
        with _opened(path, 3) as (shape, chunks):
            deque(chunks, maxlen=0)  # to the end, so that a damaged file is named now
        labels = read_array(listing.root / label_file, 1).tolist()
        if shape[0] != len(labels):
            raise DataError(
                f"{path} has {shape[0]} images, but {label_file} has {len(labels)} labels. Copy both again."
            )
        splits[split] = [
            Sample(path, row, arrays[label], empty, empty, empty, empty) for row, label in enumerate(labels)
        ]
    samples = [sample for split in ("train", "test") for sample in splits.get(split, [])]
    if not samples:
        return None
    classes = [str(label) for label in range(max(sample.labels[0] for sample in samples) + 1)]
    return Catalog(listing.root, "idx", classes, samples, splits, [])


def read_array(path: Path, dimensions: int) -> np.ndarray:
    """The bytes of an IDX file, in its shape."""
    content = bytearray()
    with _opened(path, dimensions) as (shape, chunks):
        for chunk in chunks:
            content += chunk
    return np.frombuffer(content, np.uint8).reshape(shape)


@contextmanager
def _opened(path: Path, dimensions: int) -> Iterator[tuple[list[int], Iterator[bytes]]]:
    """An IDX file's shape, and its content in pieces. It may be gzipped, whatever its name says."""
    try:
        with path.open("rb") as raw:
            packed = raw.read(2) == b"\x1f\x8b"
        with gzip.open(path) if packed else path.open("rb") as file:
            magic, *shape = struct.unpack(f">{dimensions + 1}I", file.read(4 * dimensions + 4))
            if magic != 0x800 + dimensions or 0 in shape[1:]:
                raise DataError(f"{path} is not an IDX file of bytes in {dimensions} dimensions. Copy it again.")
            if math.prod(shape) > MAX_IDX_BYTES or shape[0] > MAX_IDX_IMAGES:
                raise DataError(
                    f"{path} declares the shape {shape}, over the limit of {MAX_IDX_IMAGES:,} images and "
                    f"{MAX_IDX_BYTES >> 30} GiB. If it is not that large, it is damaged: copy it again."
                )
            yield shape, _chunks(file.read, math.prod(shape))
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise DataError(f"{path} is truncated or damaged ({error}). Copy it again.") from error


def _chunks(read: Callable[[int], bytes], size: int) -> Iterator[bytes]:
    """Piece by piece, so that memory follows what the file holds and not what its header claims."""
    found = 0
    while found <= size and (chunk := read(_CHUNK)):
        found += len(chunk)
        yield chunk
    if found != size:
        raise ValueError(f"its header declares {size:,} bytes, but it has {'more' if found > size else f'{found:,}'}")
