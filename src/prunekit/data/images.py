"""Opening images the way that a person sees them: upright, and in RGB."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from prunekit.errors import DataError

_QUARTER_TURNS = (5, 6, 7, 8)


def load_image(path: Path, stated_size: tuple[int, int] | None = None) -> Image.Image:
    """The image in RGB, turned as its EXIF tag says unless `stated_size` shows that it was labelled unturned."""
    with _opened(path) as image:
        if not _labelled_unturned(image, stated_size):
            image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):
            # Pillow's own conversion clips at 255, which leaves a white image.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if "transparency" in image.info and image.mode == "P":
            image = image.convert("RGBA")
        return image.convert("RGB")


def image_size(path: Path, stated_size: tuple[int, int] | None = None) -> tuple[int, int]:
    """The (width, height) of what `load_image` returns, without decoding the pixels."""
    with _opened(path) as image:
        width, height = image.size
        turned = _is_turned(image) and not _labelled_unturned(image, stated_size)
        return (height, width) if turned else (width, height)


def _is_turned(image: Image.Image) -> bool:
    # The base class's method: the PNG one decodes the whole image to look for a late EXIF chunk.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _QUARTER_TURNS


def _labelled_unturned(image: Image.Image, stated_size: tuple[int, int] | None) -> bool:
    return stated_size == image.size and image.width != image.height and _is_turned(image)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(f"{path} is not a readable image ({error}). Replace or remove it.") from error
