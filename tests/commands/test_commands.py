import csv
import json
import runpy
import shutil
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from prunekit.cli import main
from prunekit.commands import recipes
from prunekit.commands.shared.loading import load
from prunekit.data import write_shapes
from prunekit.tasks import DetectionTask
from tests.data.files import coco, coco_content, image, write
from tests.tasks.test_mean_ap import as_coco

RECIPE = """
seed_everything: 0
model:
  class_path: prunekit.tasks.DetectionTask
  init_args:
    model: small_ssd
    model_args: {{widths: [16, 16, 16], size: [48, 48], scales: [0.2, 0.3, 0.4, 0.5], topk_candidates: 20,
                 score_thresh: 0}}
    lr: 2e-2
data:
  class_path: prunekit.data.VOCDataModule
  init_args: {{root: {root}/shapes}}
trainer:
  max_epochs: 1
  enable_progress_bar: false
  enable_model_summary: false
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {{dirpath: out, filename: model}}
"""
OWN_MODULE = """
import {package} as pl
import torch
from torch import nn

class Net(pl.LightningModule):
    def __init__(self, width: int = 32):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 2))
    def forward(self, x):
        return self.layers(x)
    def training_step(self, batch, index):
        return self(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.arange(96.0).reshape(24, 4).sin(), batch_size=2)
    predict_dataloader = train_dataloader
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A folder with data, a recipe, and a checkpoint that started from weights which are gone."""
    root = tmp_path_factory.mktemp("run")
    write_shapes(root / "shapes", train=12, val=4, test=4, size=48)
    write(root / "recipe.yaml", RECIPE.format(root=root))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        torch.save(DetectionTask("small_ssd", 3, model_args={"widths": [16] * 3}).state_dict(), "first.pt")
        options = ["--model.weights", "first.pt", "--trainer.max_epochs=12", "--trainer.check_val_every_n_epoch=12"]
        assert main(["fit", "-c", "recipe.yaml", *options]) == 0
        Path("first.pt").unlink()
    return root


def logged(name, folder="."):
    newest = max(Path(folder, "lightning_logs").glob("*/metrics.csv"), key=lambda path: path.parent.name)
    return [float(row[name]) for row in csv.DictReader(newest.read_text().splitlines()) if row[name]][-1]


@pytest.mark.parametrize("recipe", [None, "recipe.yaml", "lightning_logs/version_0/config.yaml"])
def test_checkpoint_validates_to_the_figure_of_its_fit(run, recipe):
    assert main(["validate", f"--ckpt_path={run}/out/model.ckpt", *(["-c", str(run / recipe)] if recipe else [])]) == 0
    assert logged("val_map") == logged("val_map", run) > 0


@pytest.mark.slow
def test_checkpoint_validates_in_a_new_process(run):
    subprocess.run(
        [sys.executable, "-m", "prunekit.cli", "validate", "--ckpt_path", run / "out/model.ckpt"], check=True
    )
    assert logged("val_map") == logged("val_map", run)


def test_checkpoint_with_an_object_in_it_loads_only_when_trusted(run, capsys):
    torch.save({**torch.load(run / "out/model.ckpt"), "note": Fraction(1, 3)}, "noted.ckpt")
    assert main(["validate", "--ckpt_path=noted.ckpt"]) == 2
    assert "holds a Python object" in capsys.readouterr().err
    assert main(["validate", "--ckpt_path=noted.ckpt", "--weights_only", "false"]) == 0
    assert logged("val_map") == logged("val_map", run)


def test_last_checkpoint_is_scored_only_if_there_is_one(run, capsys):
    command = ["validate", "-c", f"{run}/recipe.yaml", "--ckpt_path=last"]
    assert main(command) == 2
    assert "--ckpt_path last finds no checkpoint" in capsys.readouterr().err
    write("out/last.ckpt", (run / "out/model.ckpt").read_bytes())
    assert main(command) == 0
    assert logged("val_map") == logged("val_map", run)


def test_a_fit_whose_output_is_closed_does_not_report_success(monkeypatch):
    def interrupted(command, argv):
        raise BrokenPipeError

    monkeypatch.setattr("prunekit.commands.trainer_cli.build_cli", interrupted)
    with open("output", "w") as output:
        monkeypatch.setattr(sys, "stdout", output)
        assert main(["fit"]) == 141


def test_finished_run_resumes_for_more_epochs(run):
    assert (
        main(["fit", "-c", f"{run}/recipe.yaml", f"--ckpt_path={run}/out/model.ckpt", "--trainer.max_epochs=13"]) == 0
    )
    checkpoint = torch.load("out/model.ckpt")
    assert checkpoint["global_step"] == checkpoint["lr_schedulers"][0]["total_steps"] == 39


def test_predictions_carry_the_files_own_ids_and_give_pycocotools_the_same_map(run):
    labels = as_coco(run / "shapes")
    options = [f"--ckpt_path={run}/out/model.ckpt", "--data", "COCODataModule", "--data.root", labels]
    assert main(["test", *options]) == main(["predict", *options, "--output", "found.json"]) == 0
    assert {row["category_id"] for row in json.loads(Path("found.json").read_text())} == {0, 7, 14}
    truth = COCO(labels)
    direct = COCOeval(truth, truth.loadRes("found.json"), "bbox")
    direct.evaluate()
    direct.accumulate()
    direct.summarize()
    assert logged("test_map") == pytest.approx(direct.stats[0], abs=1e-5)
    assert direct.stats[0] > 0


def test_predict_draws_on_plain_images_without_the_training_data(run):
    photo = image("photos/a.png", (200, 200))
    options = ["--data.root=gone", "--data.predict_images=photos", "--draw=photos", "--draw_threshold=0"]
    assert main(["predict", f"--ckpt_path={run}/out/model.ckpt", *options]) == 0
    best = json.loads(Path("predictions.json").read_text())[0]
    assert best["image_id"] == "a.png"
    assert best["category"] == ["circle", "square", "triangle"][best["category_id"] - 1]
    assert Image.open(photo).getbbox() is None
    assert Image.open("photos/a.png.drawn.jpg").getbbox()


def test_classifier_goes_from_folders_to_named_predictions():
    for split in ("train", "val", "test"):
        for colour in ("blue", "red"):
            for index in range(2):
                Image.new("RGB", (8, 8), colour).save(image(f"set/{split}/{colour}/{index}.png"))
    model = [
        "--model=ClassificationTask",
        "--model.model=small_resnet",
        "--model.model_args={in_channels: 3, widths: [8]}",
    ]
    data = ["--data=ImageFolderDataModule", "--data.root=set", "--data.image_size=8"]
    assert main(["fit", *model, *data, "--model.lr=0.05", "--trainer.max_epochs=15", "--trainer.logger=false"]) == 0
    assert main(["predict", f"--ckpt_path={next(Path('checkpoints').iterdir())}"]) == 0
    assert [row["class"] for row in json.loads(Path("predictions.json").read_text())] == ["blue", "blue", "red", "red"]


@pytest.mark.parametrize("package", ["pytorch_lightning", "lightning.pytorch"])
def test_own_module_of_either_package_is_pruned_reloaded_and_fine_tuned(package, monkeypatch, capsys):
    pytest.importorskip(package)
    monkeypatch.setattr(sys, "path", list(sys.path))
    name = f"own_{package[:5]}"
    write(f"{name}.py", OWN_MODULE.format(package=package))
    write("own.yaml", f"model: {name}.Net\ntrainer: {{max_epochs: 3, logger: false}}")
    assert main(["fit", "-c", "own.yaml", "-c", str(recipes.bundled()["callbacks/group_fisher.yaml"])]) == 0
    (path,) = map(str, Path("checkpoints").iterdir())
    state = torch.load(path)["state_dict"]
    assert state["layers.0.weight"].shape == (16, 4)

    assert main(["predict", "-c", "own.yaml", "--ckpt_path", path]) == 0
    inputs = torch.arange(96.0).reshape(24, 4).sin()
    hidden = (inputs @ state["layers.0.weight"].T + state["layers.0.bias"]).relu()
    found = torch.tensor(json.loads(Path("predictions.json").read_text())).flatten(0, 1)
    torch.testing.assert_close(found, hidden @ state["layers.2.weight"].T + state["layers.2.bias"])
    assert torch.equal(load(["own.yaml"], path).example_input(), inputs[:1])
    assert main(["predict", "--ckpt_path", path]) == 2
    assert "does not say how to build its model" in capsys.readouterr().err

    import_recipe("finetune.py")["main"]([path, "-c", "own.yaml", "--epochs", "1"])
    tuned = torch.load("finetuned.ckpt")
    assert tuned["prunekit"]["plan"]["tensors"] == torch.load(path)["prunekit"]["plan"]["tensors"]
    assert not torch.equal(tuned["state_dict"]["layers.2.bias"], state["layers.2.bias"])


def import_recipe(name):
    return runpy.run_path(str(recipes.bundled()[name]))


def test_pruned_ready_task_loads_and_fine_tunes(run):
    pruner = ["--trainer.callbacks+=prunekit.GroupFisherPruningCallback", "--trainer.callbacks.interval=1"]
    start = [f"--model.checkpoint={run}/out/model.ckpt", "--trainer.max_epochs=3"]
    assert main(["fit", "-c", str(run / "recipe.yaml"), *start, *pruner]) == 0
    pruned, dense = load(checkpoint="out/model.ckpt"), load(checkpoint=run / "out/model.ckpt")
    assert pruned.evaluate()["val_map"] == pytest.approx(logged("val_map"))
    for key in pruned.plan.kept:
        assert list(pruned.module.state_dict()[key].shape) == pruned.plan.pruned_shape(key)
        assert list(dense.module.state_dict()[key].shape) == pruned.plan.shapes[key]
    for loaded in (pruned, load(checkpoint="out/model.ckpt", overrides=["--data.root=gone"])):
        assert [tensor.shape for tensor in loaded.example_input()] == [(3, 48, 48)]
    import_recipe("finetune.py")["main"](["out/model.ckpt", "--epochs", "1"])
    assert load(checkpoint="finetuned.ckpt").plan.kept == pruned.plan.kept != {}


FIT = "fit -c recipe.yaml"
MISTAKES = {
    "trian": "no command 'trian'",
    "data": "required: path",
    "data nowhere": "no folder or file at nowhere",
    "recipes bccd": "Nearest: 'bccd_ssd.yaml'",
    "fit": "No model is named",
    "fit -c bccd_ssd.yaml": "`prunekit recipes bccd_ssd.yaml` copies it out",
    "fit -c model.ckpt": "is not utf-8 text",
    "fit --ckpt_path model.ckpt": "give the run's recipe too",
    "test -c recipe.yaml": "Give --ckpt_path",
    "test --ckpt_path nowhere.ckpt": "no checkpoint file at nowhere.ckpt",
    "test --ckpt_path cut.ckpt": "truncated",
    "test --ckpt_path model.ckpt --model.num_classes 4": "trained with num_classes=3, not 4",
    "test --ckpt_path model.ckpt --model.model_args.widths [16,16,16,16]": "another architecture",
    "test --ckpt_path model.ckpt --model.model small_retinanet --model.model_args {}": "trained with model=small_ssd",
    "test --ckpt_path model.ckpt --data.test_split tset": "no split 'tset'. It has: test, train, val",
    "predict --ckpt_path model.ckpt --output recipe.yaml/x.json": "recipe.yaml: ",
    f"{FIT} --data.root nowhere": "no folder or file at nowhere",
    f"{FIT} --model.num_classes 4": "has 3 classes",
    f"{FIT} --model.model retina": "Nearest: 'small_retinanet'",
    f"{FIT} --model.model_args.score_tresh 0.1": "Nearest: 'score_thresh'",
    f"{FIT} --model.model_args.size [4,4]": "The images do not fit small_ssd",
    f"{FIT} --model.lr 1e30": "became NaN",
    f"{FIT} --trainer.callbacks+ EarlyStopping --trainer.callbacks.monitor map": "val_map",
    f"{FIT} --model.lr fast": "lr: Expected a float",
    f"{FIT} --model nowhere.Net": "No module named 'nowhere'",
    f"{FIT} --model ClassificationTask --model.model small_resnet": "feeds a DetectionTask",
    f"{FIT} --trainer.callbacks+ Fisher": "No class is named Fisher",
    f"{FIT} --trainer.callbacks+ prunekit.GroupFisherPruningCallback --trainer.callbacks.keep 50": "keep",
    f"{FIT} --trainer.accelerator abacus": "abacus",
    f"{FIT} --trainer.max_epochs many": "trainer.max_epochs: Expected ",
    f"{FIT} --model.optimizer adam": "Expected Literal['adamw', 'sgd'], not 'adam'",
    f"{FIT} --data.batchsize 2": "Nearest in VOCDataModule: 'batch_size'",
    f"{FIT} --data torch.nn.Linear": "torch.nn.Linear is not a LightningDataModule",
    "test --ckpt_path model.ckpt --data.rot x": "Nearest in VOCDataModule: 'root'",
}


DISTILLATION = "prunekit.DistillationCallback\n      init_args: {terms: [{studnt: net, teacher: net}]}"


def the_error(capsys):
    text = capsys.readouterr().err
    assert "Traceback" not in text
    assert text.count("prunekit: error: ") == 1
    return text.partition("prunekit: error: ")[2]


@pytest.mark.parametrize("command", MISTAKES)
def test_mistake_gives_one_message_and_status_2(command, run, capsys):
    shutil.copy(run / "recipe.yaml", ".")
    write("cut.ckpt", Path(shutil.copy(run / "out/model.ckpt", ".")).read_bytes()[:999])
    assert main(command.split()) == 2
    assert MISTAKES[command] in the_error(capsys)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("max_epochs", "epochs", "'trainer' does not accept option 'epochs'"),
        ("lr:", "learning_rate:", "learning_rate"),
        ("dirpath", "folder", "folder"),
        ("ModelCheckpoint\n", f"{DISTILLATION}\n    - class_path: ModelCheckpoint\n", "Nearest in Term: 'student'"),
        ("trainer:", "trainer:\nother:", "The trainer section is empty"),
    ],
)
def test_mistake_in_a_recipe_is_named(old, new, cause, run, capsys):
    write("recipe.yaml", (run / "recipe.yaml").read_text().replace(old, new))
    assert main(FIT.split()) == 2
    message = the_error(capsys)
    assert cause in message
    assert len(message) < 300


@pytest.mark.parametrize(
    ("third_line", "cause"),
    [
        ("\tmax_steps: 2", "is not valid YAML: found character '\\t' that cannot start any token. Indent with spaces"),
        ("  max_epochs: 2", "repeats 'max_epochs'. Merge the two.\n"),
        ("  a:\xa02: 3: 4", "is not valid YAML: mapping values are not allowed here. It holds no-break spaces"),
    ],
    ids=["tab", "repeated key", "no-break space"],
)
def test_mistake_in_the_yaml_is_given_its_line(third_line, cause, capsys):
    write("recipe.yaml", f"trainer:\n  max_epochs: 1\n{third_line}\n")
    assert main(FIT.split()) == 2
    assert the_error(capsys).startswith(f"recipe.yaml, line 3, {cause}")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_recipe_as_windows_saves_it(encoding, run):
    write("recipe.yaml", f"# résumé\n{(run / 'recipe.yaml').read_text()}".replace("\n", "\r\n").encode(encoding))
    assert load(["recipe.yaml"]).module.hparams == load([run / "recipe.yaml"]).module.hparams


def test_missing_optional_package_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "timm", None)
    model = ["--model=ClassificationTask", "--model.model=timm/resnet18", "--model.num_classes=2"]
    assert main(["fit", *model, "--data=ImageFolderDataModule"]) == 2
    assert "pip install '.[timm]'" in the_error(capsys)


def test_error_in_a_loader_process_is_one_message_too(run, capsys):
    picture = Path(shutil.copytree(run / "shapes", "shapes"), "JPEGImages/val_00000.jpg")
    picture.write_bytes(picture.read_bytes()[:-200])
    assert main(["validate", f"--ckpt_path={run}/out/model.ckpt", "--data.root=shapes", "--data.num_workers=1"]) == 2
    assert the_error(capsys).startswith(f"{picture} is not a readable image")


def test_data_json_is_one_object_and_holds_the_warnings(capsys):
    content = coco_content()
    content["annotations"][0]["bbox"][2] = 0
    assert main(["data", str(coco(content).parent), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["images"], summary["boxes"]) == (2, {"dog": 0, "cat": 1, "owl": 1})
    assert main(["data", "set"]) == 0
    assert f"warning: {summary['warnings'][0]}" in capsys.readouterr().out


def test_recipes_are_listed_and_copied_but_never_over_an_edit(capsys):
    assert main(["recipes"]) == 0
    assert "callbacks/lasso.yaml" in capsys.readouterr().out
    assert main(["recipes", "bccd_ssd"]) == main(["recipes", "lasso", "more/"]) == 0
    assert Path("more/lasso.yaml").read_text() == recipes.bundled()["callbacks/lasso.yaml"].read_text()
    write("bccd_ssd.yaml", "mine")
    assert main(["recipes", "bccd_ssd"]) == 2
    assert Path("bccd_ssd.yaml").read_text() == "mine"
