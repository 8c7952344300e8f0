"""The route for models too large for one device: prune in one process, then fine-tune sharded with no callback."""

import os

import pytest
import torch
from pytorch_lightning.strategies import ModelParallelStrategy

import prunekit
from prunekit.errors import UnsupportedError
from tests.modules import Classifier, Residual, fit, trainer
from tests.trainer.ddp_runs import Unshuffled
from tests.trainer.test_ranks import X, on_two_ranks


class Sharded(Unshuffled):
    def __init__(self):
        super().__init__(prunekit.load_pruned(Residual(norm=False), "pruned.safetensors"))

    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        for block in (self.net.a, self.net.b, self.net):
            fully_shard(block, mesh=self.device_mesh["data_parallel"])


def fine_tune(rank):
    os.environ["LOCAL_RANK"] = str(rank)  # so that Lightning starts no process of its own
    options = {"devices": 2, "max_epochs": 1}
    with pytest.raises(UnsupportedError, match=r"prune it in one process.*load_pruned.*docs/training\.md"):
        trainer(prunekit.GroupFisherPruningCallback(), strategy=ModelParallelStrategy(2, 1), **options).fit(Sharded())
    run = trainer(strategy=ModelParallelStrategy(2, 1, save_distributed_checkpoint=False), **options)
    run.fit(module := Sharded())
    run.save_checkpoint("tuned.ckpt")
    return len(module.net.a[0].weight.to_local())


def test_model_pruned_in_one_process_is_fine_tuned_sharded_and_loads_again():
    prunekit.prune(net := Residual(norm=False), X, keep=0.4, round_to=1)
    prunekit.export(net, X, "pruned.safetensors")
    rows = on_two_ranks(fine_tune)
    assert max(rows) < sum(rows) == net.a[0].out_channels < 24
    fit(Classifier(net), max_epochs=1)
    tuned = prunekit.load_pruned(Residual(norm=False), "tuned.ckpt")
    torch.testing.assert_close(tuned.state_dict(), net.state_dict(), atol=1e-5, rtol=0)
