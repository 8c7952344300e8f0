"""A LightningModule for any of torchvision's detectors."""

from itertools import zip_longest
from typing import Any, get_args

import torch.distributed as dist
from torch import Tensor, nn
from torchvision import models

from prunekit.tasks import weights
from prunekit.tasks.base import ReadyTask
from prunekit.tasks.metrics import Protocol, SamplerPadding, mean_average_precision
from prunekit.tasks.networks import build_detector
from prunekit.utils.options import check_choice, check_whole

Boxes = dict[str, Tensor]
Batch = tuple[list[Tensor], list[Boxes]]


class DetectionTask(ReadyTask):
    """Trains a detector, and logs `val_map`, `val_ap50` and `val_ap75` (or `test_...`).

    Example:
        >>> task = DetectionTask("ssd300_vgg16", num_classes=20, metric="voc07")

    Args:
        model: A torchvision detector's name, `small_retinanet` or `small_ssd`.
        num_classes: Without the background. The command line takes it from the data.
        metric: What `map` means: COCO's mean over IoU 0.5 to 0.95, or VOC 2007's 11-point AP at IoU 0.5.
        max_detections: The most detections that are scored for each image and class.
    """

    def __init__(
        self,
        model: str = "small_retinanet",
        num_classes: int | None = None,
        *,
        metric: Protocol = "coco",
        max_detections: int = 100,
        **kwargs: Any,
    ) -> None:
        check_choice("metric", metric, get_args(Protocol))
        check_whole("max_detections", max_detections, least=1)
        super().__init__(model, num_classes, **kwargs)
        self.remember(metric=metric, max_detections=max_detections)
        self._scored: list[tuple[Boxes, Boxes]] = []
        self._padding = SamplerPadding()

    def build(self, num_classes: int) -> nn.Module:
        return build_detector(self.hparams["model"], num_classes, self.hparams["model_args"])

    def load_weights(self, source: str) -> None:
        name = self.hparams["model"]
        same_classes = weights.load_network(self.net, weights.fetch(source, name), source, self.class_keys)
        if same_classes and (entry := weights.torchvision_weights(source, name)):
            self.classes = list(entry.meta["categories"][1:])

    def load_backbone(self, source: str) -> None:
        name, arguments = self.hparams["model"], self.hparams["model_args"]
        if name == "small_retinanet" and not arguments.get("widths"):
            name = arguments.get("backbone", "resnet18")
        # torchvision names each detector after the classifier inside it.
        classifier = max((known for known in models.list_models(models) if known in name), key=len, default=None)
        weights.load_backbone(self.net.get_submodule("backbone"), weights.fetch(source, classifier), source, classifier)

    def forward(self, images: list[Tensor], targets: list[Boxes] | None = None) -> Any:
        return self.net(images, targets)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, targets = batch
        losses = self.net(images, targets)
        loss: Any = sum(losses.values())
        self.log("train_loss", loss, prog_bar=True, batch_size=len(images))
        self.log_dict({f"train_{name}": value for name, value in losses.items()}, batch_size=len(images))
        return loss

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> list[Boxes]:
        # RetinaNet and FCOS score the background's slot like any class's.
        return [
            {key: found[key][found["labels"] > 0] for key in ("boxes", "scores", "labels")}
            for found in self.net(batch[0])
        ]

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        if batch_idx == 0:
            self._scored.clear()
        pairs = list(zip(map(_on_cpu, self.predict_step(batch)), map(_on_cpu, batch[1]), strict=True))
        self._scored += pairs[: self._padding.real_samples(self.trainer, batch_idx, len(pairs))]

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        self._log_map("val")

    def on_test_epoch_end(self) -> None:
        self._log_map("test")

    def _log_map(self, stage: str) -> None:
        scored, self._scored = self._scored, []
        if self.trainer.world_size > 1:
            # As objects, so that a rank with no detections takes part like any other.
            ranks: list[Any] = [None] * self.trainer.world_size
            dist.all_gather_object(ranks, scored)
            # In the data's own order, which decides between equal scores.
            scored = [pair for turn in zip_longest(*ranks) for pair in turn if pair is not None]
        figures = mean_average_precision(
            [found for found, _ in scored],
            [target for _, target in scored],
            protocol=self.hparams["metric"],
            max_detections=self.hparams["max_detections"],
        )
        for name, value in figures.items():
            self.log(f"{stage}_{name}", value, prog_bar=name != "ap75", sync_dist=True)


def _on_cpu(boxes: Boxes) -> Boxes:
    tensors = {key: value for key, value in boxes.items() if isinstance(value, Tensor) and key != "masks"}
    return {key: (value.float() if value.is_floating_point() else value).cpu() for key, value in tensors.items()}
