"""The runs behind the fixtures. They use the released interface only, so that each release can run them."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import prunekit
from prunekit.connectors import ConvConnector
from prunekit.data import write_shapes
from prunekit.losses import FeatureMSE, KLDivergence

IMAGES = torch.randn(32, 3, 6, 6, generator=torch.Generator().manual_seed(1))
LABELS = IMAGES.mean((2, 3)).argmax(1)
TOKENS = IMAGES.flatten()[:96].view(2, 3, 16)


class Net(pl.LightningModule):
    """A residual CNN whose channels differ widely in size, so that no rounding decides which of them go."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.stem, self.a = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 10, 1)
        self.b, self.top, self.fc = nn.Conv2d(10, 8, 1), nn.Conv2d(8, 12, 1), nn.Linear(12, 3)
        with torch.no_grad():
            for layer in (self.stem, self.a, self.top):
                scale = 3 * 0.7 ** torch.randperm(layer.out_channels)
                layer.weight.mul_(scale[:, None, None, None])
                layer.bias.abs_().mul_(scale)

    def forward(self, x):
        x = F.relu(self.stem(x))
        x = F.relu(x + self.b(F.relu(self.a(x))))
        return self.fc(F.relu(self.top(x)).mean((2, 3)))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


class Cliff(Net):
    """Scores 0.9 while it has 40% of its FLOPs, and 0.5 below that."""

    def validation_step(self, batch, batch_idx):
        self.log("accuracy", 0.9 if flops_kept(self) >= 0.4 else 0.5)


def flops_kept(net):
    macs = 36 * sum(layer.weight.numel() for layer in (net.stem, net.a, net.b, net.top)) + net.fc.weight.numel()
    return macs / 17028


def encoder(seed=0):
    """With `TOKENS`, its heads go, which changes a layer's class and attributes."""
    torch.manual_seed(seed)
    return nn.TransformerEncoderLayer(16, 4, 16, dropout=0.0, batch_first=True).eval()


class Patches(nn.Module):
    """A small ViT, which every kind of cut applies to."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = nn.Conv2d(3, 8, 1), nn.Linear(8, 3)
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True) for _ in range(2)))
        self.eval()

    def forward(self, x):
        return self.head(self.blocks(self.embed(x).flatten(2).mT).mean(1))


def fit(module, callbacks, epochs, ckpt_path=None):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(callbacks=callbacks, max_epochs=epochs, accelerator="cpu", enable_checkpointing=False, **quiet)
    data = DataLoader(TensorDataset(IMAGES, LABELS), batch_size=8)
    trainer.fit(module, data, data if isinstance(module, Cliff) else None, ckpt_path=ckpt_path)
    return trainer


def fisher(**options):
    return prunekit.GroupFisherPruningCallback(interval=2, end_step=6, round_to=1, **options)


def lasso(**options):
    # Every position of every image, so that no random draw takes part.
    return prunekit.LassoPruningCallback(samples=32, positions=36, round_to=1, **options)


def distillation():
    terms = [
        prunekit.Term("fc", "fc", KLDivergence()),
        prunekit.Term("stem", "a", FeatureMSE(), name="maps", teacher_connectors=[ConvConnector(10, 8)]),
    ]
    return prunekit.DistillationCallback(terms)


def auto(**options):
    return [prunekit.AutoPruningCallback(samples=32, round_to=1, **options), prunekit.DistillationCallback()]


class Run(NamedTuple):
    """A fit with four steps an epoch. Its checkpoint is from half-way."""

    callbacks: Callable
    module: type = Net
    epochs: int = 2


RUNS = {
    "lasso": Run(lambda: [lasso(prune_ratio=0.3)]),
    "connector": Run(lambda: [distillation()]),
    "fisher_distilled": Run(
        lambda: [
            fisher(),
            prunekit.DistillationCallback([prunekit.Term("top", "top", FeatureMSE())]),
            prunekit.FLOPsReportCallback(dirpath="report"),
        ]
    ),
    "auto_after_the_cut": Run(lambda: auto(keep=0.5)),
    "auto_before_the_cut": Run(lambda: auto(keep=0.5, start_step=6)),
    "lasso_before_the_cut": Run(lambda: [lasso(keep=0.5, start_step=6)]),
    "max_drop": Run(lambda: auto(monitor="accuracy", mode="max", max_drop=0.01), Cliff, epochs=4),
    "latency": Run(lambda: [fisher(keep=0.6, resource="latency")]),
}


def kept(module):
    plan = prunekit.Plan.of(module).kept
    return {key: {str(axis): list(indices) for axis, indices in axes.items()} for key, axes in plan.items()}


def outputs(module):
    return module.eval()(IMAGES[:4]).tolist()


def write_data():
    """The data that the ready tasks' fixtures name, in the working folder."""
    write_shapes("shapes", train=4, val=2, test=2, size=48)
    for split in ("train", "val", "test"):
        for colour in ("blue", "red"):
            Path(f"colours/{split}/{colour}").mkdir(parents=True)
            for index in range(2):
                Image.new("RGB", (8, 8), colour).save(f"colours/{split}/{colour}/{index}.png")
