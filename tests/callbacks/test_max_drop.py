"""`AutoPruningCallback(monitor=, mode=, max_drop=)`, on a made-up metric whose right answer is known."""

import copy

import pytest
import torch
from pytorch_lightning.callbacks import EMAWeightAveraging, LambdaCallback, ModelCheckpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO

import prunekit
from prunekit.errors import ConfigError
from prunekit.trainer.run import validations_after
from tests.modules import Classifier, Residual, StopAt, dataset, fit, loader
from tests.oracles import leftovers, torch_macs
from tests.trainer.test_copies import AveragingCallback

X, _ = dataset(8).tensors


def share(module):
    return torch_macs(module.net, X[:1]) / torch_macs(Residual(), X[:1])


class Cliff(Classifier):
    """Scores 0.9 while it has at least `edge` of its FLOPs, and 0.5 below that."""

    def __init__(self, edge=0.3):
        super().__init__()
        self.edge, self.validated = edge, []

    def validation_step(self, batch, batch_idx):
        layers = [(block[0], 36) for block in (self.net.stem, self.net.a, self.net.b, self.net.top)]
        macs = sum(layer.weight.numel() * positions for layer, positions in [*layers, (self.net.fc, 1)])
        kept = macs / 430_400
        score = 0.9 if kept >= self.edge else 0.5
        self.log_dict({"accuracy": score, "error": 1 - score})
        self.validated.append((kept, copy.deepcopy(self.state_dict())))


def pruner(**options):
    limit = {"monitor": "accuracy", "mode": "max", "max_drop": 0.01}
    return prunekit.AutoPruningCallback(**{**limit, "samples": 16, "round_to": 1, "start_step": 0, **options})


def run(module, *callbacks, **options):
    return fit(module, *callbacks, **{"data": loader(16), "val": loader(samples=8), "max_epochs": 5, **options})


@pytest.mark.parametrize(
    ("options", "more"),
    [({}, prunekit.DistillationCallback), ({"monitor": "error", "mode": "min"}, EMAWeightAveraging)],
)
def test_run_goes_back_to_the_smallest_model_within_the_drop_and_everything_agrees(options, more, tmp_path):
    module, callback, report = Cliff(), pruner(**options), prunekit.FLOPsReportCallback()
    saver = ModelCheckpoint(tmp_path / "best", monitor="accuracy", mode="max", save_last=True)
    run(module, callback, more(), report, saver).save_checkpoint("after.ckpt")
    assert module.validated[0][0] == 1
    assert module.validated[-1][0] < 0.3
    smallest, weights = [stage for stage in module.validated if stage[0] >= 0.3][-1]
    assert share(module) == pytest.approx(smallest) == callback.history[-1][1] == report.report.kept() < 0.5
    torch.testing.assert_close(module.state_dict(), weights, atol=0, rtol=0)
    assert callback.plan.kept == prunekit.Plan.of(module).kept
    assert float(saver.best_model_score) == pytest.approx(0.9) == report.report.pruned.metrics["accuracy"]
    for path in (saver.best_model_path, saver.last_model_path, "after.ckpt"):
        torch.testing.assert_close(prunekit.load_pruned(Cliff(), path).state_dict(), weights, atol=0, rtol=0)
    assert len(list((tmp_path / "best").iterdir())) == 2
    assert float(module.trainer.callback_metrics["accuracy"]) == pytest.approx(0.9)
    assert not leftovers(module)


def test_stopped_run_keeps_its_own_checkpoint_and_an_outside_average_goes_back_too(tmp_path):
    module, average = Cliff(edge=0.9), AveragingCallback()
    with pytest.warns(prunekit.PrunekitWarning, match="No pruned model"):
        run(module, pruner(), average, StopAt(4), ModelCheckpoint(tmp_path / "run", "{step}"))
    assert sorted(path.stem for path in (tmp_path / "run").iterdir()) == ["step=4", "within-max-drop"]
    for tensors in (average.average.parameters(), average.shadows):
        torch.testing.assert_close(list(tensors), list(module.parameters()))


def test_a_fixed_file_name_holds_the_final_model_and_an_earlier_runs_result_stays(tmp_path):
    run(module := Cliff(), pruner(), ModelCheckpoint(tmp_path / "fixed", "pruned"))
    assert [path.name for path in (tmp_path / "fixed").iterdir()] == ["pruned.ckpt"]
    assert share(prunekit.load_pruned(Cliff(), tmp_path / "fixed/pruned.ckpt")) == share(module) >= 0.3
    for _ in range(2):
        run(Cliff(), pruner(), ModelCheckpoint(tmp_path / "twice"), max_epochs=1)
    assert sorted(path.stem for path in (tmp_path / "twice").iterdir()) == ["within-max-drop", "within-max-drop-v1"]


class TwoLoaders(Cliff):
    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("psnr_lr", 0 if self.trainer.sanity_checking else 0.9 - dataloader_idx / 10)


def test_dense_score_is_that_of_a_real_validation_on_each_loader():
    callback, report = pruner(monitor="psnr_lr/dataloader_idx_1"), prunekit.FLOPsReportCallback()
    run(TwoLoaders(), callback, report, val=[loader(samples=8)] * 2, max_epochs=1)
    assert callback.pruner.dense_score == pytest.approx(0.8) == report.report.dense.metrics[callback.monitor]


@pytest.mark.parametrize(
    "options",
    [
        {"val_check_interval": 0.6},
        {"val_check_interval": 2, "accumulate_grad_batches": 2},
        {"check_val_every_n_epoch": 2},
        {"val_check_interval": 4, "check_val_every_n_epoch": None},
    ],
    ids=str,
)
def test_validations_left_are_those_that_the_trainer_then_runs(options):
    foreseen, validated = {}, []
    watcher = LambdaCallback(
        on_train_batch_end=lambda trainer, *_: foreseen.update(
            {trainer.global_step: validations_after(trainer, trainer.global_step - 1)}
        ),
        on_validation_end=lambda trainer, _: validated.append(trainer.global_step),
    )
    run(Cliff(), watcher, data=loader(4, samples=20), max_epochs=3, num_sanity_val_steps=0, **options)
    assert foreseen == {step: sum(at >= step for at in validated) for step in foreseen}


def test_checkpoint_that_was_pruned_without_a_dense_score_is_refused():
    run(Cliff(), prunekit.AutoPruningCallback(samples=16, cuts=["width"]), max_epochs=1).save_checkpoint("half.ckpt")
    with pytest.raises(ConfigError, match="pruned without max_drop"):
        run(Cliff(), pruner(), ckpt_path="half.ckpt")


def test_a_slow_recovery_is_not_followed_by_a_harder_cut():
    class Slow(Cliff):
        def log_dict(self, metrics):
            super().log_dict({"accuracy": 0.5 if 0 < self.global_step < 8 else 0.9})

    run(Slow(), callback := pruner(), max_epochs=5)
    first, second = (kept for _, kept in callback.history)
    assert second / first == pytest.approx(first, abs=0.03)


def test_keep_is_the_furthest_that_it_goes():
    run(module := Cliff(edge=0), pruner(keep=0.4), max_epochs=3)
    assert 0.37 <= share(module) <= 0.4


def test_furthest_that_the_model_allows_is_no_error():
    run(module := Cliff(edge=0), pruner(round_to=8, cuts=["width"]), max_epochs=3, num_sanity_val_steps=0)
    assert [block[0].out_channels for block in (module.net.stem, module.net.a, module.net.top)] == [8, 8, 8]


def test_dense_model_comes_back_with_a_warning_if_no_stage_holds():
    module = Cliff(edge=1)
    dense = copy.deepcopy(module.state_dict())
    with pytest.warns(prunekit.PrunekitWarning, match=r"No pruned model kept 'accuracy' within max_drop=0\.01"):
        run(module, callback := pruner(), max_epochs=2)
    torch.testing.assert_close(module.state_dict(), dense, atol=0, rtol=0)
    assert not callback.plan.kept
    assert str(module) == str(Cliff())


def test_resume_in_any_stage_ends_with_the_same_model(tmp_path):
    whole = Cliff()
    run(whole, callback := pruner(), prunekit.DistillationCallback(), ModelCheckpoint(".", "{epoch}", save_top_k=-1))
    for epoch in (0, 3):
        run(resumed := Cliff(), again := pruner(), prunekit.DistillationCallback(), ckpt_path=f"epoch={epoch}.ckpt")
        assert again.history == callback.history
        torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=1e-6, rtol=0)


def test_resume_from_the_last_epochs_checkpoint_ends_within_the_limit():
    run(whole := Cliff(), pruner(), ModelCheckpoint(".", "{epoch}", save_top_k=-1))
    assert share(prunekit.load_pruned(Cliff(), "epoch=4.ckpt")) < 0.3
    run(resumed := Cliff(), pruner(), saver := ModelCheckpoint("again"), ckpt_path="epoch=4.ckpt")
    for module in (resumed, prunekit.load_pruned(Cliff(), saver.best_model_path)):
        torch.testing.assert_close(module.state_dict(), whole.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("save_last", "failing"), [(True, "last.ckpt"), ("link", "within-max-drop.ckpt")])
def test_the_last_checkpoint_survives_a_final_write_that_fails(save_last, failing):
    class FullDisk(TorchCheckpointIO):
        is_full = False

        def save_checkpoint(self, checkpoint, path, **options):
            if self.is_full and path.endswith(failing):
                raise OSError("No space left on device")
            super().save_checkpoint(checkpoint, path, **options)

    disk = FullDisk()
    fills = LambdaCallback(on_train_end=lambda *_: setattr(disk, "is_full", True))
    with pytest.raises(OSError, match="No space"):
        run(Cliff(), fills, pruner(), ModelCheckpoint("saved", save_last=save_last), plugins=[disk], max_epochs=2)
    assert torch.load("saved/last.ckpt")["global_step"] == 4


def test_monitor_that_is_never_logged_is_an_error_that_lists_those_that_are():
    module = Cliff()
    with pytest.raises(ConfigError, match=r"'val_acc' is not logged.*'accuracy', 'error'"):
        run(module, pruner(monitor="val_acc"))
    assert module.trainer.global_step == 0
    with pytest.raises(ConfigError, match="validation loader"):
        run(Cliff(), pruner(), val=None)


@pytest.mark.parametrize("options", [{"mode": None}, {"mode": "best"}, {"max_drop": -1}, {"max_drop": None}])
def test_bad_limit_fails_in_the_constructor(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        pruner(**options)


def test_fast_dev_run_tries_one_cut():
    run(module := Cliff(), pruner(), fast_dev_run=True)
    assert share(module) < 1


class RankDependent(Cliff):
    """The ranks' scores fall on either side of the limit, and their mean within it."""

    def log_dict(self, metrics):
        offset = 0.02 * (self.global_rank - 0.5) * 2 if self.global_step else 0
        super().log_dict({"accuracy": metrics["accuracy"] + offset})

    def on_fit_end(self):
        torch.save(dict(self.named_parameters()), f"rank{self.global_rank}.pt")


@pytest.mark.slow
def test_two_ranks_go_back_to_the_same_model():
    run(module := RankDependent(), callback := pruner(), data=loader(8), devices=2, strategy="ddp_spawn")
    torch.testing.assert_close(torch.load("rank0.pt"), torch.load("rank1.pt"), atol=0, rtol=0)
    torch.testing.assert_close(dict(module.named_parameters()), torch.load("rank0.pt"), atol=0, rtol=0)
    assert 0.3 <= share(module) == pytest.approx(callback.history[-1][1])
    assert share(module) < 0.5
