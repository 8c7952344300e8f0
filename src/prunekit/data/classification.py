"""Data modules for classification: batches are (images, labels)."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import v2

from prunekit.data.base import ReadyDataModule, check_augmentations
from prunekit.data.catalog import Sample
from prunekit.data.formats.idx import read_array
from prunekit.data.images import load_image
from prunekit.errors import ConfigError
from prunekit.utils.files import PathLike
from prunekit.utils.options import check_fraction, check_whole

FolderAugmentation = Literal["crop", "hflip", "vflip", "color"]
IDXAugmentation = Literal["shift", "hflip"]
UNLABELLED = -1
_SHIFT = 2


class ImageFolderDataset(Dataset):
    def __init__(self, samples: Sequence[Sample], labels: np.ndarray, transform: Callable[[Any], Tensor]) -> None:
        self.samples = samples
        self.labels = labels
        self.transform = transform

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        sample = self.samples[index]
        label = int(self.labels[sample.labels[0]]) if len(sample.labels) else UNLABELLED
        return self.transform(load_image(sample.path)), label


class ImageFolderDataModule(ReadyDataModule):
    """One folder of images a class, directly under `root` or under its `train`, `val` and `test`.

    Args:
        root: The data set's folder.
        image_size: The side of the square that the network sees.
        crop_fraction: The share of the shorter side that the central crop keeps.
        mean: Subtracted from each channel, on a scale of 0 to 1. The default is ImageNet's.
        std: Divides each channel.
        augment: Random changes to the training images.
        batch_size: Images a step on each device.
    """

    layout = "folders"

    def __init__(
        self,
        root: PathLike | None = None,
        *,
        image_size: int = 224,
        crop_fraction: float = 0.875,
        mean: Sequence[float] = (0.485, 0.456, 0.406),
        std: Sequence[float] = (0.229, 0.224, 0.225),
        augment: Sequence[FolderAugmentation] = ("crop", "hflip"),
        batch_size: int = 32,
        **kwargs: Any,
    ) -> None:
        super().__init__(root, batch_size=batch_size, **kwargs)
        check_whole("image_size", image_size, least=1)
        check_fraction("crop_fraction", crop_fraction)
        if len(mean) != 3 or len(std) != 3 or min(std) <= 0:
            raise ConfigError("mean and std need three numbers each, for red, green and blue, and std above 0.")
        self.remember(
            image_size=image_size,
            crop_fraction=crop_fraction,
            mean=list(mean),
            std=list(std),
            augment=check_augmentations(augment, get_args(FolderAugmentation)),
        )

    def build_dataset(self, samples: Sequence[Sample], labels: np.ndarray, training: bool) -> ImageFolderDataset:
        options = self.hparams
        size, augment = options["image_size"], options["augment"] if training else ()
        central = [v2.Resize(round(size / options["crop_fraction"])), v2.CenterCrop(size)]
        steps = [v2.RandomResizedCrop(size)] if "crop" in augment else central
        changes = {
            "hflip": v2.RandomHorizontalFlip,
            "vflip": v2.RandomVerticalFlip,
            "color": v2.RandomPhotometricDistort,
        }
        steps += [make() for name, make in changes.items() if name in augment]
        steps += [
            v2.PILToTensor(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(options["mean"], options["std"]),
        ]
        return ImageFolderDataset(samples, labels, v2.Compose(steps))


class IDXDataset(Dataset):
    """Grey images in memory, scaled to [-1, 1]. A batch is cut and augmented in one step, not image by image."""

    def __init__(self, samples: Sequence[Sample], labels: np.ndarray, augment: Sequence[str] = ()) -> None:
        arrays = {path: read_array(path, 3) for path in {sample.path for sample in samples}}
        self.samples = samples
        self.images = torch.from_numpy(np.stack([arrays[sample.path][int(sample.id)] for sample in samples]))
        self.labels = torch.from_numpy(labels[np.concatenate([sample.labels for sample in samples])]).long()
        self.augment = augment

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[tuple[Tensor, Tensor]]:
        images = self.images[indices]
        count, height, width = images.shape
        if "shift" in self.augment:
            windows = torch.nn.functional.pad(images, (_SHIFT,) * 4).unfold(1, height, 1).unfold(2, width, 1)
            rows, columns = torch.randint(2 * _SHIFT + 1, (2, count))
            images = windows[torch.arange(count), rows, columns]
        if "hflip" in self.augment:
            images = torch.where(torch.rand(count, 1, 1) < 0.5, images.flip(2), images)
        return list(zip(images[:, None] / 127.5 - 1, self.labels[indices], strict=True))


class IDXDataModule(ReadyDataModule):
    """MNIST, Fashion-MNIST and their like: a folder of four IDX files, gzipped or not.

    Args:
        root: The data set's folder.
        augment: Random changes to the training images; `shift` moves them by up to two pixels.
        batch_size: Images a step on each device.
    """

    layout = "idx"

    def __init__(
        self,
        root: PathLike | None = None,
        *,
        augment: Sequence[IDXAugmentation] = (),
        batch_size: int = 128,
        **kwargs: Any,
    ) -> None:
        super().__init__(root, batch_size=batch_size, **kwargs)
        if self.hparams["predict_images"]:
            raise ConfigError("IDXDataModule predicts on its test split. For image files, use ImageFolderDataModule.")
        self.remember(augment=check_augmentations(augment, get_args(IDXAugmentation)))

    def build_dataset(self, samples: Sequence[Sample], labels: np.ndarray, training: bool) -> IDXDataset:
        return IDXDataset(samples, labels, self.hparams["augment"] if training else ())
