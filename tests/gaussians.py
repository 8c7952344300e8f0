"""A task with a known answer: ten Gaussian classes, and a small network that has learnt them."""

import copy
import functools

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


@functools.cache
def _draw(samples, seed):
    centres = torch.randn(10, 16, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(samples) % 10
    return centres[labels] + 0.6 * torch.randn(samples, 16, generator=torch.Generator().manual_seed(seed)), labels


def data(samples=320, seed=1):
    return tuple(tensor.clone() for tensor in _draw(samples, seed))


def batches(samples=320, seed=1, batch_size=32, **options):
    return DataLoader(TensorDataset(*data(samples, seed)), batch_size=batch_size, **options)


def mlp():
    return nn.Sequential(nn.Linear(16, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 10))


@functools.cache
def _trained():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = mlp()
    optimizer, (x, y) = torch.optim.Adam(net.parameters(), 1e-2), data(1000, seed=5)
    for _ in range(60):
        F.cross_entropy(net(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return net


def trained():
    return copy.deepcopy(_trained())


@torch.no_grad()
def accuracy(net, samples=1000, seed=9):
    x, y = data(samples, seed)
    return float((net(x).argmax(1) == y).float().mean())


class Task(pl.LightningModule):
    def __init__(self, net=None, lr=0.0):
        super().__init__()
        self.net, self.lr = trained() if net is None else net, lr

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.lr)
