"""Opening images the way that a person sees them: upright, and in RGB."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from prunekit.errors import DataError

_QUARTER_TURNS = (5, 6, 7, 8)
_JPEG_END = b"\xff\xd9"
_ENDINGS = {"JPEG": _JPEG_END, "MPO": _JPEG_END, "PNG": b"IEND\xaeB`\x82"}
# Above this, a header is checked against the file's length before memory is set aside for its pixels.
_MANY_PIXELS = 1 << 24


def load_image(path: Path, stated_size: tuple[int, int] | None = None) -> Image.Image:
    """The image in RGB, turned as its EXIF tag says unless `stated_size` shows that it was labelled unturned."""
    with _opened(path) as stored:
        image = _decoded(stored, path)
        if not _labelled_unturned(image, stated_size):
            image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16") or (image.mode, stored.format) == ("I", "PNG"):  # before Pillow 10.3
            # Pillow's own conversion clips at 255, which leaves a white image.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if "transparency" in image.info and image.mode == "P":
            image = image.convert("RGBA")
        return image.convert("RGB")


def image_size(path: Path, stated_size: tuple[int, int] | None = None) -> tuple[int, int]:
    """The (width, height) of what `load_image` returns, without decoding the pixels."""
    with _opened(path) as image:
        return _upright_size(image, stated_size)


def check_image(path: Path, stated_size: tuple[int, int] | None = None) -> tuple[int, int]:
    """As `image_size`, but raises DataError for a file that is cut off. A JPEG or PNG that ends well is not decoded."""
    with _opened(path) as image, path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 8, 0))
        size, ending = _upright_size(image, stated_size), _ENDINGS.get(image.format or "")
        if not (ending and file.read().endswith(ending)):
            _decoded(image, path)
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
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            _check_claimed_size(image, path)
            yield image
    except MemoryError as error:
        raise DataError(f"{path} is too large for this machine's memory. Scale it down or remove it.") from error
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(f"{path} is not a readable image ({error}). Replace or remove it.") from error
