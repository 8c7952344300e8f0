"""Odd names, full disks, URLs, and files that must not be replaced, on the command line."""

import json
import os
import runpy
import shutil
from pathlib import Path

import fsspec
import pytest
import torch
import yaml

import prunekit
from prunekit.cli import main
from prunekit.commands.recipes import bundled
from tests.release.runs import write_data

FIXTURES = Path(__file__).parents[1] / "fixtures" / "release_1"
CLASSIFIER, DETECTOR = (str(FIXTURES / f"{name}_v1.ckpt") for name in ("classifier", "detector"))


@pytest.fixture(autouse=True)
def _data():
    write_data()


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no control character in a file's name")
@pytest.mark.parametrize(("control", "escape"), [("\x1b", r"\x1b"), ("\x9b", r"\x9b"), ("\u202e", r"\u202e")])
def test_control_characters_in_names_are_shown_escaped(control, escape, capsys, caplog):
    name = f"a{control}[2J"
    checkpoint = torch.load(CLASSIFIER)
    torch.save(checkpoint, f"{name}.ckpt")
    checkpoint["prunekit_task"]["classes"] = [name, "red"]
    torch.save(checkpoint, "renamed.ckpt")
    commands = {
        f"test --ckpt_path {name}.gone": 2,
        "test --ckpt_path renamed.ckpt": 2,
        f"predict --ckpt_path {name}.ckpt --output {name}.json": 0,
        f"recipes lasso {name}.yaml": 0,
    }
    for command, status in commands.items():
        assert main([*command.split(), *["--trainer.enable_progress_bar=false"] * ("ckpt" in command)]) == status
        text = "".join(capsys.readouterr())
        assert f"a{escape}[2J" in text
        assert name not in text + "".join(caplog.messages)


@pytest.mark.parametrize(
    ("command", "target"),
    [
        (f"predict --ckpt_path {CLASSIFIER}", "predictions.json"),
        (f"predict --ckpt_path {DETECTOR} --draw drawn", "drawn/test_00000.jpg.drawn.jpg"),
        ("recipes lasso --force", "lasso.yaml"),
    ],
    ids=["predictions", "drawing", "recipe"],
)
def test_full_disk_gives_one_message_and_leaves_the_old_file(command, target, capsys):
    resource = pytest.importorskip("resource")
    Path(target).parent.mkdir(exist_ok=True)
    Path(target).write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        status = main(command.split())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2
    assert capsys.readouterr().err.endswith(f"prunekit: error: {target}: File too large.\n")
    assert Path(target).read_text() == "old"
    assert not list(Path().rglob(".prunekit-*"))


def test_recipes_checkpoints_and_outputs_may_be_urls(tmp_path):
    store, top = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    store.put_file(DETECTOR, f"{top}/model.ckpt")
    store.put_file(str(FIXTURES / "detector_config_v1.yaml"), f"{top}/recipe.yaml")
    start = ["-c", f"{top}/recipe.yaml", f"--model.checkpoint={top}/model.ckpt"]
    assert main(["fit", *start, f"--trainer.default_root_dir={top}/run"]) == 0
    assert yaml.safe_load(store.cat(f"{top}/run/config.yaml"))["model"]["init_args"]["model"] == "small_ssd"

    assert main(["predict", f"--ckpt_path={top}/model.ckpt", f"--output={top}/run", f"--draw={top}/drawn"]) == 0
    assert main(["predict", f"--ckpt_path={DETECTOR}"]) == 0
    assert (
        json.loads(store.cat(f"{top}/run/predictions.json")) == json.loads(Path("predictions.json").read_text()) != []
    )
    assert len(store.ls(f"{top}/drawn")) == 2

    assert main(["inspect", f"{top}/model.ckpt"]) == main(["recipes", "lasso", top]) == 0
    assert b"LassoPruningCallback" in store.cat(f"{top}/lasso.yaml")
    assert not list(Path().glob("memory*"))


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("own", ['{"accuracy": 0.9}', "[1, 2]", '{"version": 1, "dense": 5}', "\xff not JSON"])
def test_report_leaves_another_json_file_of_its_name_and_replaces_its_own(own, capsys):
    Path("results.json").write_text(own, encoding="latin-1")
    for _ in range(2):
        assert main(["report", f"--ckpt_path={CLASSIFIER}", "--split=none", "-o", "results.html"]) == 0
        assert "Wrote results.html and results-v1.json." in capsys.readouterr().out
    assert Path("results.json").read_text(encoding="latin-1") == own
    assert sorted(map(str, Path().glob("results*"))) == ["results-v1.json", "results.html", "results.json"]


RECIPE = "-c recipe.yaml --trainer.callbacks=[]"
SAVER = "{class_path: ModelCheckpoint,init_args: {dirpath: .,filename: model,enable_version_counter: false}}"


@pytest.mark.parametrize(
    "command",
    [
        "predict --ckpt_path model.ckpt --output ./model.ckpt",
        "predict -c recipe.yaml --ckpt_path model.ckpt --output recipe.yaml",
        "predict --ckpt_path model.ckpt --output shapes/Annotations/test_00000.xml",
        "predict --ckpt_path model.ckpt --data.predict_images photos --draw photos",
        "report --ckpt_path model.ckpt -o link.html",
        f"export {RECIPE} --model.checkpoint folder/model.safetensors -o folder/model.safetensors",
        f"export {RECIPE} --ckpt_path folder -o folder/model.safetensors",
        "fit -c recipe.yaml --model.checkpoint model.ckpt -c saver.yaml",
    ],
)
def test_no_command_replaces_its_own_input(command, capsys):
    shutil.copy(DETECTOR, "model.ckpt")
    shutil.copy(FIXTURES / "detector_config_v1.yaml", "recipe.yaml")
    Path("saver.yaml").write_text(f"trainer: {{enable_checkpointing: true, callbacks: [{SAVER}]}}")
    Path("link.html").symlink_to("model.ckpt")
    Path("photos").mkdir()
    for name in ("a.jpg", "a.jpg.drawn.jpg"):
        shutil.copy("shapes/JPEGImages/test_00000.jpg", f"photos/{name}")
    if "folder" in command:
        assert main(["export", "--ckpt_path=model.ckpt", "--output=folder/model.safetensors"]) == 0
    before = contents()
    assert main(command.split()) == 2
    assert "would replace" in capsys.readouterr().err
    assert contents() == before


def test_predictions_among_the_data_replace_earlier_ones():
    for _ in range(2):
        assert main(["predict", f"--ckpt_path={CLASSIFIER}", "--output=colours/predictions.json"]) == 0


def test_fine_tuning_does_not_replace_the_checkpoint_that_it_starts_from():
    shutil.copy(CLASSIFIER, "finetuned.ckpt")
    with pytest.raises(prunekit.PrunekitError, match="would replace"):
        runpy.run_path(str(bundled()["finetune.py"]))["main"](["finetuned.ckpt"])


def test_saved_configuration_replaces_no_other():
    shutil.copy(FIXTURES / "detector_config_v1.yaml", "config.yaml")
    for recipe, rate in (("config.yaml", 0.01), ("config.yaml", 0.01), ("config-v1.yaml", 0.02)):
        assert main(["fit", "-c", recipe, f"--model.lr={rate}"]) == 0
    rates = {path.name: yaml.safe_load(path.read_text())["model"]["init_args"]["lr"] for path in Path().glob("*.yaml")}
    assert rates == {"config.yaml": 0.001, "config-v1.yaml": 0.01, "config-v2.yaml": 0.02}


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"prunekit {prunekit.__version__}\n"
