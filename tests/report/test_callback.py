import copy
import csv
import json
import random
from pathlib import Path

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

import prunekit
from prunekit import FLOPsReportCallback, GroupFisherPruningCallback
from prunekit.errors import ConfigError, PrunekitWarning, TraceError
from prunekit.tasks import DetectionTask
from tests.modules import Classifier, Residual, Steps, StopAt, fit, loader, trainer
from tests.oracles import leftovers, torch_macs

SAMPLE = torch.zeros(1, 3, 6, 6)
# Residual's four 3x3 convolutions on 36 positions, and its linear layer.
DENSE_MACS = 36 * 9 * (3 * 16 + 16 * 24 + 24 * 16 + 16 * 32) + 32 * 4


def pruner(**options):
    return GroupFisherPruningCallback(**{"keep": 0.5, "interval": 2, "end_step": 6, "round_to": 1, **options})


def parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def assert_true_figures(report, module, sample=SAMPLE):
    assert (report.dense.macs, report.dense.params) == (torch_macs(Residual(), sample), parameters(Residual()))
    assert (report.pruned.macs, report.pruned.params) == (torch_macs(module.net, sample), parameters(module))


def test_alone_it_prints_logs_and_writes_the_cost_of_one_sample(capsys):
    run = fit(Classifier(), FLOPsReportCallback(dirpath="out"), max_steps=2, logger=CSVLogger("logs"))
    written = json.loads(Path("out/report.json").read_text())
    assert (written["format"], written["version"], written["input_shapes"]) == ("prunekit-report", 3, [[1, 3, 6, 6]])
    assert written["dense"] == written["pruned"]
    assert (written["dense"]["macs"], written["dense"]["flops"]) == (DENSE_MACS, 2 * DENSE_MACS)
    assert written["dense"]["activations"] == 36 * (16 + 24 + 16 + 32) + 4
    assert {row["name"]: row["dense"]["macs"] for row in written["layers"]}["net.a.0"] == 36 * 9 * 16 * 24
    assert sum(row["dense"]["params"] for row in written["layers"]) == parameters(Residual())
    assert sorted(path.name for path in Path("out").iterdir()) == ["report.html", "report.json"]
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("FLOPs (2 x MACs)", "430.4 k", "860.8 k", "net.a.0", "1x3x6x6"))
    with Path(run.logger.log_dir, "metrics.csv").open() as file:
        assert [float(row["cost/macs"]) for row in csv.DictReader(file)] == [DENSE_MACS] * 2


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("interval", [1, 2])
def test_beside_a_pruner_it_agrees_with_the_budget(order, interval):
    module, report, prune = Classifier(), FLOPsReportCallback(), pruner(interval=interval)
    fit(module, *[prune, report][::order], val=loader(), max_epochs=2)
    assert_true_figures(report.report, module)
    timeline = {point.step: point for point in report.report.timeline}
    assert timeline[0].flops_kept == 1
    assert [timeline[step].flops_kept for step, _ in prune.history] == pytest.approx([s for _, s in prune.history])
    assert report.report.kept() == pytest.approx(prune.history[-1][1])
    assert [step for step, point in timeline.items() if "val_loss" in point.metrics] == [4, 8]
    assert [group.name for group in report.report.frozen] == ["net.fc"]
    assert not leftovers(module)


def test_its_own_example_input_sets_the_size():
    module, large = Classifier(), torch.zeros(5, 3, 12, 12)
    report = FLOPsReportCallback(example_input=large)
    fit(module, pruner(), report, max_epochs=2)
    assert_true_figures(report.report, module, large[:1])
    assert report.report.timeline[-2].flops_kept == report.report.kept()


class Noisy(Classifier):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(F.dropout(batch[0], random.random() / 2)), batch[1])


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "64-true"])
def test_the_run_is_the_same_with_and_without_it(precision):
    def outcome(*callbacks):
        pl.seed_everything(0)
        module = Noisy()
        run = fit(module, *callbacks, max_steps=3, precision=precision)
        assert not leftovers(module)
        assert "training_step" not in vars(run.strategy)
        return module.state_dict(), torch.rand(1), random.random(), [each.training for each in module.modules()]

    report = FLOPsReportCallback(latency=True)
    torch.testing.assert_close(outcome(report), outcome(), rtol=0, atol=0)
    assert report.report.dense.macs == DENSE_MACS
    median, low, high = report.report.pruned.latency_ms
    assert 0 < low <= median <= high


def test_later_steps_run_nothing_of_it():
    class Probe(Classifier):
        def training_step(self, batch, batch_idx):
            seen.append("training_step" in {*vars(self), *vars(self.trainer.strategy)})
            return super().training_step(batch, batch_idx)

        def on_train_batch_start(self, *args):
            forwards_before_step.append(len(forwards))

    seen, forwards, forwards_before_step, module = [], [], [], Probe()
    handle = nn.modules.module.register_module_forward_hook(
        lambda layer, *_: forwards.append(1) if isinstance(layer, nn.Linear) else None
    )
    with handle:
        fit(module, FLOPsReportCallback(), max_steps=4)
    assert forwards_before_step[3] - forwards_before_step[1] == 2
    assert seen == [True, False, False, False]


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_a_pruned_checkpoint_is_compared_with_its_dense_form(stage):
    class Tested(Classifier):
        test_step = Classifier.validation_step

    fit(Tested(), pruner(), ModelCheckpoint("saved", "last", save_weights_only=True), max_epochs=2)
    module, report = Tested(), FLOPsReportCallback()
    (scores,) = getattr(trainer(report), stage)(module, loader(size=9), ckpt_path="saved/last.ckpt", verbose=False)
    assert_true_figures(report.report, module)  # at the size that the plan records
    assert report.report.kept() <= 0.5
    assert (report.report.dense.metrics, report.report.pruned.metrics) == ({}, scores)


def test_weights_without_a_plan_still_know_their_dense_form():
    pruned = Classifier()
    prunekit.prune(pruned.net, SAMPLE, round_to=1)
    torch.save(pruned.state_dict(), "bare.pt")
    module, report = prunekit.load_pruned(Classifier(), "bare.pt"), FLOPsReportCallback()
    fit(module, report, max_steps=1)
    assert_true_figures(report.report, pruned)
    assert report.report.timeline[0].flops_kept == pytest.approx(report.report.kept())


def test_a_validation_before_the_fit_gives_the_dense_metric():
    module, report = Classifier(), FLOPsReportCallback()
    run = trainer(pruner(), report, max_epochs=2)
    (dense,) = run.validate(module, loader(), verbose=False)
    run.fit(module, loader(), loader())
    assert report.report.dense.metrics == dense
    assert report.report.pruned.metrics == {"val_loss": run.callback_metrics["val_loss"].item()}
    other = Classifier(Residual(width=8))
    trainer(report).validate(other, loader(), verbose=False)
    assert (report.report.dense.macs, len(report.report.timeline)) == (torch_macs(other.net, SAMPLE), 1)


@pytest.mark.parametrize("order", [1, -1])
def test_a_resumed_run_reports_what_an_unbroken_one_does(order):
    def run(*extra, ckpt_path=None):
        report = FLOPsReportCallback()
        fit(copy.deepcopy(start), *[pruner(), report][::order], *extra, val=loader(), max_epochs=3, ckpt_path=ckpt_path)
        return report.report

    start = Classifier()
    with pytest.warns(PrunekitWarning, match="before the budget"):
        run(StopAt(4), ModelCheckpoint("saved", "last"))
    assert run(ckpt_path="saved/last.ckpt") == run()
    assert torch._dynamo.eval_frame._stance.stance == "default"


def test_a_resumed_run_keeps_the_first_input_size():
    fit(Classifier(), FLOPsReportCallback(), ModelCheckpoint("saved", "last"), max_epochs=1)
    report = FLOPsReportCallback()
    fit(Classifier(), report, data=loader(size=9), max_epochs=2, ckpt_path="saved/last.ckpt")
    assert report.report.dense.macs == DENSE_MACS


def test_a_detector_needs_no_example_input():
    arguments = {"widths": [8, 8, 16, 16], "fpn_channels": 16, "norm_groups": 4, "min_size": 32, "max_size": 32}
    task, report = DetectionTask("small_retinanet", 2, model_args=arguments), FLOPsReportCallback()
    image, target = torch.rand(3, 32, 32), {"boxes": torch.tensor([[2.0, 2, 20, 20]]), "labels": torch.tensor([1])}
    data = DataLoader([([image] * 2, [target] * 2)] * 4, batch_size=None)
    dense = torch_macs(task.net, [image])
    fit(task, report, pruner(keep=0.8, interval=1, end_step=2), data=data, max_epochs=1, limit_val_batches=0)
    assert (report.report.dense.macs, report.report.pruned.macs) == (dense, torch_macs(task.net, [image]))
    assert report.report.kept() <= 0.8


def test_manual_optimization_and_a_skipped_first_batch_in_the_other_package():
    class Manual(Steps, lightning.pytorch.LightningModule):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            if batch_idx:
                self.manual_backward(super().training_step(batch, batch_idx))
                self.optimizers().step()

    report = FLOPsReportCallback()
    fit(Manual(), report, max_epochs=1, package=lightning.pytorch)
    assert report.report.dense.macs == DENSE_MACS


@pytest.mark.parametrize("whole", [False, True])
def test_a_compiled_model_is_counted_under_its_own_names(whole):
    module, report = Classifier(), FLOPsReportCallback()
    if whole:
        module = torch.compile(module, backend="eager")
    else:
        module.net = torch.compile(module.net, backend="eager")
    fit(module, report, max_steps=2)
    assert (report.report.dense.macs, report.report.layers[0].name) == (DENSE_MACS, "net.stem.0")


def test_mistakes_are_named_by_the_first_step():
    Path("taken").touch()
    with pytest.raises(ConfigError, match="cannot be written to taken"):
        fit(Classifier(), FLOPsReportCallback(dirpath="taken"), max_steps=1)
    module = Classifier()
    run = trainer(FLOPsReportCallback(example_input=torch.zeros(1, 5, 6, 6)), max_steps=3)
    with pytest.raises(TraceError, match=r"\[1, 5, 6, 6\]"):
        run.fit(module, loader())
    assert run.global_step == 1
    assert not leftovers(module)


def test_a_failed_write_does_not_lose_the_run():
    Path("out/report.html").mkdir(parents=True)
    with pytest.warns(PrunekitWarning, match="could not be made"):
        assert fit(Classifier(), FLOPsReportCallback(dirpath="out"), max_steps=1).state.finished


@pytest.mark.slow
def test_two_processes_write_one_report_and_hand_it_to_the_parent():
    module, report = Classifier(), FLOPsReportCallback(dirpath="out")
    fit(module, report, pruner(), val=loader(), max_epochs=4, devices=2, strategy="ddp_spawn")
    assert_true_figures(report.report, module)
    assert report.report.kept() <= 0.5
    assert json.loads(Path("out/report.json").read_text()) == report.report.to_dict()


@pytest.mark.gpu
def test_on_cuda():
    module, report = Classifier(), FLOPsReportCallback(latency=True)
    fit(module, pruner(), report, max_epochs=2, accelerator="cuda", devices=1, precision="16-mixed")
    assert_true_figures(report.report, module)
    assert report.report.timed_on == torch.cuda.get_device_name()


def test_distillation_terms_are_not_among_the_evaluation_metrics():
    report, terms = FLOPsReportCallback(), [prunekit.Term("net.fc", "net.fc", nn.MSELoss(), name="soft")]
    fit(Classifier(), report, prunekit.DistillationCallback(terms), val=loader(), max_epochs=1)
    assert list(report.report.pruned.metrics) == ["val_loss"]
