"""Low-rank adapters on a frozen base, in a module whose checkpoints hold the trainable weights only."""

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F

import prunekit
from tests.distill.support import fit, seeded

X = torch.randn(128, 8, generator=torch.Generator().manual_seed(0))
DATA = torch.utils.data.DataLoader(X, batch_size=32)


class Adapted(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.base = nn.Linear(inputs, outputs).requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, 2, bias=False), nn.Linear(2, outputs, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        frozen = (seeded(0, nn.Linear, *sizes).requires_grad_(False) for sizes in ((8, 64), (64, 8)))
        self.net = nn.Sequential(next(frozen), nn.Tanh(), next(frozen), nn.Tanh(), Adapted(8, 4))
        self.unused, self.strict_loading = nn.Linear(2, 2).requires_grad_(False), False

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch), batch[:, :4].argmax(1))

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {key: p.detach() for key, p in self.named_parameters() if p.requires_grad}

    def configure_optimizers(self):
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 1e-2)


@pytest.mark.parametrize("weights_only", [False, True])
def test_the_frozen_base_is_pruned_and_comes_back_from_every_later_checkpoint(weights_only):
    def saved_and_loaded(trainer):
        trainer.save_checkpoint("last.ckpt", weights_only=weights_only)
        assert "unused.weight" not in torch.load("last.ckpt")["state_dict"]
        loaded = prunekit.load_pruned(Module(), "last.ckpt")
        assert torch.equal(loaded.net(X), trainer.lightning_module.net(X))
        return loaded

    pair = prunekit.AutoPruningCallback(start_step=0), prunekit.DistillationCallback()
    loaded = saved_and_loaded(fit(Module(), *pair, data=DATA))
    assert loaded.net[0].out_features <= 32
    assert loaded.net[4].up.weight.any()
    assert not loaded.net[0].weight.requires_grad
    saved_and_loaded(fit(loaded, prunekit.RestorePrunedCallback(), data=DATA))
    if not weights_only:
        saved_and_loaded(
            fit(Module(), prunekit.RestorePrunedCallback(), data=DATA, ckpt_path="last.ckpt", max_epochs=3)
        )
