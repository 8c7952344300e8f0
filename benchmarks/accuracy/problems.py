"""What is trained: the data, the network and the metric of a classifier and of the detector."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.v2 import functional as transforms

from prunekit.data import VOCDataModule
from prunekit.tasks import DetectionTask
from prunekit.tasks.metrics import mean_average_precision


class _Steps(Dataset):
    """One item a step, so that a pruner that reads ahead cannot change what later steps see."""

    def __init__(self, draws: Tensor, make_batch: Callable[[Tensor], Any]) -> None:
        self.draws = draws
        self.make_batch = make_batch

    def __len__(self) -> int:
        return len(self.draws)

    def __getitem__(self, step: int) -> Any:
        return self.make_batch(self.draws[step])


@dataclass
class Problem:
    """The fields other than `root` are the set-up: a run is reused only while they stay the same."""

    root: Path
    dense_steps: int
    extra_steps: int
    batch_size: int
    dense_lr: float
    round_to: int

    name: ClassVar[str]
    output_layers: ClassVar[tuple[str, ...]]
    timing_batch: ClassVar[int]
    rates: ClassVar[tuple[float, ...]] = ()  # the learning rates that each row tries; without, it searches
    precision: ClassVar[Any] = "32-true"  # of the Trainer
    has_one_dense_model: ClassVar[bool] = False  # from which every seed starts

    def task(self, lr: float, steps: int, net: nn.Module | None = None) -> LightningModule:
        """The module to train, around `net` or else a new network."""
        task = self._task(fresh=net is None, lr=lr, warmup_steps=max(steps // 10, 1))
        task.net = (task.net if net is None else net).to(memory_format=torch.channels_last)
        return task.train()

    def loader(self, steps: int, seed: int) -> DataLoader:
        """Shuffled epochs, cut to `steps` batches. A draw is an image's index and two random bits for flips."""
        generator = torch.Generator().manual_seed(seed)
        wanted, size = steps * self.batch_size, len(self.splits["train"][0])
        order = torch.cat([torch.randperm(size, generator=generator) for _ in range(wanted // size + 1)])[:wanted]
        draws = torch.cat([order[:, None], torch.randint(2, (wanted, 2), generator=generator)], dim=1)
        return DataLoader(_Steps(draws.view(steps, self.batch_size, 3), self._batch), batch_size=None)

    def calibration_batches(self, seed: int) -> DataLoader:
        """Labelled batches for the peer: a tenth as many as the fit has, or one epoch where there is no fit."""
        epoch = len(self.splits["train"][0]) // self.batch_size
        return self.loader(max(self.extra_steps // 10 if self.extra_steps else epoch, 1), seed)

    @property
    def splits(self) -> dict[str, tuple[Tensor, Any]]:
        """Images and targets of `train`, `val` and `test`, in memory."""
        raise NotImplementedError

    def example(self, batch_size: int = 1) -> Tensor:
        return self.splits["train"][0][:batch_size]

    def raw_outputs(self, net: nn.Module, images: Tensor) -> Any:
        """All of the network's layers, and no post-processing."""
        return net(images)

    def loss(self, net: nn.Module, batch: Any) -> Tensor:
        raise NotImplementedError

    def score(self, net: nn.Module, split: str) -> float:
        """The metric, in percent."""
        raise NotImplementedError

    def validation_score(self, net: nn.Module) -> float:
        """What settings are chosen by. Higher is better."""
        return self.score(net, "val")

    def test_figures(self, net: nn.Module) -> dict[str, float]:
        return {"test": self.score(net, "test")}

    def _task(self, *, fresh: bool, **options: Any) -> LightningModule:
        raise NotImplementedError

    def _batch(self, draws: Tensor) -> Any:
        raise NotImplementedError


@dataclass
class ImageClassifier(Problem):
    def loss(self, net: nn.Module, batch: Any) -> Tensor:
        return nn.functional.cross_entropy(net(batch[0]), batch[1])

    @torch.no_grad()
    def logits(self, net: nn.Module, split: str) -> Tensor:
        return torch.cat([net.eval()(part) for part in self.splits[split][0].split(self.batch_size)])

    def accuracy(self, logits: Tensor, split: str) -> float:
        return 100 * (logits.argmax(1) == self.splits[split][1]).sum().item() / len(logits)

    def score(self, net: nn.Module, split: str) -> float:
        return self.accuracy(self.logits(net, split), split)

    def _batch(self, draws: Tensor) -> Any:
        images, labels = self.splits["train"]
        return images[draws[:, 0]], labels[draws[:, 0]]


@dataclass
class Detector(Problem):
    """The RetinaNet of recipes/bccd_retinanet.yaml on smaller images, with random flips."""

    root: Path = Path("data/bccd")
    dense_steps: int = 500
    extra_steps: int = 150
    batch_size: int = 4
    dense_lr: float = 1e-3
    round_to: int = 8
    val_fraction: float = 0.15
    size: list[int] = field(default_factory=lambda: [120, 160])

    name = "detector"
    output_layers = ("head.classification_head.cls_logits", "head.regression_head.bbox_reg")
    timing_batch = 1

    @cached_property
    def splits(self) -> dict[str, tuple[Tensor, Any]]:
        data = VOCDataModule(str(self.root), train_split="trainval", val_fraction=self.val_fraction, augment=())
        splits = {}
        for split in ("train", "val", "test"):
            dataset = data.dataset(split)
            images, targets = zip(*(self._resized(*dataset[index]) for index in range(len(dataset))), strict=True)
            splits[split] = torch.stack(images), targets
        return splits

    def raw_outputs(self, net: nn.Module, images: Tensor) -> Any:
        padded, _ = net.transform(list(images))
        return net.head(list(net.backbone(padded.tensors).values()))

    def loss(self, net: nn.Module, batch: Any) -> Tensor:
        # The detector returns its losses only in training mode; its layers stay in the mode they have.
        was_training, net.training = net.training, True
        loss = sum(net(*batch).values())
        net.training = was_training
        return loss

    @torch.no_grad()
    def score(self, net: nn.Module, split: str) -> float:
        images, targets = self.splits[split]
        task = self.task(self.dense_lr, 1, net).eval()
        found = [boxes for part in images.split(8) for boxes in task.predict_step((list(part), []))]
        return 100 * mean_average_precision(found, targets)["map"]

    def _task(self, *, fresh: bool, **options: Any) -> LightningModule:
        return DetectionTask(
            "small_retinanet",
            3,
            model_args={"min_size": self.size[0], "max_size": self.size[1]},
            backbone_weights="timm/resnet18.a1_in1k" if fresh else None,
            **options,
        )

    def _batch(self, draws: Tensor) -> Any:
        images, targets = [], []
        for index, *flips in draws.tolist():
            image, target = (column[index] for column in self.splits["train"])
            boxes = target["boxes"].clone()
            for axis in (axis for axis, flip in enumerate(flips) if flip):
                image = image.flip(-1 - axis)
                boxes[:, [axis, axis + 2]] = self.size[1 - axis] - boxes[:, [axis + 2, axis]]
            images.append(image)
            targets.append({"boxes": boxes, "labels": target["labels"]})
        return images, targets

    def _resized(self, image: Tensor, target: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        scale = torch.tensor([self.size[1] / image.shape[2], self.size[0] / image.shape[1]] * 2)
        return transforms.resize(image, self.size), {**target, "boxes": target["boxes"] * scale}
