"""The teacher shares the random draws that are part of the function, and no others."""

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F

from prunekit import DistillationCallback, Distiller, Term
from prunekit.losses import FeatureMSE
from tests.distill.support import fit, seeded


def masked(net, mean):
    keeps = np.random.rand(*mean.shape) > 0.3
    return mean * torch.from_numpy(keeps)


def noised(net, mean):
    step = torch.randint(1, 10, (len(mean), 1)) / 10
    return (1 - step) * mean + step * torch.randn(mean.shape)


DRAWS = {
    "vae": lambda net, mean: mean + torch.randn_like(mean) * mean.exp(),
    "vae-in-training-only": lambda net, mean: mean + torch.randn_like(mean) if net.training else mean,
    "distribution": lambda net, mean: torch.distributions.Normal(mean, mean.exp()).rsample(),
    "own-generator": lambda net, mean: mean + torch.randn(mean.shape, generator=net.generator),
    "gumbel": lambda net, mean: F.gumbel_softmax(mean),
    "diffusion": noised,
    "numpy-mask": masked,
}


class Autoencoder(nn.Module):
    """Its dropout and its own mask change nothing, and use the generator in training only."""

    def __init__(self, draw):
        super().__init__()
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(108, 8), nn.Dropout(1e-12))
        self.decoder, self.draw, self.generator = nn.Linear(8, 108), draw, torch.Generator()

    def forward(self, x):
        mean = self.encoder(x)
        if self.training:
            mean = mean * (torch.rand_like(mean) >= 0)
        return self.decoder(self.draw(self, mean))


class Module(pl.LightningModule):
    def __init__(self, draw, calls_parts=False):
        super().__init__()
        self.net, self.calls_parts, self.losses = seeded(0, Autoencoder, draw), calls_parts, []

    def training_step(self, batch, batch_idx):
        net, x = self.net, batch[0]
        output = net.decoder(net.draw(net, net.encoder(x))) if self.calls_parts else net(x)
        self.losses.append(loss := F.mse_loss(output, x.flatten(1)))
        return loss

    def on_train_batch_end(self, outputs, *_):
        self.losses[-1] = self.losses[-1].item(), outputs["loss"].item()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


@pytest.mark.parametrize(
    ("draw", "calls_parts"), [*((name, False) for name in DRAWS), ("vae", True), ("gumbel", True), ("diffusion", True)]
)
def test_a_model_that_equals_its_teacher_gets_nothing_added_and_draws_as_it_would_alone(draw, calls_parts):
    def losses(*callbacks):
        np.random.seed(0)
        fit(module := Module(DRAWS[draw], calls_parts), *callbacks, max_epochs=1)
        return module.losses

    assert losses(callback := DistillationCallback()) == losses()
    assert "distill_net.decoder" in callback.names


@pytest.mark.parametrize("teacher_forward", [None, lambda teacher, batch: teacher(batch)], ids=["replayed", "given"])
def test_the_teacher_takes_the_students_noise_and_not_its_dropout(teacher_forward):
    def draw(net, mean):
        mean = F.dropout(mean, 0.5, net.training)
        noises.append(torch.randn_like(mean))
        return mean + noises[-1]

    net, noises, x = Autoencoder(draw), [], torch.randn(4, 108)
    with Distiller(net, [Term("", "", FeatureMSE())], teacher_forward=teacher_forward) as distiller:
        for _ in range(3):
            with distiller.watch(x):
                output = net(x)
            expected = F.mse_loss(output, net.decoder(net.encoder(x) + noises[-1]))
            torch.testing.assert_close(distiller.losses()["distill_output"], expected)
    assert not any(module.training for module in distiller.teacher.modules())
