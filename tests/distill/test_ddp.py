"""Two real gloo ranks. The quick tests fork them, since a fresh interpreter takes seconds to start."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch import nn

from prunekit import DistillationCallback, Term
from prunekit.connectors import ConvConnector, NormConnector
from prunekit.losses import FeatureMSE
from tests.distill.support import ByHand, Plain, assert_same, big_teacher, fit, loader, two_terms


class SaveEachRank(pl.Callback):
    def on_train_end(self, trainer, module):
        modules = trainer.callbacks[0].state_dict()["modules"]
        torch.save({"net": dict(module.named_parameters()), "modules": modules}, f"rank{trainer.global_rank}.pt")
        trainer.strategy.barrier()


class StartsApart(DistillationCallback):
    def setup(self, trainer, module, stage):
        if trainer.global_rank:
            for layer in (self.terms[-1].student_connectors[0], module.net.fc):
                layer.weight.data = torch.randn_like(layer.weight)
        super().setup(trainer, module, stage)


def fit_on_two_ranks(module, *callbacks, batch_size=4, **options):
    """An epoch is one step on all eight samples, however the sampler deals them."""
    trainer = fit(module, *callbacks, SaveEachRank(), data=loader(8, batch_size), devices=2, **options)
    if not trainer.is_global_zero:
        return None
    first, second = (torch.load(f"rank{rank}.pt") for rank in range(2))
    assert_same(first, second, 0)
    return first


def check_against_one_process(strategy):
    module = Plain(norm=False)
    callback = StartsApart(two_terms(), teacher=big_teacher(norm=False), stop_epoch=3)
    options = {"batch_size": 2, "accumulate_grad_batches": 2, "max_epochs": 4, "strategy": strategy}
    if saved := fit_on_two_ranks(module, callback, **options):
        oracle = ByHand(until=3, norm=False)
        fit(oracle, data=loader(8, 8), max_epochs=4)
        assert_same(module.net, oracle.net, 1e-5)
        assert_same({key.split(".")[-1]: value for key, value in saved["modules"].items()}, oracle.connector, 1e-5)


@pytest.mark.parametrize("strategy", ["ddp_fork", pytest.param("ddp_spawn", marks=pytest.mark.slow)])
def test_two_ranks_equal_one_process_with_the_loss_written_by_hand(strategy):
    check_against_one_process(strategy)


@pytest.mark.slow
def test_two_ranks_that_start_as_scripts():
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, __file__], env=environment, check=True, timeout=300)


class OneRankBranches(Plain):
    def __init__(self):
        super().__init__()
        self.net.extra = nn.Conv2d(3, 8, 1)

    def training_step(self, batch, batch_idx):
        if self.global_rank == self.global_step % 2:
            self.net.extra(batch[0])
        return super().training_step(batch, batch_idx)


def test_ranks_stay_identical_with_batch_norm_and_a_branch_that_one_rank_takes():
    terms = [
        Term(path, path, FeatureMSE(), student_connectors=[ConvConnector(8, 8), NormConnector(8)])
        for path in ("net.extra", "net.body")
    ]
    strategy = "ddp_fork_find_unused_parameters_true"
    saved = fit_on_two_ranks(OneRankBranches(), StartsApart(terms), max_epochs=3, strategy=strategy)
    for index, term in enumerate(terms):
        assert not torch.equal(saved["modules"][f"{index}.0.weight"], term.student_connectors[0].weight)


if __name__ == "__main__":
    check_against_one_process("ddp")
