"""The files of every format open and resume. `write_fixtures.py` wrote them, with the release of that format."""

import json
import pkgutil
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import prunekit
from prunekit.cli import main
from prunekit.commands.trainer_cli import build_cli
from prunekit.report import Report, save
from prunekit.tasks import ClassificationTask, DetectionTask
from tests.pruning.latency.fake_clock import FakeClock
from tests.release import runs


class Release(NamedTuple):
    folder: Path
    results: dict

    @property
    def version(self):
        return f"v{self.folder.name.removeprefix('release_')}"

    def file(self, name, suffix=".ckpt"):
        return self.folder / f"{name}_{self.version}{suffix}"


FOLDERS = sorted((Path(__file__).parents[1] / "fixtures").glob("release_[0-9]*"))
RELEASES = [Release(folder, json.loads((folder / "results.json").read_text())) for folder in FOLDERS]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.version)


def each_fixture(*names):
    cases = [(release, name) for release in RELEASES for name in names if name in release.results]
    return pytest.mark.parametrize(("release", "name"), cases, ids=lambda value: getattr(value, "version", value))


def assert_outputs(module, expected):
    torch.testing.assert_close(runs.outputs(module), expected, rtol=1e-3, atol=1e-4)


def resume(release, name):
    """The module, which started with other weights than the checkpoint's, and the run's first callback."""
    run = runs.RUNS[name]
    module, callbacks = run.module(2), run.callbacks()
    trainer = runs.fit(module, callbacks, run.epochs, release.file(name))
    assert trainer.global_step == 4 * run.epochs
    return module, callbacks[0]


def assert_earlier_cuts_stand(module, saved_kept):
    kept = runs.kept(module)
    for key, axes in saved_kept.items():
        for axis, indices in axes.items():
            assert set(kept[key][axis]) <= set(indices)


@each_fixture(*runs.RUNS)
def test_checkpoint_opens_with_the_outputs_and_the_plan_that_it_was_saved_with(release, name):
    module, results = prunekit.load_pruned(runs.Net(1), release.file(name)), release.results[name]
    assert_outputs(module, results["saved"])
    if "saved_kept" in results:
        assert runs.kept(module) == results["saved_kept"]


@each_fixture("lasso", "connector", "fisher_distilled", "auto_after_the_cut")
def test_checkpoint_resumes_to_the_released_result(release, name):
    module, _ = resume(release, name)
    assert runs.kept(module) == release.results[name]["kept"]
    assert_outputs(module, release.results[name]["resumed"])


@each_fixture("auto_before_the_cut", "lasso_before_the_cut")
def test_checkpoint_from_before_the_cut_is_cut_once_within_the_budget(release, name):
    assert release.results[name]["saved_kept"] == {}
    module, pruner = resume(release, name)
    [(step, share)] = pruner.history
    assert step in (6, 7)
    assert 0.4 < runs.flops_kept(module) == pytest.approx(share)
    assert runs.flops_kept(module) <= 0.5
    # Other channels may go than in the release, but the checkpoint's weights are the ones that are cut.
    torch.testing.assert_close(runs.outputs(module), release.results[name]["resumed"], rtol=0, atol=0.06)


@each_fixture("max_drop")
def test_max_drop_resumes_to_a_model_within_the_limit(release, name):
    saved = prunekit.load_pruned(runs.Cliff(), release.file(name))
    module, pruner = resume(release, name)
    assert 0.4 <= runs.flops_kept(module) < 1
    assert runs.flops_kept(module) <= runs.flops_kept(saved) or runs.flops_kept(saved) < 0.4
    assert pruner.history[-1][1] == pytest.approx(runs.flops_kept(module))
    assert min(share for _, share in pruner.history) < 0.4


@each_fixture("latency")
def test_latency_budget_resumes_to_its_share_of_the_dense_time(release, name, monkeypatch):
    clock = FakeClock().install(monkeypatch)
    module, pruner = resume(release, name)
    assert pruner.done
    assert 0.5 <= clock.seconds(module, runs.IMAGES[:1]) / clock.seconds(runs.Net(), runs.IMAGES[:1]) <= 0.61
    assert_earlier_cuts_stand(module, release.results[name]["saved_kept"])


@each_fixture("encoder")
def test_plan_and_export_give_the_encoder_with_fewer_heads(release, name):
    planned = prunekit.Plan.load(release.file(name, ".json")).apply(runs.encoder())
    exported = prunekit.load_pruned(runs.encoder(1), release.file(name, ".safetensors"))
    for model in (planned, exported):
        assert model.self_attn.num_heads < 4
        torch.testing.assert_close(model(runs.TOKENS).tolist(), release.results[name], rtol=1e-3, atol=1e-4)


@each_fixture("edits")
def test_plan_and_export_keep_removed_branches_merges_and_the_resolution(release, name):
    edits = release.results[name]["edits"]
    assert {key.rpartition("_")[2] for key in edits} == {"removed", "merged", "resized"}
    planned = prunekit.Plan.load(release.file(name, ".json")).apply(runs.Patches())
    assert prunekit.Plan.of(planned).edits == edits
    exported = prunekit.load_pruned(runs.Patches(1), release.file(name, ".safetensors"))
    assert_outputs(exported, release.results[name]["outputs"])


@each_release
def test_class_paths_of_saved_configurations_and_checkpoints_resolve(release):
    for path in release.results["class paths"]:
        assert pkgutil.resolve_name(path).__name__ == path.rpartition(".")[2]


@each_release
@pytest.mark.parametrize(
    ("name", "task", "classes"),
    [
        ("classifier", ClassificationTask, ["blue", "red"]),
        ("detector", DetectionTask, ["circle", "square", "triangle"]),
    ],
)
def test_ready_task_opens_alone_and_with_its_saved_configuration(release, name, task, classes):
    runs.write_data()
    assert task.load_from_checkpoint(release.file(name)).classes == classes
    for recipe in ([], ["-c", str(release.file(f"{name}_config", ".yaml"))]):
        [scores] = build_cli("test", [*recipe, f"--ckpt_path={release.file(name)}"]).run()
        assert scores == pytest.approx(release.results[name], abs=1e-3)


@each_release
def test_ready_task_resumes_from_its_saved_configuration(release):
    runs.write_data()
    path, recipe = release.file("classifier"), release.file("classifier_config", ".yaml")
    cli = build_cli("fit", ["-c", str(recipe), f"--ckpt_path={path}", "--trainer.max_epochs=3"])
    cli.run()
    assert cli.trainer.global_step == 3
    assert runs.kept(cli.model) == runs.kept(ClassificationTask.load_from_checkpoint(path)) != {}


@each_release
def test_report_opens_and_a_checkpoint_gives_its_figures_again(release):
    stored = json.loads(release.file("report", ".json").read_text())
    report = Report.from_dict(stored)
    assert report.kept() == stored["pruned"]["flops"] / stored["dense"]["flops"] <= 0.7
    save(report, Path("old.html"))
    assert "net.layer1.0.conv1" in Path("old.html").read_text(encoding="utf-8")

    shutil.copy(release.file("classifier"), "pruned.ckpt")
    assert main(["report", "--ckpt_path=pruned.ckpt", "--split=none"]) == 0
    again = json.loads(Path("report.json").read_text())
    for model in ("dense", "pruned"):
        assert (again[model]["flops"], again[model]["params"]) == (stored[model]["flops"], stored[model]["params"])
