"""A budget is a share of the dense model, and an event is all or nothing, whatever happens to the run."""

import os
import signal

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch import nn

import prunekit
from prunekit.losses import KLDivergence
from prunekit.pruning.calibration import Repair
from tests.modules import Classifier, Residual, dataset, fit, loader
from tests.oracles import torch_macs

X, _ = dataset(8).tensors

# Each has an event after step 3.
PRUNERS = {
    "fisher": lambda **more: prunekit.GroupFisherPruningCallback(**{"interval": 3, "round_to": 1, **more}),
    "repair": lambda **more: PRUNERS["fisher"](repair=True, **more),
    "lasso": lambda **more: prunekit.LassoPruningCallback(**{"keep": 0.5, "start_step": 2, "round_to": 1, **more}),
    "auto": lambda **more: prunekit.AutoPruningCallback(**{"start_step": 2, "round_to": 1, **more}),
}


def share(module):
    return torch_macs(module.net, X) / torch_macs(Residual(), X)


def run(name, distilled, *more, seed=0, **options):
    """An epoch is one batch, since Lightning resumes a loader only at its start."""
    torch.manual_seed(seed)
    module, pruner = Classifier(), PRUNERS[name](**{"end_step": 5} if name in ("fisher", "repair") else {})
    terms = [
        prunekit.Term("net.top", "net.top", prunekit.losses.FeatureMSE()),
        prunekit.Term("net", "net", KLDivergence()),
    ]
    fit(
        module,
        pruner,
        *[prunekit.DistillationCallback(terms)] * distilled,
        *more,
        data=loader(8, 8),
        max_epochs=6,
        **options,
    )
    return module, pruner


def ctrl_c_ahead_of(method):
    def interrupted(*args, **kwargs):
        os.kill(os.getpid(), signal.SIGINT)
        return method(*args, **kwargs)

    return interrupted


@pytest.mark.parametrize("distilled", [False, True])
@pytest.mark.parametrize("name", PRUNERS)
def test_run_interrupted_before_within_or_after_an_event_resumes_to_the_same_model(name, distilled, monkeypatch):
    whole, pruner = run(name, distilled, ModelCheckpoint(".", "{step}", save_top_k=-1))
    moments = {"deciding": (type(pruner.pruner), "choose"), "between cut and refit": (Repair, "write")}
    for moment, (owner, method) in moments.items():
        with monkeypatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
            patch.setattr(owner, method, ctrl_c_ahead_of(getattr(owner, method)))
            signal.signal(signal.SIGINT, signal.default_int_handler)  # Lightning ignores it from the first one on
            run(name, distilled, OnExceptionCheckpoint(".", moment), enable_checkpointing=True)
        is_cut = share(prunekit.load_pruned(Classifier(), f"{moment}.ckpt")) < 1
        assert is_cut == (moment != "deciding")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for file in ("step=2", *moments, "step=4"):
        resumed, its_pruner = run(name, distilled, seed=1, ckpt_path=f"{file}.ckpt")
        assert its_pruner.history == pruner.history
        torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("first", "second"), [("fisher", "lasso"), ("lasso", "auto"), ("auto", "fisher"), ("lasso", None)]
)
@pytest.mark.parametrize("keep", [0.45, 0.3])
def test_budget_stays_a_share_of_the_dense_model_under_another_pruner(first, second, keep):
    fit(Classifier(), PRUNERS[first](keep=0.45), max_epochs=2).save_checkpoint("run.ckpt")
    if second is None:  # a run in between has dropped the pruner's state
        fit(Classifier(), prunekit.RestorePrunedCallback(), ckpt_path="run.ckpt", max_epochs=3).save_checkpoint(
            "run.ckpt"
        )
    fit(module := Classifier(), PRUNERS[second or first](keep=keep), ckpt_path="run.ckpt", max_epochs=5)
    assert keep - 0.03 <= share(module) <= keep


def test_finished_run_that_stops_at_the_target_stays_stopped():
    stopped = fit(Classifier(), PRUNERS["fisher"](end_step=4, stop_at_target=True), max_epochs=9)
    stopped.save_checkpoint("run.ckpt")
    resumed = fit(Classifier(), PRUNERS["fisher"](end_step=4, stop_at_target=True), ckpt_path="run.ckpt", max_epochs=9)
    assert resumed.global_step == stopped.global_step == 4


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("fisher", {"keep": np.float64(0.5), "interval": np.int64(2)}),
        ("fisher", {"end_step": np.int32(3), "round_to": np.int64(2), "min_group_keep": np.float32(0.25)}),
        ("lasso", {"keep": np.float32(0.5), "start_step": np.int64(1), "samples": np.int64(8)}),
    ],
)
def test_numpy_numbers_as_options_give_a_checkpoint_that_loads(name, options):
    fit(Classifier(), PRUNERS[name](**options), max_epochs=1).save_checkpoint("run.ckpt")
    assert share(prunekit.load_pruned(Classifier(), "run.ckpt")) <= 0.5


class WithoutFrozenLayers(Classifier):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(Residual(norm=False))
        self.strict_loading = False
        for block in (self.net.stem, self.net.a):
            block.requires_grad_(False)

    def state_dict(self, *args, **kwargs):
        return {key: x for key, x in super().state_dict().items() if not key.startswith(("net.stem", "net.a"))}


@pytest.mark.parametrize("name", PRUNERS)
def test_checkpoint_without_the_frozen_layers_resumes_to_the_same_weights(name):
    fit(whole := WithoutFrozenLayers(), PRUNERS[name](), ModelCheckpoint(".", "{step}", save_top_k=-1), max_epochs=3)
    fit(resumed := WithoutFrozenLayers(), PRUNERS[name](), ckpt_path="step=4.ckpt", max_epochs=3)
    torch.testing.assert_close(resumed.net.state_dict(), whole.net.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    "options", [{"fast_dev_run": True}, {"fast_dev_run": 3}, {"overfit_batches": 2, "max_epochs": 3}]
)
@pytest.mark.parametrize("name", PRUNERS)
def test_trial_runs_go_through_every_cut(name, options):
    late = {"start_step": 500} | ({"interval": 10} if name in ("fisher", "repair") else {})
    fit(module := Classifier(), PRUNERS[name](**late), prunekit.FLOPsReportCallback(), val=loader(), **options)
    assert share(module) <= 0.5


class TwoLevels(Classifier):
    def __init__(self):
        levels = (nn.Sequential(nn.Conv2d(3, 128, 3), nn.ReLU(), nn.Conv2d(128, 4, 4)) for _ in range(2))
        super().__init__(nn.ModuleList(levels), lr=0)

    def training_step(self, batch, batch_idx):
        busy, idle = (level(batch[0]).flatten(1) for level in self.net)
        return F.cross_entropy(busy, batch[1]) + 1e-4 * idle.square().mean()


def test_group_that_loses_nearly_everything_is_named_and_can_be_protected():
    with pytest.warns(prunekit.PrunekitWarning, match=r"over 90%.*'net\.1\.0' keeps 6%.*min_group_keep"):
        fit(TwoLevels(), PRUNERS["fisher"](round_to=8), max_steps=3)
    fit(module := TwoLevels(), PRUNERS["fisher"](round_to=8, min_group_keep=0.25), max_steps=3)
    assert module.net[1][0].out_channels == 32


def test_first_step_saves_no_activations_of_frozen_excluded_blocks():
    def saved_bytes(*callbacks):
        blocks = nn.Sequential(
            nn.Conv2d(3, 32, 1), *[nn.Sequential(nn.Conv2d(32, 32, 1), nn.ReLU()) for _ in range(16)]
        )
        head = nn.Conv2d(32, 64, 1), nn.ReLU(), nn.Conv2d(64, 4, 6), nn.Flatten()
        storages = {}

        class Counting(Classifier):
            def training_step(self, batch, batch_idx):
                def note(tensor):
                    with torch._C.DisableTorchFunction():  # or the tracer would see the storage being read
                        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
                    return tensor

                with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                    return super().training_step(batch, batch_idx)

        fit(Counting(nn.Sequential(blocks.requires_grad_(False), *head)), *callbacks, max_steps=1)
        return sum(storage.nbytes() for storage in storages.values())

    assert saved_bytes(PRUNERS["fisher"](keep=0.95, interval=1, exclude=["net.0"])) <= 1.2 * saved_bytes()
