"""What a report needs to answer "was it worth it?"."""

import contextlib
import copy
import json
import re
from pathlib import Path

import lightning.pytorch
import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import LearningRateMonitor, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger

import prunekit
from prunekit import FLOPsReportCallback
from prunekit.errors import PrunekitWarning
from prunekit.program import Program
from prunekit.report import Report, compare, table
from prunekit.report.page import page
from prunekit.report.record import Point, Stage
from prunekit.report.summary import headlines, stages
from prunekit.report.table import method
from tests.modules import Classifier, Residual, Steps, fit, loader, trainer
from tests.report.test_callback import SAMPLE, assert_true_figures, pruner
from tests.report.test_page import Parsed, report_with


def score(module):
    return trainer().validate(copy.deepcopy(module), loader(), verbose=False)[0]


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_the_dense_model_is_scored_on_the_whole_loader_and_training_is_the_same(sanity_steps):
    def outcome(*callbacks):
        module = copy.deepcopy(start)
        run = fit(module, pruner(), *callbacks, val=loader(), max_epochs=2, num_sanity_val_steps=sanity_steps)
        assert (run.num_sanity_val_steps, "_run_sanity_check" in vars(run)) == (sanity_steps, False)
        return module.state_dict()

    start, report = Classifier(), FLOPsReportCallback()
    torch.testing.assert_close(outcome(report), outcome(), rtol=0, atol=0)
    assert (report.report.dense.metrics, report.report.dense_step) == (pytest.approx(score(start)), 0)
    assert "has had 8 more steps" in table(report.report)


def test_a_dense_checkpoint_that_is_resumed_with_a_pruner_is_scored_too():
    class Other(Steps, lightning.pytorch.LightningModule):
        pass

    def resumed(*callbacks):
        options = {"val": loader(), "max_epochs": 3, "ckpt_path": "dense.ckpt", "package": lightning.pytorch}
        return fit(Other(), pruner(end_step=8), *callbacks, **options).fit_loop.state_dict()

    fit(dense := Classifier(), ModelCheckpoint(".", "dense"), val=loader(), max_epochs=1)
    assert resumed(report := FLOPsReportCallback()) == resumed()
    assert (report.report.dense.metrics, report.report.dense_step) == (pytest.approx(score(dense)), 4)


def test_a_module_that_cannot_validate_before_it_trains_still_runs():
    class Late(Classifier):
        def on_train_batch_start(self, *_):
            assert (self.trainer.training, self.net.training, torch.is_grad_enabled()) == (True, True, True)
            self.offset = 0

        def validation_step(self, batch, batch_idx):
            super().validation_step((batch[0] + self.offset, batch[1]), batch_idx)

    report = FLOPsReportCallback()
    with pytest.warns(PrunekitWarning, match="cannot be validated before it trains.*offset"):
        fit(module := Late(), pruner(), report, val=loader(), max_epochs=2, num_sanity_val_steps=0)
    assert (report.report.dense.metrics, report.report.pruned.metrics) == ({}, pytest.approx(score(module)))


def test_only_what_validation_scores_is_a_metric():
    class Chatty(Classifier):
        def training_step(self, batch, batch_idx):
            self.log_dict({"loss": 1.0, "step_size": 0.1, "acc": 0.5})
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            self.log_dict({"val_loss": 2.0, "val/lr": 0.1, "slr_ap": 0.3})
            self.log("top1", 0.75, on_step=True, on_epoch=True)

    report, best = FLOPsReportCallback(), ModelCheckpoint("saved", monitor="top1")
    fit(Chatty(), report, LearningRateMonitor("step"), best, val=loader(), max_epochs=2, logger=CSVLogger("logs"))
    assert report.report.pruned.metrics == pytest.approx({"val_loss": 2, "slr_ap": 0.3, "top1": 0.75})
    assert headlines(report.report, "->")[1].label == "Metric: top1"


def test_frozen_layers_and_those_at_their_floor_are_marked():
    module, report = Classifier(), FLOPsReportCallback()
    fit(module, pruner(keep=0.62, round_to=8, exclude=["net.top"]), report, max_epochs=2)
    assert module.net.a[0].out_channels == 8
    limits = {row.name: row.limit for row in report.report.layers if row.dense.width}
    assert limits == {"net.a.0": "floor"} | dict.fromkeys(["net.stem.0", "net.b.0", "net.top.0", "net.fc"], "frozen")
    assert "<em>floor</em> 8 of 24" in page(report.report)
    fit(Classifier(), pruner(keep=0.9), report, max_epochs=2)
    assert [row.name for row in report.report.layers if row.limit] == ["net.fc"]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("step", [0, 4])
def test_a_stage_that_is_put_back_is_the_one_described(order, step):
    class FallsOff(Classifier):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.log("holds", float(self.global_step <= step))

    module, report = FallsOff(), FLOPsReportCallback(dirpath="out")
    staged = prunekit.AutoPruningCallback(monitor="holds", mode="max", max_drop=0.1, samples=16, start_step=0)
    with contextlib.nullcontext() if step else pytest.warns(PrunekitWarning, match="No pruned model"):
        fit(module, *[staged, report][::order], val=loader(), max_epochs=2)
    written = Report.from_dict(json.loads(Path("out/report.json").read_text()))
    assert_true_figures(written, module)
    assert written.kept() > 0.4
    assert written.pruned.metrics["val_loss"] == pytest.approx(score(module)["val_loss"])
    names = ["dense", "final"] if step else ["final"]
    assert [stage.name for stage in stages(written)] == [*names, "step 8"]
    assert f"put back the model of step {step}" in Path("out/report.html").read_text()


def test_the_page_opens_with_speed_metric_and_size_and_plots_each_stage():
    report = report_with("acc")
    report.dense.metrics, report.snapshots = {"loss": 1.0, "acc": 0.625}, [Stage("half.ckpt", 0.5, {"acc": 0.6})]
    report.dense.latency_ms, report.pruned.latency_ms = [9.0, 8.0, 10.0], [4.0, 3.0, 5.0]
    report.timeline.insert(1, Point(2, 0.75, {"acc": 0.55}))
    parsed = Parsed(page(report))
    text = " ".join(" ".join(parsed.texts).split()).partition("} acc ")[2]
    assert re.match(r"Speed 2.25x as fast .* Metric: acc 0.6250 → 0.5000 -0.1250 .* Size 904 B → 232 B", text)
    assert "dense 100.0% 0.6250 step 2 75.0% 0.5500 half.ckpt 50.0% 0.6000 final 25.0% 0.5000" in text
    line = next(attributes["d"] for tag, attributes in parsed.tags if tag == "path")
    x, y = torch.tensor([list(map(float, point.split(","))) for point in line.split()[1:]]).T
    assert ((x - x[3]) / (x[0] - x[3])).tolist() == pytest.approx([1, 2 / 3, 1 / 3, 0], abs=0.01)
    assert ((y - y[3]) / (y[0] - y[3])).tolist() == pytest.approx([1, 0.4, 0.8, 0], abs=0.01)
    assert text.count("MACs") == 2  # the definition of a FLOP, and the note under it


def test_the_caption_shows_one_input_without_its_batch_or_labels():
    class WithLoss(Residual):
        def forward(self, x, labels):
            return F.cross_entropy(super().forward(x).view(8, 4), labels)

    report = compare(WithLoss(), Program.of((torch.rand(8, 3, 6, 6), torch.zeros(8).long())))
    assert report.dense.macs == prunekit.count(Residual(), SAMPLE).macs
    assert "one sample of shape 1x3x6x6, on which" in method(report)


def test_a_format_1_report_still_makes_a_page():
    stored = json.loads((Path(__file__).parents[1] / "fixtures" / "release_1" / "report_v1.json").read_text())
    report = Report.from_dict(stored)
    assert (stored["version"], report.pruned.flops) == (1, stored["pruned"]["flops"])
    assert f"{stored['pruned']['flops'] / stored['dense']['flops']:.1%} of the FLOPs" in page(report)
