"""Odd names, full disks and URLs on the command line."""

import json
import os
from pathlib import Path

import fsspec
import pytest
import torch
import yaml

from prunekit.cli import main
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
