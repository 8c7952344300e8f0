"""The sizes at which speed is measured, and the models, batches and Trainers of that size."""

from dataclasses import dataclass, replace
from typing import Any

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils.data import DataLoader

from prunekit.tasks.small_models import small_resnet, small_retinanet

CLASSES = 1000
LONGEST_RUN = 100_000
_VIT_SIZES = {"deit_tiny": (12, 3, 192), "vit": (12, 6, 384), "vit_b_16": (12, 12, 768)}  # blocks, heads, embedding


@dataclass(frozen=True)
class Setting:
    """Attributes:
    phase_steps: The length of the pruning phase, with an event every `interval` steps.
    steps_per_turn: A GPU is left to run several steps ahead, as it does in training.
    pairs: How many pairs of fits share the seconds of a ratio of steps.
    patience: A factor on the seconds that each measurement may take.
    tiny: Swap every model for a toy, to try the benchmark itself.
    """

    device: str = "cpu"
    precision: str = "fp32"
    batch: int = 8
    size: int = 160
    phase_steps: int = 40
    interval: int = 10
    steps_per_turn: int = 1
    pairs: int = 3
    patience: float = 1.0
    tiny: bool = False

    @property
    def name(self) -> str:
        return f"speed-{self.device}-{self.precision}"

    def shrunk(self) -> "Setting":
        brief = replace(self, phase_steps=4, interval=2, steps_per_turn=1, pairs=1, patience=0)
        return replace(brief, batch=2, size=32, tiny=True)

    def network(self, name: str) -> nn.Module:
        torch.manual_seed(0)
        if name == "retinanet":
            sizes = {"min_size": self.size, "max_size": self.size}
            toy = {"widths": [32] * 4, "fpn_channels": 32, "norm_groups": 4} if self.tiny else {}
            return small_retinanet(4, **sizes, **toy)
        if name in _VIT_SIZES:
            layers, heads, width = (2, 4, 32) if self.tiny else _VIT_SIZES[name]
            net = torchvision.models.VisionTransformer(self.size, 16, layers, heads, width, 4 * width)
            nn.init.normal_(net.heads.head.weight, std=0.02)  # at torchvision's zeros, no cut would move the outputs
            return net
        if name == "frozen_backbone":
            head = nn.Sequential(nn.Linear(CLASSES, 256), nn.ReLU(), nn.Linear(256, CLASSES))
            return nn.Sequential(self.network("resnet50").requires_grad_(False), head)
        if self.tiny:
            return small_resnet(CLASSES, widths=[32, 32], in_channels=3)
        return torchvision.models.get_model(name, num_classes=CLASSES)

    def images(self) -> torch.Tensor:
        shape = self.batch, 3, self.size, self.size
        return torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(self.device)

    def loader(self, name: str) -> DataLoader:
        """One batch over and over, already on the device, so that no loading time dilutes a ratio."""
        batch: Any = self.images(), torch.arange(self.batch, device=self.device)
        if name == "retinanet":
            boxes = torch.tensor([[0.1, 0.1, 0.5, 0.6], [0.4, 0.3, 0.9, 0.8]], device=self.device) * self.size
            batch = list(batch[0]), [{"boxes": boxes, "labels": torch.tensor([1, 2], device=self.device)}] * self.batch
        return DataLoader([batch] * LONGEST_RUN, batch_size=None)

    def trainer(self, *callbacks: pl.Callback) -> pl.Trainer:
        return pl.Trainer(
            accelerator=self.device,
            devices=1,
            precision={"fp32": "32-true", "bf16": "bf16-mixed", "bf16-true": "bf16-true"}[self.precision],
            callbacks=list(callbacks),
            max_steps=LONGEST_RUN,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )


SETTINGS = {
    "cpu": [Setting()],
    "cuda": [
        Setting("cuda", precision, batch=64, size=224, phase_steps=200, steps_per_turn=5, pairs=1, patience=0.25)
        for precision in ("fp32", "bf16")
    ],
}


class Training(pl.LightningModule):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        inputs, targets = batch
        if isinstance(inputs, list):
            return sum(self.net(inputs, targets).values())
        return F.cross_entropy(self.net(inputs), targets)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Slowly: a memorised batch would give denormal gradients, which a CPU is slow at.
        return torch.optim.SGD(self.net.parameters(), lr=1e-5, momentum=0.9)
