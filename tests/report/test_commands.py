import json
import math
from pathlib import Path

import pytest
import torch
import torchvision
import yaml
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

from prunekit import FLOPsReportCallback, GroupFisherPruningCallback, load_pruned
from prunekit.cli import main
from prunekit.data import VOCDataModule, write_shapes
from prunekit.exporting import evaluation
from prunekit.tasks import DetectionTask
from tests.modules import Classifier, Residual, loader, trainer
from tests.oracles import torch_macs

HERE = "tests.report.test_commands"


class NoForward(Classifier):
    def __init__(self):
        super().__init__()

    def train_dataloader(self):
        return loader()

    val_dataloader = train_dataloader


class FixedView(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.a, self.b, self.fc = nn.Conv2d(3, width, 1), nn.Conv2d(width, 4, 1), nn.Linear(16, 2)

    def forward(self, x):
        return self.fc(self.b(self.a(x)).view(-1, 16))


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """A user's module without `forward`: its recipe, and its dense and pruned checkpoints."""
    root, module = tmp_path_factory.mktemp("own"), NoForward()
    pruner = {
        "class_path": "prunekit.GroupFisherPruningCallback",
        "init_args": {"exclude": ["net.top"], "round_to": "4"},
    }
    recipe = {"model": {"class_path": f"{HERE}.NoForward"}, "trainer": {"accelerator": "cpu", "callbacks": [pruner]}}
    (root / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    torch.save(module.state_dict(), root / "dense.pt")
    (dense,) = trainer().validate(module, verbose=False)
    pruning = GroupFisherPruningCallback(keep=0.5, interval=2, end_step=4, round_to=1)
    run = trainer(pruning, ModelCheckpoint(root, "pruned"), max_epochs=2)
    run.fit(module)
    return root, module, dense["val_loss"], run.callback_metrics["val_loss"].item(), pruning.history


def inspected(capsys, *argv):
    capsys.readouterr()
    assert main(["inspect", *map(str, argv), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("shape", [["1x3x2x2"], ["1", "3", "2", "2"], ["(8, 3, 2, 2)"]])
def test_inspect_an_import_path(capsys, shape):
    found = inspected(capsys, f"{HERE}:FixedView", "--args", "{width: 64}", "--input_shape", *shape)
    first, second, _ = found["groups"]
    macs = 4 * 64 * (3 + 4) + 32
    assert (found["flops"], found["smallest_keep"]) == (2 * macs, pytest.approx((4 * 8 * 7 + 32) / macs))
    assert first == {
        "name": "a",
        "width": 64,
        "share": pytest.approx(1 - 32 / macs),
        "members": ["a", "b"],
        "frozen_because": None,
    }
    assert second["frozen_because"]


def test_inspect_names_the_users_line(capsys):
    assert main(["inspect", f"{HERE}.FixedView", "--input_shape", "3x2x2"]) == 0
    printed = capsys.readouterr().out
    assert f"test_commands.py:{FixedView.forward.__code__.co_firstlineno + 1}" in printed
    assert "1 of 3 groups can be pruned" in printed
    assert "the smallest budget is keep=0.276 of the FLOPs" in printed


def test_inspect_follows_the_recipes_pruner_and_a_real_step(own, capsys):
    root, module, *_ = own
    found = inspected(capsys, root / "recipe.yaml")
    assert found["round_to"] == 4
    assert [group["name"] for group in found["groups"] if not group["frozen_because"]] == ["net.a.0"]
    found = inspected(capsys, root / "pruned.ckpt", "-c", root / "recipe.yaml")
    assert found["flops"] == 2 * torch_macs(module.net, torch.zeros(1, 3, 6, 6))


def test_inspect_forgets_a_pruner_that_a_later_recipe_replaces(own, capsys):
    Path("plain.yaml").write_text("trainer: {callbacks: []}")
    assert inspected(capsys, own[0] / "recipe.yaml", "-c", "plain.yaml")["round_to"] == 8


def test_report_shows_the_verdict_of_a_run_that_had_no_report_callback(own, capsys):
    root, _, dense_loss, pruned_loss, history = own
    assert main(["report", "-c", f"{root}/recipe.yaml", "--ckpt_path", f"{root}/pruned.ckpt", "--split", "none"]) == 0
    verdict = json.loads(Path("report.json").read_text())["verdict"]
    assert (verdict["dense"]["val_loss"], verdict["final"]["val_loss"]) == pytest.approx((dense_loss, pruned_loss))
    cost = f"The model keeps {history[-1][1]:.1%} of its FLOPs"
    assert cost in capsys.readouterr().out
    assert cost in Path("report.html").read_text()


def test_report_scores_both_models_and_draws_the_pruners_history(own):
    root, module, dense_loss, pruned_loss, history = own
    argv = ["-c", root / "recipe.yaml", "--ckpt_path", root / "pruned.ckpt", "--dense", root / "dense.pt"]
    assert main(["report", *map(str, argv), "-o", "out/page.html"]) == 0
    report, x = json.loads(Path("out/page.json").read_text()), torch.zeros(1, 3, 6, 6)
    assert (report["dense"]["macs"], report["pruned"]["macs"]) == (torch_macs(Residual(), x), torch_macs(module.net, x))
    losses = [report[side]["metrics"]["val_loss"] for side in ("dense", "pruned")]
    assert losses == pytest.approx([dense_loss, pruned_loss])
    assert [point["step"] for point in report["timeline"]] == [0, 2, 4, 8]
    assert [point["flops_kept"] for point in report["timeline"][:3]] == pytest.approx([1, *dict(history).values()])
    assert [group["name"] for group in report["frozen"]] == ["net.fc"]
    assert f"{pruned_loss:.4f}" in Path("out/page.html").read_text()


def scores(printed):
    return {
        row[0]: (float(row[1]), float(row[2])) for row in map(str.split, printed.splitlines()) if "val_" in str(row)
    }


def test_export_scores_the_file_and_not_the_model(own, capsys, monkeypatch):
    root, _, _, loss, _ = own
    argv = ["export", "-c", f"{root}/recipe.yaml", "--ckpt_path", f"{root}/pruned.ckpt", "--part", "net", "--evaluate"]
    assert main([*argv, "-o", "net.pt2"]) == 0
    assert scores(capsys.readouterr().out)["val_loss"] == pytest.approx((loss, loss), abs=1e-4)
    monkeypatch.setitem(evaluation.LOADERS, ".pt2", lambda *_: lambda tensors: [torch.zeros(len(tensors[0]), 4)])
    assert main([*argv, "-o", "net.pt2"]) == 0
    assert scores(capsys.readouterr().out)["val_loss"] == pytest.approx((loss, math.log(4)), abs=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("always::prunekit.PrunekitWarning")
def test_a_detectors_checkpoint_is_all_that_the_three_commands_need(capsys):
    write_shapes("shapes", train=48, val=8, test=4, size=48)
    arguments = {"widths": [16, 32, 32], "size": [48, 48], "scales": [0.2, 0.3, 0.4, 0.5], "topk_candidates": 20}
    task, report = DetectionTask("small_ssd", 3, model_args=arguments, lr=2e-2), FLOPsReportCallback()
    pruner = GroupFisherPruningCallback(keep=0.7, interval=2)
    trainer(pruner, report, ModelCheckpoint("out", "pruned"), max_epochs=4).fit(task, VOCDataModule("shapes"))
    assert inspected(capsys, "out/pruned.ckpt")["flops"] == report.report.pruned.flops
    assert main(["export", "--ckpt_path", "out/pruned.ckpt", "-o", "net.onnx", "--evaluate", "val"]) == 0
    in_torch, in_onnxruntime = scores(capsys.readouterr().out)["val_map"]
    assert in_torch > 0.01
    assert in_onnxruntime == pytest.approx(in_torch, abs=1e-3)
    Path("shapes").rename("gone")
    assert main(["report", "--ckpt_path", "out/pruned.ckpt"]) == 0
    assert "The report has no metrics" in capsys.readouterr().err
    assert json.loads(Path("report.json").read_text())["timeline"] == report.report.to_dict()["timeline"]


@pytest.mark.slow
def test_inspect_a_torchvision_model_by_one_images_shape(capsys):
    found = inspected(capsys, "torchvision.models.resnet18", "--input_shape", "3,32,32")
    assert found["flops"] == 2 * torch_macs(torchvision.models.resnet18(), torch.zeros(1, 3, 32, 32))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("inspect", "No model is named"),
        ("inspect missing.ckpt", "no checkpoint file"),
        ("inspect no_such.module --input_shape 1x3", "something to import"),
        ("inspect torch.nn.Linear --input_shape 1x3", "Give its arguments with --args"),
        ("inspect math.pi --input_shape 1x3", "gives a float"),
        ("inspect NET", "add --input_shape"),
        ("inspect NET --input_shape 1x-3", "is not a shape"),
        ("inspect NET --input_shape 99999x99999x99999", "more than"),
        ("inspect NET --input_shape 1x5x2x2", "does not run on an input"),
        ("inspect NET --input_shape 1x3x2x2 --exclude fx", "nearest paths are 'fc'"),
        ("inspect NET --input_shape 1x3x2x2 --round_to 0", "round_to=0"),
        ("inspect NET --args [", "is not a mapping"),
        ("export -c RECIPE --ckpt_path PRUNED", "required: -o/--output"),
        ("export -c RECIPE --ckpt_path PRUNED -o m.zip", "names no format"),
        ("export -c RECIPE --ckpt_path PRUNED -o m.onnx", "with --part: net"),
        ("export -c RECIPE --ckpt_path PRUNED -o m.onnx --part nett", "Nearest: 'net'"),
        ("export -c RECIPE --ckpt_path PRUNED -o m.safetensors --evaluate", "prunekit validate"),
        ("report -c RECIPE", "Give the pruned checkpoint"),
        ("report -c RECIPE --ckpt_path PRUNED -o page.json", "must name an .html file"),
        ("report -c RECIPE --ckpt_path PRUNED --dense PRUNED", "is itself pruned"),
    ],
)
def test_a_mistake_is_one_message(own, capsys, command, message):
    names = {"NET": f"{HERE}.FixedView", "RECIPE": f"{own[0]}/recipe.yaml", "PRUNED": f"{own[0]}/pruned.ckpt"}
    assert main([names.get(word, word) for word in command.split()]) == 2
    assert message in capsys.readouterr().err
    assert not list(Path().iterdir())


class Scaling(NoForward):
    """Its network gets values a hundred times those of the batch."""

    def validation_step(self, batch, batch_idx):
        super().validation_step((batch[0] * 100, batch[1]), batch_idx)

    def val_dataloader(self):
        return loader(samples=8)


def test_int8_is_calibrated_on_what_the_network_gets_from_training_batches(capsys):
    torch.save(Scaling().state_dict(), "dense.pt")
    argv = f"export --model {HERE}.Scaling --ckpt_path dense.pt --part net -o memory://b/m.onnx --int8 20 --evaluate"
    assert main([*argv.split(), "--dynamic_size", "--trainer.accelerator", "cpu"]) == 0
    printed, logged = capsys.readouterr()
    assert "layers in INT8" not in logged
    assert "input [batch, 3, input_height, input_width]" in printed
    assert "With 5 layers in INT8, calibrated on 24 samples" in printed
    in_torch, in_int8 = scores(printed)["val_loss"]
    assert in_int8 != in_torch
    assert in_int8 == pytest.approx(in_torch, rel=0.05)


def test_report_takes_the_dense_metric_from_the_run_and_scores_snapshots(own):
    module = NoForward()
    (dense,) = trainer().validate(module, verbose=False)
    pruning = GroupFisherPruningCallback(keep=0.4, interval=1, end_step=4, round_to=1, snapshots=[0.75])
    trainer(pruning, FLOPsReportCallback(), ModelCheckpoint("out", "pruned"), max_epochs=2).fit(module)
    argv = ["report", "-c", f"{own[0]}/recipe.yaml", "--ckpt_path", "out/pruned.ckpt"]
    assert main([*argv, "--snapshots", "out/pruned-75.ckpt"]) == 0
    report, snapshot = json.loads(Path("report.json").read_text()), load_pruned(NoForward(), "out/pruned-75.ckpt")
    assert report["dense"]["metrics"] == pytest.approx(dense)
    assert report["snapshots"] == [
        {
            "name": "pruned-75.ckpt",
            "flops_kept": torch_macs(snapshot.net, torch.zeros(1, 3, 6, 6)) / report["dense"]["macs"],
            "metrics": pytest.approx(trainer().validate(snapshot, verbose=False)[0]),
        }
    ]
    assert main([*argv, "--model", f"{HERE}.Scaling"]) == 0  # on other data, the run's score is no comparison
    assert json.loads(Path("report.json").read_text())["dense"]["metrics"] == {}


@pytest.mark.parametrize(
    "command", ["report -o old.html", "export --part net -o old.pt2", "export --part net -o old.safetensors"]
)
def test_a_full_disk_is_one_message_and_the_old_file_stays(own, capsys, command):
    resource, path = pytest.importorskip("resource"), Path(command.split()[-1])
    path.write_text("old")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, before[1]))
    try:
        status = main([*command.split(), "-c", f"{own[0]}/recipe.yaml", "--ckpt_path", f"{own[0]}/pruned.ckpt"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    (error,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("prunekit: error")]
    assert (status, str(path) in error, "File too large" in error) == (2, True, True)
    assert [(file, file.read_text()) for file in Path().iterdir()] == [(path, "old")]
