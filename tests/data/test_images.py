import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, features

from prunekit.cli import main
from prunekit.data import ImageFolderDataModule, VOCDataModule, read, write_shapes
from prunekit.data.images import load_image
from prunekit.errors import DataError
from tests.data.files import voc, voc_object, voc_xml, write

BOX = (8, 16, 24, 40)


def upright():
    """A white box on black, 32 wide and 48 high."""
    picture = Image.new("RGB", (32, 48))
    picture.paste("white", BOX)
    return picture


def bright_box(image):
    rows, columns = torch.nonzero(image.mean(0) > 0.5).T
    return [columns.min().item(), rows.min().item(), columns.max().item() + 1, rows.max().item() + 1]


def only_sample(split="test", augment=()):
    write(f"set/ImageSets/Main/{split}.txt", "a")
    return VOCDataModule("set", augment=augment).dataset(split)[0]


@pytest.mark.parametrize(
    ("size", "box"),
    [((32, 48), BOX), ((0, 0), BOX), ((48, 32), (16, 8, 40, 24))],
    ids=["labelled upright", "no size", "labelled as stored"],
)
def test_boxes_land_on_the_object_under_exif_orientation_6(size, box):
    write("set/a.xml", voc_xml(voc_object(box=box), size=size))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright().transpose(Image.Transpose.ROTATE_90).save("set/a.jpg", exif=exif, quality=95)
    image, target = only_sample()
    assert target["boxes"].tolist() == [bright_box(image)] == [list(box)]


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK", "1", "I;16"])
def test_every_mode_gives_an_rgb_tensor(mode):
    write("set/a.xml", voc_xml(voc_object(box=BOX), size=(32, 48)))
    grey = np.asarray(upright().convert("L"), np.uint16)
    picture = Image.fromarray(grey * 255 + 255) if mode == "I;16" else upright().convert(mode)
    picture.save("set/a.jpg" if mode == "CMYK" else "set/a.png")
    image, target = only_sample()
    assert image.shape == (3, 48, 32)
    assert target["boxes"].tolist() == [bright_box(image)]


def test_augmented_boxes_follow_the_object():
    write("set/a.xml", voc_xml(voc_object(box=(2, 4, 18, 30)), size=(32, 48)))
    picture = Image.new("RGB", (32, 48))
    picture.paste("white", (2, 4, 18, 30))
    picture.save("set/a.png")
    seen = set()
    for _ in range(12):
        image, target = only_sample("train", ["hflip", "vflip", "zoom_out", "crop"])
        assert target["boxes"].tolist() == [bright_box(image)]
        seen.add(tuple(bright_box(image)))
    assert len(seen) > 6


def test_damaged_image_is_named():
    write(voc(a=voc_xml(voc_object())) / "JPEGImages/a.jpg", b"")
    with pytest.raises(DataError, match=r"a\.jpg is not a readable image"):
        read("set")


def test_generated_shapes_fill_their_boxes_as_their_class_says():
    data = VOCDataModule(write_shapes("set", train=1, val=1, test=6))
    filled = {"square": 1.0, "circle": np.pi / 4, "triangle": 0.5}
    for image, target in data.dataset("test"):
        for (left, top, right, bottom), label in zip(target["boxes"].int(), target["labels"], strict=True):
            share = (image[:, top:bottom, left:right].mean(0) > 0.42).float().mean()
            assert share == pytest.approx(filled[data.classes[label - 1]], abs=0.08)


def photo(kind, **options):
    buffer = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 40, 3), np.uint8)).save(buffer, kind, **options)
    return buffer.getvalue()


def class_folders(content, split="train"):
    for name in ("train/ant/1.png", "train/bee/2.png", "val/ant/3.png"):
        write(f"set/{name}", photo("PNG"))
    return write(f"set/{split}/bee/odd.jpg", content)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0, "quality": 100}])
@pytest.mark.parametrize("change", [lambda data: data[:-2], lambda data: data[:-1], lambda data: data + b"trailer"])
def test_jpeg_that_lacks_only_its_end_marker_has_all_its_pixels(options, change):
    whole = photo("JPEG", **options)
    path = class_folders(change(whole))
    assert load_image(path).tobytes() == Image.open(io.BytesIO(whole)).tobytes()
    assert len(list(ImageFolderDataModule("set", image_size=8).dataset("train"))) == 3


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize(
    "content",
    [b"", b"<html>", photo("JPEG")[:-12], photo("JPEG", progressive=True)[:-200]]
    + [photo(kind)[:-300] for kind in ("JPEG", "PNG", "BMP", "WEBP", "TIFF")],
    ids=len,
)
def test_image_that_is_cut_off_is_named_before_training(content, split, capsys):
    class_folders(content, split)
    with pytest.raises(DataError, match=r"odd\.jpg is not a readable image"):
        ImageFolderDataModule("set").train_dataloader()
    assert main(["data", "set"]) == 0
    assert "odd.jpg is not a readable image" in capsys.readouterr().out


def test_small_image_whose_header_claims_many_pixels_is_refused_unread():
    content = bytearray(photo("JPEG"))
    struct.pack_into(">2H", content, content.index(b"\xff\xc0") + 5, 9000, 9000)
    with pytest.raises(DataError, match="claims 9000x9000 pixels"):
        load_image(write("odd.jpg", bytes(content)))


RAMP = np.arange(256).reshape(16, 16)
DEEP = {
    "0 to 1.tif": (RAMP / 255).astype(np.float32),
    "0 to 255.tif": RAMP.astype(np.float32),
    "32 bits.tif": (RAMP * 257).astype(np.int32),
    "8 of 16 bits.png": RAMP.astype(np.uint16),
    "12 of 16 bits.png": (RAMP * 16 + 7).astype(np.uint16),
    "16 bits.tif": (RAMP * 257).astype(np.uint16),
    "alpha.png": np.dstack([0 * RAMP, 255 - RAMP]).astype(np.uint8),
}


@pytest.mark.parametrize("name", DEEP)
def test_deep_or_transparent_image_gives_its_picture(name):
    Image.fromarray(DEEP[name]).save(name)
    np.testing.assert_array_equal(load_image(Path(name)), np.dstack([RAMP] * 3))


def colour_png(values):
    """With 16 bits a channel, which Pillow does not write."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in np.dstack([values] * 3))
    chunks = (b"IHDR" + struct.pack(">2I5B", 16, 16, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)


def float_tiff(values):
    Image.fromarray(values.astype(np.float32)).save(buffer := io.BytesIO(), "TIFF")
    return buffer.getvalue()


@pytest.mark.parametrize(
    "content",
    [colour_png(RAMP), float_tiff(RAMP / 50), float_tiff(RAMP - 1000), float_tiff(RAMP * np.nan)],
    ids=["8 of 16 bits in colour", "metres", "negative", "nan"],
)
def test_image_whose_range_is_unknown_is_named_before_training(content):
    class_folders(content)
    with pytest.raises(DataError, match=r"odd\.jpg is not a readable image \(its (values run|16-bit colours)"):
        ImageFolderDataModule("set").train_dataloader()


def test_colours_that_fill_their_16_bits_are_read():
    np.testing.assert_array_equal(load_image(write("a.png", colour_png(RAMP * 257))), np.dstack([RAMP] * 3))


@pytest.mark.parametrize(("suffix", "codec"), [("avif", "avif"), ("jp2", "jpg_2000")])
def test_newer_image_types_are_read_and_unread_ones_are_named(suffix, codec):
    if not features.check(codec):
        pytest.skip(f"this Pillow has no {codec}")
    write("set/a.xml", voc_xml(voc_object(box=BOX), size=(32, 48)))
    upright().save(path := Path(f"set/a.{suffix}"))
    image, target = only_sample()
    assert target["boxes"].tolist() == [bright_box(image)]
    write("set/b.HEIC", b"")
    assert "of a type that is not read: b.HEIC" in read("set").warnings[0]
    with pytest.raises(DataError, match="not a readable image"):
        load_image(write(path, path.read_bytes()[:-20]))
