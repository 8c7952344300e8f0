import copy
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint, WeightAveraging

import prunekit
from prunekit.losses import KLDivergence
from tests.modules import Classifier, Residual, StopAt, dataset, fit, loader
from tests.oracles import torch_macs

pytestmark = pytest.mark.filterwarnings("ignore:.*before the budget")

X, _ = dataset(8).tensors


def fisher(**options):
    return prunekit.GroupFisherPruningCallback(
        **{"interval": 5, "start_step": 5, "end_step": 15, "round_to": 1} | options
    )


def lasso():
    return prunekit.LassoPruningCallback(keep=0.5, start_step=6, samples=16, round_to=1)


def auto(*cuts, keep=0.6):
    return prunekit.AutoPruningCallback(keep, cuts=cuts, start_step=6, samples=32, round_to=1)


def distiller():
    return prunekit.DistillationCallback(terms=[prunekit.Term("net.fc", "net.fc", KLDivergence())], stop_step=14)


CALLBACKS = {
    "fisher": lambda: [fisher()],
    "fisher with repair": lambda: [fisher(repair=True)],
    "fisher with an average": lambda: [fisher(), WeightAveraging()],
    "lasso": lambda: [lasso()],
    "auto": lambda: [auto("width")],
    "depth": lambda: [auto("depth", keep=0.9)],
    "resolution": lambda: [auto("resolution")],
    "distillation": lambda: [distiller()],
    "report": lambda: [prunekit.FLOPsReportCallback()],
    "fisher and distillation": lambda: [distiller(), fisher()],
    "lasso and distillation": lambda: [lasso(), distiller()],
}


def one_cycle(module):
    optimizer = torch.optim.AdamW(module.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=20)
    return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def fresh(seed):
    torch.manual_seed(seed)
    return Classifier(optimizer=one_cycle)


def assert_same_model(actual, expected):
    assert prunekit.Plan.of(actual).kept == prunekit.Plan.of(expected).kept
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", CALLBACKS)
def test_resume_before_between_and_after_events_matches_unbroken_run(name, tmp_path):
    unbroken = fresh(0)
    fit(unbroken, *CALLBACKS[name](), ModelCheckpoint(tmp_path, "{step}", save_top_k=-1), max_epochs=5)
    for step in (4, 8, 12, 16):
        torch.load(tmp_path / f"step={step}.ckpt", weights_only=True)
        fit(resumed := fresh(step), *CALLBACKS[name](), ckpt_path=tmp_path / f"step={step}.ckpt", max_epochs=5)
        assert_same_model(resumed, unbroken)


@pytest.mark.parametrize("name", ["fisher", "fisher and distillation"])
def test_resume_from_a_checkpoint_saved_after_a_stopped_fit(name):
    fit(unbroken := fresh(0), *CALLBACKS[name](), max_epochs=5)
    fit(fresh(0), *CALLBACKS[name](), StopAt(12), max_epochs=5).save_checkpoint("stopped.ckpt")
    fit(resumed := fresh(1), *CALLBACKS[name](), ckpt_path="stopped.ckpt", max_epochs=5)
    assert_same_model(resumed, unbroken)


def test_checkpoint_at_every_step_changes_nothing_and_each_one_resumes(tmp_path):
    data = [next(iter(loader()))] * 20
    fit(plain := fresh(0), fisher(), data=data, max_epochs=1)
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    fit(saving := fresh(0), fisher(), saver, data=data, max_epochs=1)
    assert_same_model(saving, plain)
    for step in (1, 10, 11):
        fit(resumed := fresh(1), fisher(), data=data, ckpt_path=tmp_path / f"step={step}.ckpt", max_epochs=1)
        assert_same_model(resumed, plain)


def test_second_fit_of_the_same_trainer_goes_on():
    run = fit(module := fresh(0), callback := fisher(), stopper := StopAt(12), max_epochs=5)
    stopper.step, run.should_stop = 99, False
    run.fit(module, loader())
    assert [step for step, _ in callback.history] == [10, 15]
    assert 0.47 <= torch_macs(module.net, X) / torch_macs(Residual(), X) <= 0.5


def test_dense_checkpoint_resumed_with_a_pruner_starts_the_schedule_there():
    fit(Classifier(), max_epochs=3).save_checkpoint("dense.ckpt")
    callback = prunekit.GroupFisherPruningCallback(interval=2, round_to=1)
    fit(Classifier(), callback, ckpt_path="dense.ckpt", max_epochs=6)
    assert [step for step, _ in callback.history] == [14, 16]


def test_resume_with_a_lower_budget_prunes_on_from_the_dense_cost():
    fit(Classifier(), fisher(), max_epochs=4).save_checkpoint("half.ckpt")
    fit(module := Classifier(), fisher(keep=0.25, end_step=None), ckpt_path="half.ckpt", max_epochs=8)
    assert 0.22 <= torch_macs(module.net, X) / torch_macs(Residual(), X) <= 0.25


def test_callback_used_for_a_second_module_starts_afresh():
    callback, first = fisher(), fresh(0)
    second = copy.deepcopy(first)
    for module in (first, second):
        fit(module, callback, max_epochs=5)
    assert_same_model(second, first)


KILLED_RUN = """
import pathlib, time, torch, prunekit
from pytorch_lightning.callbacks import ModelCheckpoint
from tests.modules import Classifier, fit
torch.set_num_threads(1)
module = Classifier(lr=0.01)
module.on_train_start = lambda: print("training", flush=True)
saver = ModelCheckpoint(".", "run", every_n_train_steps=1, enable_version_counter=False)
pruner = prunekit.GroupFisherPruningCallback(interval=5, end_step=500, round_to=1)
fit(module, pruner, saver, max_steps=520, ckpt_path="run.ckpt" if pathlib.Path("run.ckpt").exists() else None)
"""


@pytest.mark.slow
def test_run_killed_twenty_times_reaches_the_budget():
    command = [sys.executable, "-c", KILLED_RUN]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    moments, steps = random.Random(0), [0]
    for _ in range(20):
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            assert process.stdout.readline() == b"training\n"
            time.sleep(moments.uniform(0, 0.6))
            process.send_signal(signal.SIGKILL)
        if Path("run.ckpt").exists():
            steps.append(torch.load("run.ckpt", weights_only=True)["global_step"])
    assert steps == sorted(steps)
    assert steps[-1] > 20
    subprocess.run(command, env=environment, check=True, capture_output=True)
    assert torch_macs(prunekit.load_pruned(Classifier(), "run.ckpt").net, X) <= 0.5 * torch_macs(Residual(), X)
