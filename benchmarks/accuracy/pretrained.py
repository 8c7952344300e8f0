"""The cases that start from pretrained models: flowers, with fine-tuning, and an ImageNet sample, without."""

import csv
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms.v2 import functional as transforms

from benchmarks.accuracy.problems import ImageClassifier
from prunekit.tasks import ClassificationTask

_FLOWERS_EPOCH = 69  # steps


class _Logits(nn.Module):
    """A transformers classifier that returns a tensor."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images).logits


@dataclass
class Pretrained(ImageClassifier):
    size: int = 224

    source: ClassVar[str]  # on the Hugging Face hub
    classes: ClassVar[int]
    mean_and_std: ClassVar = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    timing_batch = 8

    def network(self) -> nn.Module:
        """With the pretrained weights, and a new last layer where the classes differ."""
        if self.source.startswith("timm/"):
            import timm

            return timm.create_model(self.source.removeprefix("timm/"), pretrained=True, num_classes=self.classes)
        from transformers import AutoModelForImageClassification

        return _Logits(AutoModelForImageClassification.from_pretrained(self.source, num_labels=self.classes))

    def _task(self, *, fresh: bool, **options: Any) -> LightningModule:
        task = ClassificationTask("small_resnet", self.classes, weight_decay=0.02, **options)
        task.net = self.network() if fresh else task.net
        return task

    def _read(self, labelled: Iterable[tuple[Path, int]]) -> tuple[Tensor, Tensor]:
        paths, labels = zip(*labelled, strict=True)
        images = (decode_image(str(path), ImageReadMode.RGB) for path in paths)
        resized = [transforms.resize(image, [self.size] * 2, transforms.InterpolationMode.BICUBIC) for image in images]
        return transforms.normalize(torch.stack(resized) / 255, *self.mean_and_std), torch.tensor(labels)


@dataclass
class Flowers(Pretrained):
    """ResNet-18 on `train`, `val` and `test` folders of TensorFlow's flower photos, with random flips.

    It trains in mixed precision where the processor has bfloat16, which halves the time. Scores are in float32.
    """

    root: Path = Path("data/flowers")
    dense_steps: int = 8 * _FLOWERS_EPOCH
    extra_steps: int = 4 * _FLOWERS_EPOCH
    batch_size: int = 32
    dense_lr: float = 1e-3
    round_to: int = 8
    size: int = 128
    precision: str = "bf16-mixed" if torch.cpu.get_capabilities().get("avx512_bf16") else "32-true"

    name = "flowers_resnet18"
    source, classes, output_layers = "timm/resnet18.a1_in1k", 5, ("fc",)
    rates, has_one_dense_model = (1e-3, 3e-4, 3e-3), True

    @cached_property
    def splits(self) -> dict[str, tuple[Tensor, Any]]:
        kinds = sorted(folder.name for folder in (self.root / "train").iterdir() if folder.is_dir())
        return {
            split: self._read(
                (path, kinds.index(path.parent.name)) for path in sorted(self.root.glob(f"{split}/*/*.jpg"))
            )
            for split in ("train", "val", "test")
        }

    def _batch(self, draws: Tensor) -> Any:
        images, labels = super()._batch(draws)
        return images.where(draws[:, 1, None, None, None] == 0, images.flip(-1)), labels


@dataclass
class FlowersDinov2(Flowers):
    dense_steps: int = 2 * _FLOWERS_EPOCH
    extra_steps: int = 2 * _FLOWERS_EPOCH
    dense_lr: float = 3e-5
    size: int = 112

    name = "flowers_dinov2"
    source, output_layers = "facebook/dinov2-small", ("model.classifier",)
    rates = (3e-5, 1e-4)


@dataclass
class ImageNetSample(Pretrained):
    """ResNet-18 as it was published. `labels.csv` gives the class of each image in `calibration` and `test`.

    Some of the calibration images are the validation split.
    """

    root: Path = Path("data/imagenet-sample")
    dense_steps: int = 0
    extra_steps: int = 0
    batch_size: int = 32
    dense_lr: float = 1e-3
    round_to: int = 8
    size: int = 160
    val_images: int = 88

    name = "imagenet_resnet18"
    source, classes, output_layers = "timm/resnet18.a1_in1k", 1000, ("fc",)
    rates = (1e-3,)  # nothing is trained

    @cached_property
    def splits(self) -> dict[str, tuple[Tensor, Any]]:
        with (self.root / "labels.csv").open(encoding="utf-8-sig", newline="") as file:
            rows = [(row["file"], int(row["label"])) for row in csv.DictReader(file)]
        (images, labels), test = (
            self._read((self.root / name, label) for name, label in rows if name.startswith(f"{folder}/"))
            for folder in ("calibration", "test")
        )
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
        train, val = order[: -self.val_images], order[-self.val_images :]
        return {"train": (images[train], labels[train]), "val": (images[val], labels[val]), "test": test}

    @cached_property
    def _dense_logits(self) -> dict[str, Tensor]:
        return {}

    def _published_logits(self, split: str) -> Tensor:
        if split not in self._dense_logits:
            self._dense_logits[split] = super().logits(self.network(), split)
        return self._dense_logits[split]

    def logits(self, net: nn.Module, split: str) -> Tensor:
        """Nothing is trained here, so a network of the published keys and shapes is the published one."""
        shapes = ({key: x.shape for key, x in each.state_dict().items()} for each in (net, self.network()))
        return self._published_logits(split) if operator.eq(*shapes) else super().logits(net, split)

    def divergence(self, logits: Tensor, split: str) -> float:
        """The mean KL divergence from the dense model, which is far less noisy than top-1."""
        dense = self._published_logits(split).log_softmax(1)
        return F.kl_div(logits.log_softmax(1), dense, reduction="batchmean", log_target=True).item()

    def validation_score(self, net: nn.Module) -> float:
        return -self.divergence(self.logits(net, "val"), "val")

    def test_figures(self, net: nn.Module) -> dict[str, float]:
        logits = self.logits(net, "test")
        return {"test": self.accuracy(logits, "test"), "test_kl": self.divergence(logits, "test")}


@dataclass
class ImageNetSampleViT(ImageNetSample):
    size: int = 224

    name = "imagenet_vit"
    source, output_layers = "google/vit-base-patch16-224", ("model.classifier",)
    mean_and_std = (0.5,) * 3, (0.5,) * 3


@dataclass
class ImageNetSampleDeiT(ImageNetSample):
    size: int = 224

    name = "imagenet_deit"
    source, output_layers = "timm/deit_tiny_patch16_224.fb_in1k", ("head",)


@dataclass
class ImageNetSampleMobileNet(ImageNetSample):
    name = "imagenet_mobilenet"
    source, output_layers = "timm/mobilenetv2_100.ra_in1k", ("classifier",)
    timing_batch = 1
