"""What a pruning fit says as it ends, and which checkpoint it leaves as the best."""

import json
import logging
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger

import prunekit
from prunekit import AutoPruningCallback, DistillationCallback
from tests.gaussians import Task, accuracy, batches, data, trained
from tests.modules import fit
from tests.oracles import torch_macs


def run(module, *callbacks, **options):
    return fit(module, *callbacks, **{"data": batches(), "val": batches(200, seed=9), "max_epochs": 2, **options})


def said(caplog):
    return [record.message for record in caplog.records if record.name == "prunekit"][-1]


def params(net):
    return sum(parameter.numel() for parameter in net.parameters())


def test_harmful_fine_tuning_leaves_the_cut_model_as_the_best_and_the_last_line_says_so(caplog):
    module, saver = Task(lr=1.0), ModelCheckpoint("saved", monitor="accuracy", mode="max", save_last=True)
    report = prunekit.FLOPsReportCallback(dirpath="report")
    run(module, callback := AutoPruningCallback(keep=0.25), report, saver)
    best = prunekit.load_pruned(Task(), saver.best_model_path).net
    scores = [accuracy(net, 200) for net in (trained(), best, module.net)]
    assert scores[2] < scores[1] - 0.05
    assert float(saver.best_model_score) == pytest.approx(scores[1])
    cost, heading, _, row, advice = said(caplog).splitlines()
    share = torch_macs(best, data()[0]) / torch_macs(trained(), data()[0])
    assert cost == f"The model keeps {share:.1%} of its FLOPs, and {params(best):,} of its 3,658 parameters."
    assert heading.split("  ")[0] == "On 200 validation samples"
    assert row.split() == ["accuracy", *(f"{score:.4f}" for score in scores)]
    assert "lower the learning rate" in advice
    assert advice.endswith("The best checkpoint is the model straight after the cut: epoch=0-step=0.ckpt.")
    stored = json.loads(Path("report/report.json").read_text())["verdict"]
    assert [stored[column]["accuracy"] for column in ("dense", "after_cut", "final")] == pytest.approx(scores)
    assert stored["samples"] == 200 == callback.verdict.samples
    assert advice in Path("report/report.html").read_text()
    torch.testing.assert_close(prunekit.load_pruned(Task(), "saved/last.ckpt").state_dict(), module.state_dict())


@pytest.mark.parametrize("start_step", [0, 9, 10])
def test_the_checkpoint_of_the_cut_resumes_to_as_many_steps(start_step):
    def callbacks():
        saver = ModelCheckpoint("saved", "{step}", monitor="accuracy", mode="max", save_top_k=-1)
        return AutoPruningCallback(start_step=start_step), DistillationCallback(), saver

    run(whole := Task(lr=1e-3), *callbacks())
    path = sorted(Path("saved").glob(f"step={start_step}*"), key=lambda path: len(path.name))[-1]
    assert prunekit.Plan.of(prunekit.load_pruned(Task(), path)).kept == prunekit.Plan.of(whole).kept
    again = callbacks()
    resumed = Task(lr=1e-3)
    assert run(resumed, *again, ckpt_path=path).global_step == 20
    assert again[0].verdict.dense == pytest.approx({"accuracy": accuracy(trained(), 200)}, abs=0.02)
    if start_step % 10 == 0:  # a loader starts afresh in the middle of an epoch
        torch.testing.assert_close(resumed.state_dict(), whole.state_dict())


def test_without_validation_the_verdict_gives_the_agreement(caplog):
    run(module := Task(), callback := AutoPruningCallback(keep=0.15), val=None)
    x = data(2000, seed=4)[0]
    assert callback.agreement == pytest.approx(
        float((module.net(x).argmax(1) == trained()(x).argmax(1)).float().mean()), abs=0.12
    )
    assert f"agreement is {callback.agreement:.1%}" in said(caplog)
    assert "moved" not in said(caplog)


def test_a_fit_that_began_with_a_pruned_model_gives_its_share_of_the_first_dense_one(caplog):
    run(module := Task(), AutoPruningCallback(keep=0.6), max_epochs=1)
    run(module, AutoPruningCallback(keep=0.6), max_epochs=1)
    share = torch_macs(module.net, data()[0]) / torch_macs(trained(), data()[0])
    assert share < 0.36
    assert f"has {share:.1%} of the first dense model's FLOPs" in said(caplog)


def test_extra_validations_reach_no_logger_and_no_metric_of_the_users():
    class WithMetric(Task):
        def __init__(self):
            super().__init__()
            self.metric, self.epochs = torchmetrics.Accuracy("multiclass", num_classes=10), 0

        def validation_step(self, batch, batch_idx):
            self.metric.update(self.net(batch[0]), batch[1])
            self.log("accuracy", self.metric)

        def on_validation_epoch_end(self):
            self.epochs += 1

    module, logger = WithMetric(), CSVLogger("logs")
    run(module, callback := AutoPruningCallback(), logger=logger, num_sanity_val_steps=0, max_steps=15)
    assert callback.verdict.dense == pytest.approx({"accuracy": accuracy(trained(), 200)})
    assert callback.verdict.final == pytest.approx({"accuracy": accuracy(module.net, 200)})
    heading, *rows = (line.split(",") for line in Path(logger.log_dir, "metrics.csv").read_text().splitlines())
    assert module.epochs == sum(bool(row[heading.index("accuracy")]) for row in rows) == 1


@pytest.mark.parametrize("monitor", [None, "accuracy"])
def test_a_dense_runs_best_checkpoint_outlives_a_resume_with_a_pruner(monitor):
    def saver():
        return ModelCheckpoint("saved", monitor=monitor, mode="max", save_last=True)

    run(Task(lr=1e-3), dense := saver(), max_epochs=1)
    content = Path(dense.best_model_path).read_bytes()
    run(Task(lr=1e-3), AutoPruningCallback(), pruned := saver(), max_epochs=3, ckpt_path="saved/last.ckpt")
    assert Path(dense.best_model_path).read_bytes() == content
    assert prunekit.Plan.of(prunekit.load_pruned(Task(), pruned.best_model_path)).kept


def test_the_verdict_reaches_the_terminal_once_and_can_be_silenced(capsys):
    run(Task(), AutoPruningCallback(), max_epochs=1)
    assert capsys.readouterr().err.count("prunekit: The model keeps") == 1
    logging.getLogger("prunekit").setLevel(logging.WARNING)
    try:
        run(Task(), AutoPruningCallback(), pl.Callback(), max_epochs=1)
    finally:
        logging.getLogger("prunekit").setLevel(logging.INFO)
    assert "prunekit" not in capsys.readouterr().err
