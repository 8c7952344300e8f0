"""Files that release 0.1.0 wrote open and resume, and seeded runs choose the channels that it chose."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import prunekit
from prunekit.cli import main
from prunekit.commands.trainer_cli import build_cli
from prunekit.report import Report, save
from prunekit.tasks import ClassificationTask, DetectionTask
from tests.release import runs

FIXTURES = Path(__file__).parents[1] / "fixtures" / "release_1"
PLANS = json.loads((FIXTURES / "plans.json").read_text())
RESULTS = json.loads((FIXTURES / "results.json").read_text())


def assert_outputs(module, expected):
    torch.testing.assert_close(runs.outputs(module), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", PLANS)
def test_seeded_run_gives_the_released_plan(name):
    runs.fit(module := runs.Net(), [runs.PLANS[name]()], 2)
    assert runs.kept(module) == PLANS[name] != {}


@pytest.mark.parametrize("name", runs.RESUMED)
def test_checkpoint_opens_and_resumes_to_the_released_result(name):
    assert_outputs(prunekit.load_pruned(runs.Net(1), FIXTURES / name), RESULTS[name]["saved"])
    runs.fit(module := runs.Net(2), runs.RESUMED[name](), 2, FIXTURES / name)
    assert runs.kept(module) == RESULTS[name]["kept"]
    assert_outputs(module, RESULTS[name]["resumed"])


@pytest.mark.parametrize(
    ("name", "task", "classes"),
    [
        ("classifier", ClassificationTask, ["blue", "red"]),
        ("detector", DetectionTask, ["circle", "square", "triangle"]),
    ],
)
def test_ready_task_opens_alone_and_with_its_saved_configuration(name, task, classes):
    runs.write_data()
    path = FIXTURES / f"{name}_v1.ckpt"
    assert task.load_from_checkpoint(path).classes == classes
    for recipe in ([], ["-c", str(FIXTURES / f"{name}_config_v1.yaml")]):
        assert build_cli("test", [*recipe, f"--ckpt_path={path}"]).run()[0] == pytest.approx(RESULTS[name], abs=1e-3)


def test_ready_task_resumes_from_its_saved_configuration():
    runs.write_data()
    path = FIXTURES / "classifier_v1.ckpt"
    recipe = ["-c", str(FIXTURES / "classifier_config_v1.yaml")]
    cli = build_cli("fit", [*recipe, f"--ckpt_path={path}", "--trainer.max_epochs=3"])
    cli.run()
    assert cli.trainer.global_step == 3
    assert runs.kept(cli.model) == runs.kept(ClassificationTask.load_from_checkpoint(path)) != {}


def test_report_opens_and_a_checkpoint_gives_its_figures_again():
    stored = json.loads((FIXTURES / "report_v1.json").read_text())
    report = Report.from_dict(stored)
    assert report.kept() == stored["pruned"]["flops"] / stored["dense"]["flops"] <= 0.7
    save(report, Path("old.html"))
    assert "net.layer1.0.conv1" in Path("old.html").read_text(encoding="utf-8")

    shutil.copy(FIXTURES / "classifier_v1.ckpt", "pruned.ckpt")
    assert main(["report", "--ckpt_path=pruned.ckpt", "--split=none"]) == 0
    again = json.loads(Path("report.json").read_text())
    for model in ("dense", "pruned"):
        assert (again[model]["flops"], again[model]["params"]) == (stored[model]["flops"], stored[model]["params"])
