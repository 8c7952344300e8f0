import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

import prunekit
from prunekit import Plan, PrunekitError
from tests.modules import Classifier, Residual, dataset, fit, loader, trainer
from tests.oracles import assert_equals_twin, leftovers, randomized

X, _ = dataset(8).tensors
FIXTURES = Path(__file__).parents[1] / "fixtures"


def pruner(**options):
    return prunekit.GroupFisherPruningCallback(interval=2, end_step=4, round_to=1, **options)


@pytest.fixture
def pruned():
    """A pruned module, saved in every way that a user might."""
    module = Classifier()
    run = fit(module, pruner(), ModelCheckpoint(".", "light", save_weights_only=True), max_epochs=2)
    run.save_checkpoint("full.ckpt")
    run.save_checkpoint("after.ckpt", weights_only=True)
    torch.save(module.state_dict(), "bare.pt")
    return module.eval()


@pytest.mark.parametrize("file", ["full.ckpt", "light.ckpt", "after.ckpt", "bare.pt"])
def test_every_kind_of_file_loads_into_the_module_and_into_its_network(pruned, file):
    module, network = prunekit.load_pruned(Classifier(), file), prunekit.load_pruned(Residual(), file)
    assert str(module) == str(pruned)
    assert torch.equal(network.eval()(X), pruned.net(X))
    assert Plan.of(module).kept == (Plan.of(pruned).kept if file in ("full.ckpt", "light.ckpt") else {})


def test_checkpoint_loads_in_a_new_process(pruned):
    script = """import torch, prunekit; from tests.modules import *
torch.save(prunekit.load_pruned(Classifier(), "full.ckpt").net.eval()(dataset(8).tensors[0]), "output.pt")"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(FIXTURES.parents[1])}, check=True
    )
    torch.testing.assert_close(torch.load("output.pt"), pruned.net(X))


@pytest.mark.filterwarnings("ignore:Be aware")
@pytest.mark.parametrize("file", ["full.ckpt", "after.ckpt"])
def test_restore_callback_lets_validate_take_a_pruned_checkpoint(pruned, file):
    expected, module = trainer().validate(pruned, loader(), verbose=False), Classifier()
    assert trainer(prunekit.RestorePrunedCallback()).validate(module, loader(), file, verbose=False) == expected
    assert not leftovers(module)


@pytest.mark.filterwarnings("ignore:Be aware")
def test_fine_tuning_keeps_the_plan_in_its_checkpoints(pruned):
    fit(Classifier(), prunekit.RestorePrunedCallback(), ckpt_path="full.ckpt", max_epochs=3).save_checkpoint("on.ckpt")
    assert Plan.of(prunekit.load_pruned(Classifier(), "on.ckpt")).kept == Plan.of(pruned).kept


def test_pruned_checkpoint_pruned_again_has_one_plan_in_dense_indices():
    first = Classifier(randomized(Residual(norm=False)), lr=0)
    dense = copy.deepcopy(first.net)
    fit(first, pruner(), max_epochs=1).save_checkpoint("half.ckpt")
    second = prunekit.load_pruned(Classifier(Residual(norm=False), lr=0), "half.ckpt")
    fit(second, callback := pruner(), max_epochs=1)
    callback.plan.save("plan.json")
    network = Plan.load("plan.json").apply(copy.deepcopy(dense))
    assert prunekit.count(network, X).macs <= prunekit.count(dense, X).macs / 4
    assert_equals_twin(second.net, dense, Plan.of(network), X)


def truncated():
    Path("bad.ckpt").write_bytes(Path("full.ckpt").read_bytes()[:5000])


def newer():
    checkpoint = torch.load("full.ckpt")
    checkpoint["prunekit"]["version"] = 99
    torch.save(checkpoint, "bad.ckpt")


def other_class_count():
    module = Classifier()
    module.net.fc = nn.Linear(32, 3)
    torch.save(module.state_dict(), "bad.ckpt")


def other_width():
    fit(Classifier(Residual(width=20)), pruner(), max_epochs=1).save_checkpoint("bad.ckpt")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: None, "no checkpoint file"),
        (truncated, "truncated"),
        (newer, "version 99.*Upgrade"),
        (lambda: torch.save(Residual(norm=False).state_dict(), "bad.ckpt"), "another architecture.*lacks"),
        (other_class_count, "class count"),
        (other_width, "another architecture"),
    ],
)
def test_bad_file_is_explained_and_the_model_left_untouched(pruned, write, message):
    write()
    module = Classifier()
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(PrunekitError, match=message):
        prunekit.load_pruned(module, "bad.ckpt")
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_truncated_ckpt_path_is_explained(pruned):
    truncated()
    with pytest.raises(PrunekitError, match="truncated"):
        fit(Classifier(), pruner(), ckpt_path="bad.ckpt", max_epochs=3)


def test_fewer_classes_in_one_of_several_heads_is_not_taken_for_pruning():
    def heads(classes):
        return nn.ModuleList([nn.Conv2d(3, 8, 1), nn.Conv2d(8, classes, 1), nn.Conv2d(8, 4, 1)])

    torch.save(heads(4).state_dict(), "four.pt")
    with pytest.raises(PrunekitError, match="class count"):
        prunekit.load_pruned(heads(5), "four.pt")


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 4}, "Upgrade"), ({"format": "other"}, "not a prunekit plan"), ({"tensors": [1]}, "damaged")],
)
def test_bad_plan_is_explained(change, message):
    Path("plan.json").write_text(json.dumps(json.loads((FIXTURES / "plan_v1.json").read_text()) | change))
    with pytest.raises(PrunekitError, match=message):
        Plan.load("plan.json")


def tiny():
    return Classifier(nn.Sequential(nn.Conv2d(3, 8, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)))


def test_version_1_plan_and_checkpoint_open_and_the_run_resumes():
    """The checkpoint was written at step 3 of a run with this pruner, between its two events."""
    plan = Plan.load(FIXTURES / "plan_v1.json")
    module = prunekit.load_pruned(tiny(), FIXTURES / "fisher_v1.ckpt")
    assert Plan.of(module).kept == plan.kept
    assert plan.apply(tiny()).net[0].out_channels == module.net[0].out_channels == 5
    fit(module := tiny(), callback := pruner(), ckpt_path=FIXTURES / "fisher_v1.ckpt", max_steps=6)
    assert callback.history == [(2, 0.625), (4, 0.5)]
    assert set(callback.plan.kept["net.0.weight"][0]) < set(plan.kept["net.0.weight"][0])
