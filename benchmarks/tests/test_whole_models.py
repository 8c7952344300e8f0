from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import prunekit
from benchmarks.speed import memory
from benchmarks.zoo import models as zoo
from benchmarks.zoo.check import fit
from oracles.twins import flat
from prunekit import AutoPruningCallback, DistillationCallback, GroupFisherPruningCallback, LassoPruningCallback

pytestmark = pytest.mark.slow


class AnyModel(pl.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.net, self.name, self.losses = zoo.build(name), name, []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-5, momentum=0.9)

    def training_step(self, batch, batch_idx):
        outputs = flat(self.net(*zoo.training_arguments(self.name, batch)))
        return sum(output.square().mean() for output in outputs)

    def on_before_backward(self, loss):
        self.losses.append(loss.detach())


@pytest.mark.parametrize("name", zoo.ONE_OF_EACH_FAMILY)
def test_the_pair_fits_one_model_of_each_family(name):
    module = AnyModel(name)
    example = zoo.images(name, module.net, 1)
    dense = prunekit.count(module.net, example).flops
    callback = AutoPruningCallback(keep=0.8, samples=8, round_to=1)
    batches = [zoo.images(name, module.net, 2) for _ in range(4)]
    # Unclipped, an untrained SSD300 diverges in three steps, with or without the callbacks.
    fit(module, [callback, DistillationCallback()], batches, max_steps=3, gradient_clip_val=1.0)
    assert 0.7 < prunekit.count(module.net, example).flops / dense <= 0.801
    assert torch.stack(module.losses).isfinite().all()


PRUNERS = {
    "auto": lambda: AutoPruningCallback(0.7, start_step=1, round_to=1, samples=8),
    "lasso": lambda: LassoPruningCallback(keep=0.7, start_step=1, round_to=1, samples=8),
    "repair": lambda: GroupFisherPruningCallback(keep=0.7, start_step=1, end_step=2, round_to=1, repair=True),
}


@pytest.mark.parametrize("name", PRUNERS)
@pytest.mark.parametrize(("batch", "size", "precision"), [(1, 256, "32-true"), (4, 128, "bf16-true")])
def test_calibration_takes_the_memory_of_a_training_step(name, batch, size, precision):
    """The layers are narrow, so that X'X, which is counted apart, is next to nothing."""

    def network(_):
        blocks = [(nn.Conv2d(inputs, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True)) for inputs in (3, *[8] * 7)]
        return nn.Sequential(*sum(blocks, ()), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))

    data = TensorDataset(torch.randn(24, 3, size, size), torch.randint(4, (24,)))
    setting = SimpleNamespace(
        device="cpu",
        network=network,
        loader=lambda _: DataLoader(data, batch),
        trainer=lambda *callbacks: pl.Trainer(
            accelerator="cpu", callbacks=list(callbacks), max_steps=5, precision=precision, barebones=True
        ),
    )
    callback = PRUNERS[name]()
    plain, (_, calibrating) = max(memory._peaks(setting, "")), memory._peaks(setting, "", callback)
    assert callback.done
    assert calibrating <= 1.2 * plain
