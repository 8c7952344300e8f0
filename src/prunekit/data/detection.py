"""Data modules for detection: batches are (list of images, list of targets), as torchvision's detectors take them."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import tv_tensors
from torchvision.transforms import v2

from prunekit.data.base import ReadyDataModule, check_augmentations
from prunekit.data.catalog import Sample
from prunekit.data.images import load_image
from prunekit.errors import DataError
from prunekit.utils.files import PathLike

Target = dict[str, Tensor]
Augmentation = Literal["hflip", "vflip", "color", "zoom_out", "crop"]

_AUGMENTATIONS = {
    "color": v2.RandomPhotometricDistort,
    "zoom_out": lambda: v2.RandomZoomOut(fill=(123, 117, 104)),
    "crop": v2.RandomIoUCrop,
    "hflip": v2.RandomHorizontalFlip,
    "vflip": v2.RandomVerticalFlip,
}


class DetectionDataset(Dataset):
    """Float RGB images in [0, 1] with their targets. Labels start at 1, since 0 is torchvision's background."""

    def __init__(
        self, samples: Sequence[Sample], labels: np.ndarray, *, training: bool = False, augment: Sequence[str] = ()
    ) -> None:
        self.samples = samples
        self.labels = labels
        self.training = training
        self.transforms = [make() for name, make in _AUGMENTATIONS.items() if name in augment]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        sample = self.samples[index]
        image = v2.functional.pil_to_tensor(load_image(sample.path, sample.size))
        boxes = torch.tensor(sample.boxes, dtype=torch.float32)
        target = {
            "labels": torch.tensor(self.labels[sample.labels], dtype=torch.int64) + 1,
            "difficult": torch.tensor(sample.difficult),
            "iscrowd": torch.tensor(sample.crowd),
            "area": torch.tensor(sample.area, dtype=torch.float32),
        }
        if self.training:
            image, boxes = self._augmented(image, boxes)
            # A crop leaves the boxes that it misses with no size; a crowd is a region, not an object to learn.
            usable = (boxes[:, 2:] > boxes[:, :2]).all(1) & ~target["iscrowd"]
            boxes, target = boxes[usable], {key: value[usable] for key, value in target.items()}
        return image.contiguous().float().div_(255), {"boxes": boxes, **target, "index": torch.tensor(index)}

    def _augmented(self, image: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        boxes = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=image.shape[-2:])
        for transform in self.transforms:
            if len(boxes) or not isinstance(transform, v2.RandomIoUCrop):
                image, boxes = transform(image, boxes)
        return image, boxes.as_subclass(Tensor)


class DetectionDataModule(ReadyDataModule):
    """Boxes from a Pascal VOC, a COCO or a YOLO folder, whichever `root` holds.

    Args:
        root: The data set's folder, one COCO JSON file, or a YOLO data.yaml.
        augment: Random changes to the training images.
    """

    def __init__(
        self, root: PathLike | None = None, *, augment: Sequence[Augmentation] = ("hflip",), **kwargs: Any
    ) -> None:
        super().__init__(root, **kwargs)
        self.remember(augment=check_augmentations(augment, list(_AUGMENTATIONS)))

    def build_dataset(self, samples: Sequence[Sample], labels: np.ndarray, training: bool) -> DetectionDataset:
        if len(labels) and not self.catalog.has_boxes:
            raise DataError(f"{self.catalog.root} has no boxes. To classify its images, use ImageFolderDataModule.")
        return DetectionDataset(samples, labels, training=training, augment=self.hparams["augment"])

    @staticmethod
    def collate(batch: list[Any]) -> tuple[list[Tensor], list[Target]]:
        return [image for image, _ in batch], [target for _, target in batch]


class VOCDataModule(DetectionDataModule):
    """Pascal VOC XML: a flat folder, split subfolders, or a VOCdevkit with several years."""

    layout = "voc"


class COCODataModule(DetectionDataModule):
    """COCO JSON: one file, or a folder with one file a split."""

    layout = "coco"


class YOLODataModule(DetectionDataModule):
    """YOLO text labels: a data.yaml or its folder, or a Darknet folder. Batches are as for VOC and COCO."""

    layout = "yolo"
