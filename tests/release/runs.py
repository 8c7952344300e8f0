"""The runs behind the format-1 fixtures. They use the released interface only, so that release 0.1.0 can run them."""

from pathlib import Path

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


def fit(module, callbacks, epochs, ckpt_path=None):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(callbacks=callbacks, max_epochs=epochs, accelerator="cpu", enable_checkpointing=False, **quiet)
    trainer.fit(module, DataLoader(TensorDataset(IMAGES, LABELS), batch_size=8), ckpt_path=ckpt_path)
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


PLANS = {
    "fisher": lambda: fisher(),
    "fisher by flops": lambda: fisher(normalize="flops", keep=0.6),
    "lasso by ratio": lambda: lasso(prune_ratio=0.3),
    "lasso by budget": lambda: lasso(keep=0.6),
}
# Each is saved after the first of two epochs.
RESUMED = {
    "lasso_v1.ckpt": lambda: [lasso(prune_ratio=0.3)],
    "connector_v1.ckpt": lambda: [distillation()],
    "fisher_distilled_v1.ckpt": lambda: [
        fisher(),
        prunekit.DistillationCallback([prunekit.Term("top", "top", FeatureMSE())]),
        prunekit.FLOPsReportCallback(dirpath="report"),
    ],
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
