"""Opening images as a person sees them, upright and in RGB, and finding those that would stop an epoch."""

import errno
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from prunekit.data.catalog import Sample
from prunekit.errors import DataError

_QUARTER_TURNS = (5, 6, 7, 8)
_JPEG_END = b"\xff\xd9"
_ENDINGS = {"JPEG": _JPEG_END, "MPO": _JPEG_END, "PNG": b"IEND\xaeB`\x82"}
# Above this, a header is checked against the file's length before memory is set aside for its pixels.
_MANY_PIXELS = 1 << 24
# Resampling leaves values a little outside 0 to 1.
_OVERSHOOT = 0.25
# The time goes to waiting for the disk.
_THREADS = 8
_CHUNK = 512


def load_image(path: Path, stated_size: tuple[int, int] | None = None) -> Image.Image:
    """The image in RGB, turned as its EXIF tag says unless `stated_size` shows that it was labelled unturned."""
    with _opened(path) as stored:
        has_deep_colours = _has_deep_colours(stored)
        image = _decoded(stored, path)
        if not _labelled_unturned(image, stated_size):
            image = ImageOps.exif_transpose(image)
        return _in_rgb(image, has_deep_colours)


def image_size(path: Path, stated_size: tuple[int, int] | None = None) -> tuple[int, int]:
    """The (width, height) of what `load_image` returns, without decoding the pixels."""
    with _opened(path) as image:
        return _upright_size(image, stated_size)


def check_image(path: Path, stated_size: tuple[int, int] | None = None) -> tuple[int, int]:
    """As `image_size`, but raises DataError where `load_image` would. A JPEG or PNG that ends well is not decoded."""
    with _opened(path) as image, path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 8, 0))
        size, ending = _upright_size(image, stated_size), _ENDINGS.get(image.format or "")
        has_deep_colours = _has_deep_colours(image)
        if has_deep_colours or not (ending and file.read().endswith(ending)):
            _in_rgb(_decoded(image, path), has_deep_colours)
        return size


def _decoded(image: Image.Image, path: Path) -> Image.Image:
    """The image with its pixels read. Cameras and downloads leave JPEGs that lack only their end marker."""
    try:
        image.load()
    except OSError:
        if image.format not in ("JPEG", "MPO"):
            raise
        # The marker alone would also hide a real cut, as grey. If no pixel depends on the filler, none is missing.
        content = path.read_bytes().removesuffix(b"\xff")
        first, second = (Image.open(BytesIO(content + filler * 64 + _JPEG_END)) for filler in (b"\x00", b"\xaa"))
        if first.tobytes() != second.tobytes():
            raise
        return first
    return image


def _has_deep_colours(image: ImageFile.ImageFile) -> bool:
    """Whether Pillow will keep only the high byte of 16-bit channels. It tells only before it has decoded them."""
    return len(image.getbands()) > 1 and any(re.search(";16[BLN]", str(tile[3])) for tile in image.tile)


def _in_rgb(image: Image.Image, has_deep_colours: bool) -> Image.Image:
    """Pillow's own conversion clips deep values and drops alpha, and either can leave a blank image."""
    if image.mode == "F" or image.mode.startswith("I"):
        return Image.fromarray(_in_8_bits(np.asarray(image))).convert("RGB")
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    image = image.convert("RGB")
    if alpha and (colours := image.getcolors(1)):
        # A drawing in one colour on a transparent ground has its picture in the alpha channel.
        ground = "white" if sum(colours[0][1]) < 384 else "black"  # type: ignore[arg-type]
        image = Image.composite(image, Image.new("RGB", image.size, ground), alpha)
    if has_deep_colours and np.asarray(image).max() < 16:
        raise ValueError("its 16-bit colours are all under 4,096, and would read as black: save it with 8 bits")
    return image


def _in_8_bits(values: np.ndarray) -> np.ndarray:
    """Grey values of 16 or 32 bits. Files seldom state their range, so it is the least usual one that holds them."""
    low, high = float(values.min()), float(values.max())
    if values.dtype.kind == "f" and low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT:
        return (values.clip(0, 1) * 255).round().astype(np.uint8)
    # Fractions up to 5 are depths or the like, and not dark grey on a scale to 255.
    is_measurement = values.dtype.kind == "f" and high < 32
    for bits in (8, 10, 12, 16):
        if low >= 0 and high < 1 << bits and not is_measurement:
            return (values.astype(np.uint16) >> (bits - 8)).astype(np.uint8)
    raise ValueError(f"its values run from {low:g} to {high:g}: scale them to 0 to 1, or to 0 to 255")


def _upright_size(image: Image.Image, stated_size: tuple[int, int] | None) -> tuple[int, int]:
    turned = _is_turned(image) and not _labelled_unturned(image, stated_size)
    return (image.height, image.width) if turned else image.size


def _check_claimed_size(image: Image.Image, path: Path) -> None:
    # Deflate packs at most 1,032 bytes into one, and a byte may be 8 pixels of one channel. JPEG packs less.
    most = 1032 * (8 if len(image.getbands()) == 1 and image.format != "JPEG" else 1)
    pixels = image.width * image.height
    if pixels > _MANY_PIXELS and pixels > most * (length := path.stat().st_size):
        raise ValueError(f"its header claims {image.width}x{image.height} pixels in {length:,} bytes")


def _is_turned(image: Image.Image) -> bool:
    # The base class's method: the PNG one decodes the whole image to look for a late EXIF chunk.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _QUARTER_TURNS


def _labelled_unturned(image: Image.Image, stated_size: tuple[int, int] | None) -> bool:
    return stated_size == image.size and image.width != image.height and _is_turned(image)


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    try:
        with Image.open(path) as image:
            _check_claimed_size(image, path)
            yield image
    except (OSError, SyntaxError, ValueError, RuntimeError, Image.DecompressionBombError) as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOMEM, errno.EMFILE, errno.ENFILE):
            raise
        raise DataError(f"{path} is not a readable image ({error}). Replace or remove it.") from error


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
