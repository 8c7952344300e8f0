"""Finding the images that would stop an epoch, before it starts."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from prunekit.data.images import check_image
from prunekit.data.records import Sample
from prunekit.errors import DataError

# The time goes to waiting for the disk.
_THREADS = 8
_CHUNK = 512


def image_faults(samples: Sequence[Sample]) -> list[str]:
    """One message for each image that is unreadable, cut off, or not of the size that its COCO file states."""
    chunks = [samples[start : start + _CHUNK] for start in range(0, len(samples), _CHUNK)]
    with ThreadPoolExecutor(_THREADS) as pool:
        found = pool.map(lambda chunk: list(filter(None, map(_fault, chunk))), chunks)
        return [fault for faults in found for fault in faults]


def _fault(sample: Sample) -> str | None:
    try:
        width, height = check_image(sample.path, sample.size)
    except DataError as error:
        return str(error)
    # The VOC reader opens each image itself, and warns.
    if sample.category_ids and sample.size and sample.size != (width, height):
        return (
            f"{sample.path} is {width}x{height}, but its annotation says {sample.size[0]}x{sample.size[1]}. "
            "Correct the width and height, and the boxes if the image was resized."
        )
    return None
