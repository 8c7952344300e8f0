import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch.utils.data import DataLoader, DistributedSampler

from prunekit import AutoPruningCallback, DistillationCallback, GroupFisherPruningCallback, LassoPruningCallback, Term
from prunekit.losses import KLDivergence
from prunekit.pruning.calibration.reconstruction import Reconstruction
from tests.modules import Classifier, Residual, dataset, fit, loader, trainer
from tests.oracles import leftovers
from tests.pruning.lasso.support import assert_same_weights

CALLBACKS = {
    "lasso": lambda samples=13: [LassoPruningCallback(keep=0.5, start_step=2, round_to=1, samples=samples)],
    "auto": lambda samples=29: [AutoPruningCallback(keep=0.5, start_step=2, round_to=1, samples=samples)],
    "repair": lambda: [GroupFisherPruningCallback(keep=0.5, interval=2, end_step=4, round_to=1, repair=True)],
    "distilled": lambda: [*CALLBACKS["lasso"](), DistillationCallback([Term("net.fc", "net.fc", KLDivergence())])],
}


def run(name, *more, seed=0, **options):
    """An epoch is one batch, since Lightning resumes a loader only at its start."""
    torch.manual_seed(seed)
    module, callbacks = Classifier(), CALLBACKS[name]()
    fit(module, *callbacks, *more, **{"data": loader(16, 16), "max_epochs": 5, **options})
    return module, callbacks[0]


@pytest.mark.parametrize("name", CALLBACKS)
def test_resume_before_between_and_after_cuts_matches_the_unbroken_run(name):
    whole, callback = run(name, ModelCheckpoint(".", "{step}", save_top_k=-1))
    for step in (2, 3):
        module, resumed = run(name, seed=1, ckpt_path=f"step={step}.ckpt")
        assert (resumed.plan.kept, resumed.history) == (callback.plan.kept, callback.history)
        assert_same_weights(module, whole)


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_failure_during_calibration_leaves_the_model_whole_and_resumes_exactly(name, monkeypatch):
    whole, callback = run(name)

    def fail(*args, **kwargs):
        raise MemoryError

    torch.manual_seed(0)
    module = Classifier()
    with monkeypatch.context() as patch:
        patch.setattr(Reconstruction, "result", fail)
        savers = ModelCheckpoint(".", "last"), OnExceptionCheckpoint(".", "failed")
        with pytest.raises(MemoryError):
            fit(module, *CALLBACKS[name](), *savers, data=loader(16, 16), max_epochs=5)
    assert module.net.fc.in_features == 32
    assert not leftovers(module)
    for file in ("last.ckpt", "failed.ckpt")[: 1 if name == "repair" else 2]:
        module, resumed = run(name, seed=1, ckpt_path=file)
        assert (resumed.plan.kept, resumed.history) == (callback.plan.kept, callback.history)
        assert_same_weights(module, whole)


class Sharded(Classifier):
    def train_dataloader(self):
        ranks, rank, data = self.trainer.world_size, self.trainer.global_rank, dataset()
        return DataLoader(data, 8 // ranks, sampler=DistributedSampler(data, ranks, rank, shuffle=False))

    def on_train_end(self):
        torch.save(dict(self.named_parameters()), f"rank{self.trainer.global_rank}.pt")


@pytest.mark.slow
@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("name", ["lasso", "auto", "repair"])
def test_two_ranks_of_four_equal_one_process_of_eight(name, norm):
    def trained(**options):
        torch.manual_seed(0)
        # All the samples: fewer are drawn from across each rank's own share, and so are not those of one process.
        module, callbacks = Sharded(Residual(norm)), CALLBACKS[name]() if name == "repair" else CALLBACKS[name](32)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        pl.Trainer(callbacks=callbacks, max_steps=6, accelerator="cpu", **quiet, **options).fit(module)
        return module, callbacks[0].plan

    module, plan = trained(devices=2, strategy="ddp_spawn")
    torch.testing.assert_close(torch.load("rank0.pt"), torch.load("rank1.pt"), atol=0, rtol=0)
    assert plan.kept
    if not norm:
        alone, its_plan = trained()
        assert plan.kept == its_plan.kept
        assert_same_weights(module, alone, 1e-4)


@pytest.mark.slow
def test_two_ranks_share_out_the_calibration_data():
    def trained(**options):
        torch.manual_seed(0)
        module = Sharded(Residual(norm=False), lr=0)
        callback = LassoPruningCallback(
            prune_ratio=0.5, round_to=1, calibration_data=list(DataLoader(dataset(), 8)), samples=32
        )
        trainer(callback, max_steps=1, **options).fit(module)
        return module

    assert_same_weights(trained(devices=2, strategy="ddp_spawn"), trained(), 1e-4)
