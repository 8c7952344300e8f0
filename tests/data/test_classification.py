import gzip
import struct
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets, transforms

from prunekit.data import IDXDataModule, ImageFolderDataModule, read
from prunekit.errors import DataError
from tests.data.files import image, write


def idx(root="set", count=20, pack=gzip.compress, suffix=".gz"):
    pixels = np.random.default_rng(0).integers(1, 256, (count, 8, 8), np.uint8)
    labels = np.arange(count, dtype=np.uint8) % 4
    for split in ("train", "t10k"):
        write(
            f"{root}/{split}-images-idx3-ubyte{suffix}", pack(struct.pack(">4I", 0x803, count, 8, 8) + pixels.tobytes())
        )
        write(f"{root}/{split}-labels-idx1-ubyte{suffix}", pack(struct.pack(">2I", 0x801, count) + labels.tobytes()))
    return pixels, labels


def test_image_folder_equals_torchvisions():
    random = np.random.default_rng(0)
    for split in ("train", "valid"):
        for name in ("ant", "Zebra", "猫"):
            Image.fromarray(random.integers(0, 256, (30, 44, 3), np.uint8)).save(
                image(f"set/inner/{split}/{name}/1.png")
            )
    write("set/inner/train/ant/._1.png", b"junk")
    images, labels = next(iter(ImageFolderDataModule("set", image_size=14).val_dataloader()))
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    steps = transforms.Compose([transforms.Resize(16), transforms.CenterCrop(14), transforms.ToTensor(), normalise])
    expected = list(datasets.ImageFolder("set/inner/valid", steps))
    assert labels.tolist() == [label for _, label in expected]
    torch.testing.assert_close(images, torch.stack([pixels for pixels, _ in expected]))


def test_split_that_lacks_a_class_keeps_the_labels():
    for path in ("train/ant/1.png", "train/bee/1.png", "val/bee/1.png"):
        image(f"set/{path}")
    assert ImageFolderDataModule("set", image_size=8).dataset("val")[0][1] == 1


@pytest.mark.parametrize(
    "paths", [("images/train/1.png", "images/val/2.png"), ("train/images/1.png", "val/images/2.png")]
)
def test_yolo_folder_is_not_taken_for_classes(paths):
    for path in paths:
        image(f"set/{path}")
    with pytest.raises(DataError, match=r"it holds 2 \.png files"):
        read("set")


@pytest.mark.parametrize(("pack", "suffix"), [(gzip.compress, ".gz"), (bytes, ""), (bytes, ".gz")])
def test_idx_gives_its_pixels_and_labels(pack, suffix):
    pixels, labels = idx(pack=pack, suffix=suffix)
    data = IDXDataModule("set", val_fraction=0.25)
    images, found = next(iter(data.test_dataloader()))
    torch.testing.assert_close(images, torch.tensor(pixels[:, None] / 255 * 2 - 1).float())
    assert found.tolist() == labels.tolist()
    assert (data.num_classes, len(data.dataset("train")), len(data.dataset("val"))) == (4, 15, 5)


def test_idx_augmentation_moves_and_mirrors_each_image():
    pixels, _ = idx()
    dataset = IDXDataModule("set", val_fraction=0.1, augment=["shift", "hflip"]).dataset("train")
    padded = np.pad(pixels[dataset.samples[0].id], 2)
    windows = [padded[row : row + 8, column : column + 8] for row in range(5) for column in range(5)]
    allowed = {view.tobytes() for window in windows for view in (window, window[:, ::-1])}
    seen = {((x + 1) * 127.5).round().byte().numpy().tobytes() for x, _ in dataset.__getitems__([0] * 1000)}
    assert seen == allowed


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-5], "truncated"),
        (lambda data: data + b"0", "damaged"),
        (lambda data: b"<html>" * 9, "not an IDX file"),
        (lambda data: struct.pack(">4I", 0x803, 1 << 31, 99, 99), "over the limit"),
    ],
)
def test_damaged_idx_is_named(damage, cause, tmp_path):
    idx(pack=bytes, suffix="")
    path = tmp_path / "set/train-images-idx3-ubyte"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DataError, match=f"train-images-idx3-ubyte.*{cause}"):
        read("set")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("shape", "length"),
    [((5_000_000, 28, 28), 16_000), ((5_000_000, 1, 1), 5_000_000), ((9, 20_000, 20_000), 16_000), ((9, 0, 0), 0)],
)
def test_idx_header_that_claims_too_much_is_refused_without_the_memory(shape, length, pack):
    write("set/train-images-idx3-ubyte", pack(struct.pack(">4I", 0x803, *shape) + bytes(length)))
    write("set/train-labels-idx1-ubyte", pack(struct.pack(">2I", 0x801, shape[0]) + bytes(shape[0])))
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match="train-images-idx3-ubyte"):
            read("set")
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
