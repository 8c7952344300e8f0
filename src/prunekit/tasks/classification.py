"""A LightningModule for any of torchvision's or timm's classifiers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from prunekit.errors import ConfigError
from prunekit.tasks import weights
from prunekit.tasks.base import ReadyTask
from prunekit.tasks.metrics import SamplerPadding
from prunekit.tasks.networks import build_classifier

_AUXILIARY_WEIGHT = 0.3


class ClassificationTask(ReadyTask):
    """Trains a classifier, and logs `val_accuracy`, `val_top5` and `val_loss` (or `test_...`).

    Example:
        >>> task = ClassificationTask("small_resnet", num_classes=10, model_args={"widths": [16, 32, 64]})

    Args:
        model: A torchvision or timm classifier's name (`timm/resnet18` where both have it), or `small_resnet`.
        num_classes: The command line takes it from the data.
        label_smoothing: For the training loss.
    """

    def __init__(
        self, model: str = "resnet18", num_classes: int | None = None, *, label_smoothing: float = 0.0, **kwargs: Any
    ) -> None:
        if not 0 <= label_smoothing < 1:
            raise ConfigError(f"label_smoothing must be at least 0 and below 1, not {label_smoothing}.")
        super().__init__(model, num_classes, **kwargs)
        self.remember(label_smoothing=label_smoothing)
        self._padding = SamplerPadding()

    def build(self, num_classes: int) -> nn.Module:
        return build_classifier(self.hparams["model"], num_classes, self.hparams["model_args"])

    def load_weights(self, source: str) -> None:
        weights.load_network(self.net, self._fetch(source), source, self.class_keys)

    def load_backbone(self, source: str) -> None:
        weights.load_without(self.net, self._fetch(source), source, self.class_keys())

    def _fetch(self, source: str) -> Any:
        if weights.torchvision_weights(source, self.hparams["model"]) and hasattr(self.net, "transform_input"):
            # torchvision's Inception weights expect their own input scaling.
            self.net.transform_input = self.hparams["model_args"].setdefault("transform_input", True)
        return weights.fetch(source, self.hparams["model"])

    def forward(self, images: Tensor) -> Any:
        return self.net(images)

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        images, labels = batch
        output = self.net(images)
        heads = [logits for logits in output if logits is not None] if isinstance(output, tuple) else [output]
        main, *others = (F.cross_entropy(x, labels, label_smoothing=self.hparams["label_smoothing"]) for x in heads)
        loss = main + _AUXILIARY_WEIGHT * sum(others) if others else main
        self.log("train_loss", loss, prog_bar=True, batch_size=len(labels))
        return loss

    def predict_step(self, batch: Sequence[Tensor], batch_idx: int = 0) -> Tensor:
        """Each class's probability."""
        return self.net(batch[0]).float().softmax(1)

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self._score("val", batch_idx, *batch)

    def test_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self._score("test", batch_idx, *batch)

    def _score(self, stage: str, batch_idx: int, images: Tensor, labels: Tensor) -> None:
        logits = self.net(images).float()
        hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
        figures = {
            "accuracy": hits[:, 0],
            "top5": hits.any(1),
            "loss": F.cross_entropy(logits, labels, reduction="none"),
        }
        real = self._padding.real_samples(self.trainer, batch_idx, len(labels))
        # Lightning averages the ranks' batch sizes as whole numbers, which is exact for multiples of their number.
        weight = real * self.trainer.world_size
        for name, values in figures.items():
            mean = values[:real].sum(dtype=torch.float32) / max(real, 1)
            self.log(f"{stage}_{name}", mean, prog_bar=name == "accuracy", batch_size=weight, sync_dist=True)
