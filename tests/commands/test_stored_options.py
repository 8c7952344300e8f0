"""A checkpoint is data: whatever its options spell, nothing but prunekit's own classes is imported or built."""

import json
import sys
from pathlib import Path

import pytest
import torch
import yaml

from prunekit.cli import main
from prunekit.commands.shared.loading import load
from prunekit.commands.trainer_cli import build_cli
from prunekit.tasks import ClassificationTask, networks, weights
from tests.release.runs import write_data

FIXTURES = Path(__file__).parents[1] / "fixtures" / "release_1"
MARKER = {"class_path": "marker.Marker"}
ESCAPED = r'{"class\u005fpath": "marker.Marker"}'


@pytest.fixture(autouse=True)
def _marker(monkeypatch):
    """A module in the working folder, which no test may import unless it says so."""
    write_data()
    Path("marker.py").write_text("class Marker:\n    def __init__(self, *args, **kwargs): pass\n")
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    assert sys.modules.pop("marker", None) is None


def edited(name="classifier", entry=None, data=None, model_args=None, **options):
    checkpoint = torch.load(FIXTURES / f"{name}_v1.ckpt")
    checkpoint["prunekit_task"].update(entry or {})
    checkpoint["datamodule_hyper_parameters"].update(data or {})
    checkpoint["hyper_parameters"].update(options)
    checkpoint["hyper_parameters"]["model_args"].update(model_args or {})
    torch.save(checkpoint, "odd.ckpt")
    return "odd.ckpt"


def circle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize("command", ["test", "inspect", "export -o out.safetensors"])
def test_string_that_spells_a_class_stays_a_string(command, capsys):
    assert main([*command.split(), "--ckpt_path", edited(model_args={"depth": ESCAPED})]) == 2
    assert "small_resnet cannot be built with model_args" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_args": {"extra": MARKER}}, "only a recipe may do"),
        ({"model_args": {"widths": [[MARKER]]}}, "only a recipe may do"),
        ({"model_args": {"depth": torch.Tensor}}, "only a recipe may do"),
        ({"model_args": {"depth": r'"class\x5fpath": marker.Marker'}}, "cannot be built with model_args"),
        ({"model_args": {"depth": "spec.yaml"}}, "'depth': 'spec.yaml'"),
        ({"model_args": {"depth": circle()}}, "over 100,000 values"),
        ({"data": {"mean": ESCAPED}}, "mean and std need three numbers"),
        ({"data": {"crop": 1}}, "holds the option 'crop'"),
        ({"lr": "fast"}, "cannot be built from the options in odd.ckpt"),
        ({"model": "marker.Marker"}, "There is no classifier"),
        ({"model": "hf-hub:someone/model"}, "There is no classifier"),
        ({"model": "local-dir:."}, "There is no classifier"),
        ({"weights": "someone/model"}, "holds the option 'weights'"),
        ({"checkpoint": "other.ckpt"}, "holds the option 'checkpoint'"),
        ({"_instantiator": "marker.Marker"}, "holds the option '_instantiator'"),
        ({"_class_path": "marker.Marker"}, "holds the option '_class_path'"),
        ({"dict_kwargs": {"model": ESCAPED}}, "holds the option 'dict_kwargs'"),
        ({"entry": {"model": "marker.Marker"}}, "does not say how to build its model"),
        ({"entry": {"model": "prunekit.cli:import_module"}}, "does not say how to build its model"),
        ({"entry": {"data": "marker.Marker"}}, "No data is named"),
        ({"entry": {"classes": 7}}, "is damaged"),
        (
            {
                "name": "detector",
                "model": "small_retinanet",
                "model_args": {"widths": None, "backbone": "fcn_resnet50"},
            },
            "takes a ResNet as its backbone",
        ),
    ],
)
def test_stored_option_can_name_no_code_and_no_download(changes, cause, monkeypatch, capsys):
    monkeypatch.setattr(weights, "fetch", None)
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", None)
    Path("spec.yaml").write_text(json.dumps(MARKER))
    assert main(["test", "--ckpt_path", edited(**changes)]) == 2
    assert cause in capsys.readouterr().err


def test_model_args_as_pairs_are_refused(capsys):
    checkpoint = torch.load(edited())
    checkpoint["hyper_parameters"]["model_args"] = [("checkpoint_path", "other.pth")]
    torch.save(checkpoint, "odd.ckpt")
    assert main(["test", "--ckpt_path=odd.ckpt"]) == 2
    assert "its model_args is a list" in capsys.readouterr().err


def test_builders_get_no_file_to_open_by_the_command_or_by_lightnings_loader(monkeypatch):
    asked, build = [], networks.small_resnet
    monkeypatch.setattr(networks, "small_resnet", lambda **options: asked.append(options) or build(**options))
    monkeypatch.setattr(weights, "fetch", None)
    load(checkpoint=edited(model_args={"checkpoint_path": "other.pth"}))
    starts = {"weights": "someone/model", "backbone_weights": "DEFAULT", "checkpoint": "other.ckpt"}
    parser = {"_instantiator": "pytorch_lightning.cli.instantiate_module"}
    ClassificationTask.load_from_checkpoint(edited(model_args={"checkpoint_path": "other.pth"}, **starts, **parser))
    assert asked == [{"num_classes": 2, "in_channels": 3, "widths": [8]}] * 2


def test_saved_recipe_holds_the_stored_options_but_no_text_that_would_be_parsed(monkeypatch):
    build = networks.small_resnet
    monkeypatch.setattr(networks, "small_resnet", lambda note=None, **options: build(**options))
    short = ["--trainer.max_epochs=1", "--trainer.logger=false", "--trainer.enable_progress_bar=false"]
    for stored, saved in (({}, {"in_channels": 3, "widths": [8]}), ({"note": ESCAPED}, None)):
        assert main(["fit", "--model.checkpoint", edited(model_args=stored), *short]) == 0
        recipe = yaml.safe_load(Path("config.yaml").read_text())
        assert recipe["model"]["init_args"].get("model_args") == saved
        assert (recipe["model"]["init_args"]["model"], recipe["data"]["init_args"]["root"]) == (
            "small_resnet",
            "colours",
        )
        again = build_cli("fit", ["-c", "config.yaml"]).model
        assert again.hparams["model_args"] == {"in_channels": 3, "widths": [8], **stored}
        Path("config.yaml").unlink()


def test_users_options_override_or_extend_the_stored_ones():
    path = edited("detector", lr=0.5, max_detections=7, data={"batch_size": 3})
    options = ["--model.lr=1e-3", "--model.model_args.topk_candidates=9", "--data.augment+=vflip"]
    loaded = load(checkpoint=path, overrides=options)
    model, data = loaded.module.hparams, loaded.data.hparams
    assert (model["lr"], model["max_detections"]) == (1e-3, 7)  # 1e-3 is also the default
    assert model["model_args"] == {"widths": [4, 4, 4], "size": [48, 48], "topk_candidates": 9}
    assert (data["augment"], data["batch_size"]) == (["hflip", "vflip"], 3)
    whole = load(checkpoint=path, overrides=["--model.model_args={widths: [4, 4, 4]}", "--data.augment=[vflip]"])
    assert (whole.module.hparams["model_args"], whole.data.hparams["augment"]) == ({"widths": [4, 4, 4]}, ["vflip"])


def test_user_may_still_name_a_class(monkeypatch):
    asked, build = [], networks.small_resnet
    monkeypatch.setattr(networks, "small_resnet", lambda note, **options: asked.append(note) or build(**options))
    load(checkpoint=edited(), overrides=[f"--model.model_args.note={json.dumps(MARKER)}"])
    assert isinstance(asked[0], sys.modules.pop("marker").Marker)
