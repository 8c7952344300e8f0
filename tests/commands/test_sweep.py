import copy
import json
import re
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import yaml
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from prunekit import AutoPruningCallback, load_pruned
from prunekit.cli import main
from prunekit.data import VOCDataModule, write_shapes
from prunekit.tasks import DetectionTask
from tests.modules import trainer

HERE = "tests.commands.test_sweep"
X = torch.randn(384, 6, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)
TRAIN, VAL = slice(256), slice(256, None)


class Net(pl.LightningModule):
    """It has no `forward`, and its loaders give raw values, which `Normalise` turns into X."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 64), nn.ReLU(), nn.Linear(64, 3))

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, index, net=None):
        logits = (net or self.net)(batch[0])
        self.log("val_loss", nn.functional.cross_entropy(logits, batch[1]))
        self.log("val_accuracy", (logits.argmax(1) == batch[1]).float().mean())

    def on_validation_epoch_end(self):
        torch.save(self.state_dict(), "best.pt")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

    def train_dataloader(self):
        return DataLoader(TensorDataset(64 * X[TRAIN] + 128, Y[TRAIN]), batch_size=64)

    def val_dataloader(self):
        return DataLoader(TensorDataset(64 * X[VAL] + 128, Y[VAL]), batch_size=64)


class Averaged(Net):
    def on_fit_start(self):
        self.average = copy.deepcopy(self.net).requires_grad_(False)

    def validation_step(self, batch, index):
        super().validation_step(batch, index, self.average)


class Normalise(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, *args):
        batch[0].sub_(128).div_(64)

    on_validation_batch_start = on_train_batch_start

    def on_exception(self, *args):
        Path("crashed").touch()


@pytest.fixture(scope="module")
def weights():
    torch.manual_seed(0)
    module = Net()
    optimizer = torch.optim.Adam(module.parameters(), 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        module.training_step((X[TRAIN], Y[TRAIN]), 0).backward()
        optimizer.step()
    return module.state_dict()


@pytest.fixture(autouse=True)
def _files(_isolated, weights):
    callbacks = [
        {"class_path": f"{HERE}.Normalise"},
        {"class_path": "prunekit.AutoPruningCallback", "init_args": {"round_to": 4}},
        {"class_path": "ModelCheckpoint", "init_args": {"dirpath": "run", "save_on_exception": True}},
    ]
    recipe = {"model": {"class_path": f"{HERE}.Net"}, "trainer": {"accelerator": "cpu", "callbacks": callbacks}}
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe))
    torch.save(weights, "dense.pt")


def sweep(*argv, figures="sweep.json"):
    assert main(["sweep", "recipe.yaml", "--ckpt_path", "dense.pt", *argv]) == 0
    return json.loads(Path(figures).read_text())


def files():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_each_row_is_that_of_the_saved_model(capsys):
    found = sweep("--keeps", "0.2", "0.7", "--save")
    printed, page = capsys.readouterr().out, Path("sweep.html").read_text()
    rows = {"dense.pt": found["given"]} | {size["checkpoint"]: size for size in found["pruned"]}
    assert list(rows) == ["dense.pt", "keep-0.7.ckpt", "keep-0.2.ckpt"]
    for (path, size), width in zip(rows.items(), (64, 44, 12), strict=True):
        logits = load_pruned(Net(), path).net(X[VAL])
        accuracy, loss = (logits.argmax(1) == Y[VAL]).float().mean(), nn.functional.cross_entropy(logits, Y[VAL])
        assert (size["flops"], size["params"]) == (2 * 9 * width, 10 * width + 3)
        assert size["metrics"] == pytest.approx({"val_accuracy": accuracy.item(), "val_loss": loss.item()}, abs=1e-5)
        assert re.search(rf"{size['latency_ms']:.2f} ms .* {accuracy:.4f} +{loss:.4f}\n", printed)
        assert f": {accuracy:.4f}</title>" in page
    assert found["samples"] == 128
    assert "val_accuracy against time" in page
    assert main(["report", "-c", "recipe.yaml", "--ckpt_path", "keep-0.2.ckpt", "--split", "none"]) == 0
    assert json.loads(Path("report.json").read_text())["pruned"]["flops"] == 2 * 9 * 12


def test_model_is_the_one_that_a_fit_cuts():
    sweep("--keeps", "0.5", "--save", "0.25")
    module = load_pruned(Net(), "dense.pt")
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0)
    trainer(Normalise(), AutoPruningCallback(keep=0.25, round_to=4, start_step=0), max_steps=1).fit(module)
    torch.testing.assert_close(load_pruned(Net(), "keep-0.25.ckpt").net(X), module.net(X), atol=1e-3, rtol=1e-3)
    assert not Path("keep-0.5.ckpt").exists()


def test_report_scores_the_batches_that_the_recipes_callback_prepares_and_writes_no_other_file():
    before = files()
    assert main(["report", "-c", "recipe.yaml", "--ckpt_path", "dense.pt", "-o", "page.html"]) == 0
    logits = load_pruned(Net(), "dense.pt").net(X[VAL])
    metrics = json.loads(Path("page.json").read_text())["pruned"]["metrics"]
    assert metrics["val_loss"] == pytest.approx(nn.functional.cross_entropy(logits, Y[VAL]).item(), rel=1e-4)
    assert files().keys() - before.keys() == {"page.html", "page.json"}


def test_only_the_named_output_is_replaced():
    for name in ("best.pt", "sweep.html", "sweep-v1.json", "keep-0.5.ckpt"):
        Path(name).write_text("mine")
    before = files()
    sweep("--keeps", "0.5", "--save", figures="sweep-v1-v1.json")
    assert files().items() >= before.items()
    assert files().keys() - before.keys() == {"sweep-v1.html", "sweep-v1-v1.json", "keep-0.5-v1.ckpt"}
    found = sweep("--keeps", "0.25", "-o", "sweep-v1-v1.html", figures="sweep-v1-v1.json")
    assert found["pruned"][0]["keep"] == 0.25


def test_dense_average_is_not_scored_as_a_pruned_model(capsys):
    found = sweep("--keeps", "0.5", "--model", f"{HERE}.Averaged")
    assert found["given"]["metrics"]["val_accuracy"] > 0.8
    assert found["pruned"][0]["metrics"] == {}
    assert "is not scored" in capsys.readouterr().out


def test_without_validation_the_page_draws_the_agreement():
    found = sweep("--keeps", "0.5", "--trainer.limit_val_batches", "0", "--resource", "params")
    assert found["pruned"][0]["agreement"] > 0.8
    assert found["pruned"][0]["params"] <= found["given"]["params"] / 2
    assert "agreement against time" in Path("sweep.html").read_text()


def test_ready_task_needs_no_recipe_and_can_be_swept_again(capsys):
    write_shapes("shapes", train=8, val=2, test=2, size=32)
    network = {"widths": [16, 16, 16], "size": [32, 32], "scales": [0.2, 0.3, 0.4, 0.5], "topk_candidates": 5}
    run = trainer(max_steps=1, limit_val_batches=0)
    run.fit(DetectionTask("small_ssd", 3, model_args=network), VOCDataModule("shapes", batch_size=4))
    run.save_checkpoint("ssd.ckpt")
    assert main(["sweep", "ssd.ckpt", "--keeps", "0.8", "--round_to", "2", "--save_dir", "out"]) == 0
    assert main(["sweep", "out/keep-0.8.ckpt", "--keeps", "0.8", "--round_to", "2", "--save_dir", "out"]) == 0
    first, second = (json.loads(Path(name).read_text()) for name in ("sweep.json", "sweep-v1.json"))
    assert (first["is_dense"], second["is_dense"]) == (True, False)
    assert second["given"]["flops"] == first["pruned"][0]["flops"]
    assert second["given"]["metrics"] == pytest.approx(first["pruned"][0]["metrics"])
    twice = DetectionTask.load_from_checkpoint("out/keep-0.8-v1.ckpt")
    assert sum(parameter.numel() for parameter in twice.parameters()) == second["pruned"][0]["params"]


def test_untrained_model_is_named(capsys):
    assert main(["sweep", "recipe.yaml", "--keeps", "0.5"]) == 0
    assert "has yet to learn its task" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--keeps", "50"], "--keeps"),
        (["--keeps", "0.5", "0.01"], "cannot be reached"),
        (["-o", "dense.pt"], "must name an .html file"),
        (["--save_dir", "dense.pt/models"], "dense.pt"),
        (["--trainer.limit_train_batches", "0"], "no batch to calibrate on"),
    ],
)
def test_mistakes_write_nothing(capsys, argv, message):
    before = files()
    assert main(["sweep", "recipe.yaml", "--ckpt_path", "dense.pt", *argv]) == 2
    assert message in capsys.readouterr().err
    Path("crashed").unlink(missing_ok=True)  # the recipe's own callback hears of a real failure
    assert files() == before
