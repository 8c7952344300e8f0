import pytest
import pytorch_lightning as pl
import torch

import prunekit
from tests.modules import Classifier, Residual, StopAt, dataset, fit
from tests.oracles import torch_macs

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::prunekit.PrunekitWarning")]

X, Y = dataset(8).tensors


def pruner(**options):
    return prunekit.GroupFisherPruningCallback(**{"interval": 10, "end_step": 30, "round_to": 1, **options})


def scores(**options):
    torch.manual_seed(0)
    fit(Classifier(Residual(norm=False), lr=0), callback := pruner(), StopAt(8), max_steps=30, devices=1, **options)
    return callback.pruner.selection.scores.sums


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_accumulator_is_float32_on_the_gpu_and_agrees_with_the_cpu(precision):
    actual, expected = scores(accelerator="cuda", precision=precision), scores()
    assert (actual.device.type, actual.dtype) == ("cuda", torch.float32)
    assert (actual.cpu() - expected).norm() <= 0.05 * expected.norm()


def test_scoring_makes_no_host_synchronisation_between_events():
    model, x, y = Residual().cuda(), X.cuda(), Y.cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with prunekit.GroupFisherPruner(model, x, interval=5, end_step=15, round_to=1) as fisher:
        for step in range(1, 16):
            torch.cuda.set_sync_debug_mode("error" if step % 5 else "default")
            try:
                torch.nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()
                fisher.step(optimizer)
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert fisher.done


class RanksAgree(pl.Callback):
    def on_train_end(self, trainer, pl_module):
        weights = pl_module.all_gather(torch.cat([p.detach().flatten() for p in pl_module.parameters()]))
        assert (weights == weights[0]).all()


def test_nccl_with_sync_batch_norm_and_fp16():
    module, devices = Classifier(), min(2, torch.cuda.device_count())
    options = {"strategy": "ddp_spawn", "sync_batchnorm": True, "precision": "16-mixed"}
    fit(module, pruner(), RanksAgree(), max_steps=40, accelerator="cuda", devices=devices, **options)
    assert torch_macs(module.net, X) <= 0.5 * torch_macs(Residual(), X)
