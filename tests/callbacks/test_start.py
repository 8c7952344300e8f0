"""When the cut comes, and which model is then the teacher and the baseline."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import prunekit
from prunekit import AutoPruningCallback, DistillationCallback
from prunekit.errors import ConfigError
from tests.gaussians import Task, accuracy, batches, data, mlp, trained
from tests.modules import fit


def run(module, *callbacks, **options):
    return fit(module, *callbacks, **{"data": batches(), "max_epochs": 3, **options})


def with_new_head():
    net = trained()
    net[-1] = nn.Linear(48, 10)
    return net


class Snapshot(pl.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == self.step:
            self.net = copy.deepcopy(module.net)


@pytest.mark.parametrize("build", [mlp, with_new_head])
def test_the_cut_and_the_teacher_wait_a_third_of_the_fit_for_an_untrained_model(build, caplog):
    module, pruner, distillation, then = (
        Task(build(), 1e-2),
        AutoPruningCallback(),
        DistillationCallback(),
        Snapshot(20),
    )
    run(module, pruner, distillation, then, max_epochs=6)
    assert [step for step, _ in pruner.history] == [20]
    torch.testing.assert_close(distillation.state_dict()["teacher"], Task(then.net).state_dict(), atol=0, rtol=0)
    assert sum("waits for a third of the fit, until step 20" in message for message in caplog.messages) == 1
    assert accuracy(module.net) > 0.95


class Regression(Task):
    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net(batch[0]).softmax(1), F.one_hot(batch[1], 10).float()) + 100


class TwoHeads(Task):
    def __init__(self, net):
        super().__init__()
        self.other = net[-1]

    def training_step(self, batch, batch_idx):
        features = self.net[:-1](batch[0])
        return sum(F.cross_entropy(head(features), batch[1]) for head in (self.net[-1], self.other))


class Manual(Task):
    def __init__(self, net):
        super().__init__(net)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


@pytest.mark.parametrize("kind", [Task, Regression, TwoHeads, Manual])
@pytest.mark.parametrize(("build", "step"), [(trained, 0), (with_new_head, 1)])
def test_a_model_is_known_to_be_trained_whatever_its_loss(kind, build, step):
    run(kind(build()), pruner := AutoPruningCallback(samples=64), max_steps=3)
    assert pruner.history[0][0] == step


class Rows(IterableDataset):
    def __iter__(self):
        return iter(TensorDataset(*data(128)))


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({"max_steps": 2}, 0),
        ({"data": DataLoader(Rows(), batch_size=32)}, 4),
        ({"data": DataLoader(Rows(), batch_size=32), "max_epochs": 1}, 0),
    ],
    ids=["too short", "unknown length", "one epoch of unknown length"],
)
def test_the_wait_fits_the_run(options, step):
    run(Task(mlp()), pruner := AutoPruningCallback(), **options)
    assert pruner.history[0][0] == step


def test_a_given_start_step_and_lasso_do_not_wait():
    for pruner, step in ((AutoPruningCallback(start_step=2), 2), (prunekit.LassoPruningCallback(keep=0.5), 0)):
        run(Task(mlp()), pruner, max_steps=9)
        assert pruner.history[0][0] == step


def test_a_run_that_is_resumed_while_it_waits_ends_as_the_unbroken_one():
    start = mlp()
    saver = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    run(whole := Task(copy.deepcopy(start), 1e-2), AutoPruningCallback(), DistillationCallback(), saver, max_epochs=6)
    pruner = AutoPruningCallback()
    run(resumed := Task(start, 1e-2), pruner, DistillationCallback(), max_epochs=6, ckpt_path="epoch=0.ckpt")
    assert pruner.history[0][0] == 20
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())


class Normalised(nn.Sequential):
    def __init__(self, *layers):
        super().__init__(*layers)
        self.mean = 0.0
        self.register_buffer("std", torch.ones(()), persistent=False)

    def forward(self, x):
        return super().forward((x - self.mean) / self.std)


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start", "on_train_epoch_start"])
@pytest.mark.parametrize("pruners", [0, 1])
def test_the_teacher_is_the_model_as_the_start_hooks_left_it(hook, pruners):
    def set_statistics(self):
        self.net.mean, self.net.std = 50.0, torch.tensor(20.0)

    x, y = data()
    module, distillation = (
        type("Module", (Task,), {hook: set_statistics})(Normalised(*trained())),
        DistillationCallback(),
    )
    logits = []
    watcher = pl.callbacks.LambdaCallback(on_train_end=lambda *_: logits.append(distillation.teacher.net(x * 20 + 50)))
    callbacks = [distillation, watcher, *(AutoPruningCallback() for _ in range(pruners))]
    run(module, *callbacks, data=DataLoader(TensorDataset(x * 20 + 50, y), batch_size=32), max_steps=3)
    torch.testing.assert_close(logits[0], trained()(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("start_step", [None, 20])
def test_max_drop_counts_from_the_dense_model_once_it_is_trained(start_step):
    pruner = AutoPruningCallback(monitor="accuracy", mode="max", max_drop=0.01, start_step=start_step)
    module, then, report = Task(mlp(), 1e-2), Snapshot(20), prunekit.FLOPsReportCallback()
    run(module, pruner, then, report, val=batches(200, seed=9), max_epochs=6)
    dense = accuracy(then.net, 200)
    assert 0.9 < dense == pytest.approx(pruner.verdict.dense["accuracy"]) == report.report.dense.metrics["accuracy"]
    assert accuracy(module.net, 200) >= dense - 0.0101
    assert prunekit.Plan.of(module).kept


@pytest.mark.parametrize(("monitor", "mode", "max_drop"), [("accuracy", "max", 1), ("error_rate", "min", 2)])
def test_a_max_drop_that_would_allow_any_model_is_refused(monitor, mode, max_drop):
    class Both(Task):
        def validation_step(self, batch, batch_idx):
            self.log_dict({"accuracy": 0.9, "error_rate": 0.1})

    with pytest.raises(ConfigError, match=f"would allow any model.*write {max_drop / 100}"):
        run(module := Both(), AutoPruningCallback(monitor=monitor, mode=mode, max_drop=max_drop), val=batches(8))
    assert module.trainer.global_step == 0


@pytest.mark.parametrize("file", ["lightning.py", pytest.param("lightning/__init__.py", marks=pytest.mark.slow)])
def test_a_project_may_have_a_lightning_module_of_its_own(file):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text("from prunekit import AutoPruningCallback\n")
    subprocess.run([sys.executable, "-c", "import lightning; lightning.AutoPruningCallback()"], check=True)
