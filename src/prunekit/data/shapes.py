"""A generated detection set, for trying prunekit without any download."""

from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
from PIL import Image, ImageDraw

from prunekit.errors import ConfigError
from prunekit.utils.files import PathLike, atomic_path, write_text

SHAPES = ("circle", "square", "triangle")
Box = tuple[int, int, int, int]


def write_shapes(
    root: PathLike, *, train: int = 64, val: int = 16, test: int = 16, size: int = 96, seed: int = 0
) -> Path:
    """Write noisy images of one to four shapes, as a Pascal VOC folder. Colour says nothing about the class."""
    if size < 32:
        raise ConfigError(f"size must be at least 32 pixels, not {size}.")
    folder, random = Path(root), np.random.default_rng(seed)
    for split, count in (("train", train), ("val", val), ("test", test)):
        names = [f"{split}_{index:05}" for index in range(count)]
        for index, name in enumerate(names):
            image, objects = _scene(random, size, first=index)
            with atomic_path(folder / "JPEGImages" / f"{name}.jpg") as draft:
                image.save(draft, quality=92)
            write_text(folder / "Annotations" / f"{name}.xml", _annotation(f"{name}.jpg", size, objects))
        write_text(folder / "ImageSets" / "Main" / f"{split}.txt", "".join(f"{name}\n" for name in names))
    return folder


def _scene(random: np.random.Generator, size: int, first: int) -> tuple[Image.Image, list[tuple[str, Box]]]:
    background = random.integers(0, 70, 3) + random.integers(0, 40, (size, size, 3))
    image = Image.fromarray(background.astype(np.uint8))
    pen = ImageDraw.Draw(image)
    objects: list[tuple[str, Box]] = []
    for _ in range(4):
        side = int(random.integers(size // 5, size * 2 // 5))
        x, y = random.integers(0, size - side, 2).tolist()
        if any(x < x2 and x1 < x + side and y < y2 and y1 < y + side for _, (x1, y1, x2, y2) in objects):
            continue
        # The first shape takes turns, so that three images hold every class.
        shape = SHAPES[random.integers(3) if objects else first % 3]
        colour = tuple(random.integers(120, 256, 3).tolist())
        right, bottom = x + side - 1, y + side - 1
        if shape == "triangle":
            pen.polygon([(x, bottom), (right, bottom), ((x + right) / 2, y)], fill=colour)
        else:
            (pen.ellipse if shape == "circle" else pen.rectangle)((x, y, right, bottom), fill=colour)
        objects.append((shape, (x, y, x + side, y + side)))
    return image, objects


def _annotation(file_name: str, size: int, objects: list[tuple[str, Box]]) -> str:
    def add(parent: Element, **children: object) -> None:
        for tag, value in children.items():
            SubElement(parent, tag).text = str(value)

    top = Element("annotation")
    add(top, filename=file_name)
    add(SubElement(top, "size"), width=size, height=size, depth=3)
    for shape, (xmin, ymin, xmax, ymax) in objects:
        element = SubElement(top, "object")
        add(element, name=shape, difficult=0)
        add(SubElement(element, "bndbox"), xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax)
    return tostring(top, encoding="unicode") + "\n"
