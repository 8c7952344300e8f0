"""`Trainer(sync_batchnorm=True)` replaces every BatchNorm at setup and at teardown. Also run as a script, for `ddp`."""

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint

import prunekit
from prunekit.losses import FeatureMSE, KLDivergence
from tests.modules import Residual, StopAt, dataset, loader, trainer
from tests.trainer.ddp_runs import Unshuffled, launch, module
from tests.trainer.sync_batch_norm import SyncBatchNormOnCpu

pytestmark = pytest.mark.filterwarnings("ignore:.*(before the budget|exists and is not empty)")

X = dataset(8).tensors[0]


def three_fits(name, strategy=None):
    """A fit that stops between two cuts, a resume that stops after the last cut, and a resume to the end."""
    path = None
    for stop in (4, 12, 16):
        model = Unshuffled(module(norm=True).net)
        terms = [prunekit.Term("net.fc", "net.fc", KLDivergence()), prunekit.Term("net.a.1", "net.a.1", FeatureMSE())]
        callbacks = [
            prunekit.GroupFisherPruningCallback(interval=3, end_step=9, round_to=1),
            prunekit.DistillationCallback(terms),
            ModelCheckpoint(".", name + "-{step}", save_top_k=-1),
            StopAt(stop),
        ]
        if strategy:
            options = {"strategy": strategy, "devices": 2, "sync_batchnorm": True}
            run = trainer(*callbacks, SyncBatchNormOnCpu(), max_epochs=4, **options)
        else:
            run, model.train_dataloader = trainer(*callbacks, max_epochs=4), loader
        run.fit(model, ckpt_path=path)
        path = f"{name}-step={stop}.ckpt"
    if run.is_global_zero:
        prunekit.export(model.net, X, f"{name}.safetensors")
    return model.net.eval()


@pytest.mark.parametrize(
    "strategy", ["ddp_fork", *(pytest.param(s, marks=pytest.mark.slow) for s in ("ddp", "ddp_spawn"))]
)
def test_pruning_distillation_two_resumes_and_an_export_equal_one_process_with_the_whole_batch(strategy):
    expected = three_fits("one")
    if strategy == "ddp":
        launch(__file__)
    else:
        torch.testing.assert_close(three_fits("two", strategy)(X), expected(X), atol=1e-3, rtol=0)
    for path in ("two-step=16.ckpt", "two.safetensors"):
        loaded = prunekit.load_pruned(Residual(), path).eval()
        assert prunekit.Plan.of(loaded).kept == prunekit.Plan.of(expected).kept != {}
        torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), atol=1e-3, rtol=0)


if __name__ == "__main__":
    three_fits("two", "ddp")
