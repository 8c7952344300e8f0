"""Small networks, data and Trainers for the tests of the callbacks."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Residual(nn.Module):
    def __init__(self, norm=True, width=16):
        super().__init__()

        def block(inputs, outputs):
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), *[nn.BatchNorm2d(outputs)] * norm)

        self.stem, self.a, self.b = block(3, width), block(width, 24), block(24, width)
        self.top = block(width, 32)
        self.fc = nn.Linear(32, 4)

    def forward(self, x):
        x = F.relu(self.stem(x), inplace=True)
        x = F.relu(x + self.b(F.relu(self.a(x), inplace=True)))
        return self.fc(F.relu(self.top(x)).mean((2, 3)))


class Steps:
    """The body of a LightningModule, for either package."""

    def __init__(self, net=None, optimizer=None, lr=0.05):
        super().__init__()
        self.net = Residual() if net is None else net
        self.make_optimizer, self.lr = optimizer, lr

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        if self.make_optimizer:
            return self.make_optimizer(self)
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.9)


class Classifier(Steps, pl.LightningModule):
    pass


def dataset(samples=32, size=6):
    generator = torch.Generator().manual_seed(1)
    images = torch.randn(samples, 3, size, size, generator=generator)
    return TensorDataset(images, images.flatten(1)[:, :4].argmax(dim=1))


def loader(batch_size=8, samples=32, size=6):
    return DataLoader(dataset(samples, size), batch_size=batch_size)


def trainer(*callbacks, package=pl, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    saves = any(type(callback).__name__ == "ModelCheckpoint" for callback in callbacks)
    return package.Trainer(callbacks=list(callbacks), **{**quiet, "enable_checkpointing": saves, **options})


def fit(module, *callbacks, data=None, val=None, ckpt_path=None, **options):
    run = trainer(*callbacks, **options)
    data = DataLoader(data, batch_size=None) if isinstance(data, list) else data  # a list of ready batches
    run.fit(module, loader() if data is None else data, val, ckpt_path=ckpt_path)
    return run


class StopAt(pl.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *args):
        trainer.should_stop |= trainer.global_step >= self.step
