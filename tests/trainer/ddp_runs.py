"""Run as a script by test_ddp.py, on two gloo ranks. Each case saves every rank's result in the working folder."""

import os
import subprocess
import sys
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.strategies import DDPStrategy

import prunekit
from tests.modules import Classifier, Residual, loader, trainer


def launch(script, *arguments):
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]))
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, script, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr[-3000:]


def module(norm=False):
    torch.manual_seed(0)
    return Classifier(Residual(norm))


def pruner():
    return prunekit.GroupFisherPruningCallback(interval=3, end_step=9, round_to=1)


class Unshuffled(Classifier):
    """Two ranks of batch 4 see the samples of one batch of 8."""

    def train_dataloader(self):
        data = loader().dataset
        return torch.utils.data.DataLoader(data, 4, sampler=torch.utils.data.DistributedSampler(data, shuffle=False))


class SaveEachRank(pl.Callback):
    def __init__(self, name):
        self.name = name

    def on_train_end(self, trainer, pl_module):
        result = pl_module.state_dict(), prunekit.Plan.of(pl_module).kept
        torch.save(result, f"{self.name}-{trainer.global_rank}.pt")


def run(name, model, strategy, *callbacks, **options):
    model = Unshuffled(model.net)
    trainer(*callbacks, SaveEachRank(name), strategy=strategy, devices=2, max_epochs=3).fit(model, **options)
    return model


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1] == "ddp_spawn":
        callback = pruner()
        parent = run("spawn", module(), "ddp_spawn", callback)
        torch.save((parent.state_dict(), callback.plan.kept), "spawn-parent.pt")
    else:
        run("plain", module(), "ddp", pruner(), ModelCheckpoint(".", "two-{step}", save_top_k=-1))
        run("norm", module(norm=True), DDPStrategy(find_unused_parameters=True), pruner())
        run("resumed", module(), "ddp", pruner(), ckpt_path="one-step=4.ckpt")
