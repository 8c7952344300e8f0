"""A new importance, a new pruner and a new cost, each written outside the package."""

import copy
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

import prunekit
from prunekit.errors import BudgetError, CheckpointError, ConfigError
from prunekit.pruning.allocation import lowest_until
from prunekit.pruning.importance import magnitudes, parameter_slices
from tests.modules import Classifier, Residual, dataset, fit
from tests.oracles import torch_macs

X, Y = dataset(8).tensors


def largest_bias(model, analysis):
    scores = np.zeros(len(analysis.alive))
    for key, units, rows in parameter_slices(model, analysis):
        if key.endswith("bias"):
            np.add.at(scores, units, rows.sum(1).numpy())
    return scores


class Gradual(prunekit.Pruner):
    """Takes a tenth of the cost after every third step."""

    def is_due(self, step):
        return step % 3 == 0

    def choose(self, step):
        target = max(self.budget.keep, self.share() - 0.1)
        return lowest_until(self.analysis, self.budget, magnitudes(self.model, self.analysis), target)


class Tiles(prunekit.Resource):
    """Hardware that works on 16 channels at a time."""

    name = "tiles"

    def cost_function(self, analysis, measurements):
        return lambda counts: float(np.ceil(counts / 16).sum())


def mlp(*widths):
    sizes = 4, *widths, 2
    return nn.Sequential(*[nn.Linear(*pair) for pair in itertools.pairwise(sizes)])


def test_users_importance_decides_which_channels_go():
    net = mlp(32)
    best = sorted(net[0].bias.topk(16).indices.tolist())
    assert prunekit.prune(net, torch.zeros(1, 4), importance=largest_bias).kept["0.bias"] == {0: best}


@pytest.mark.parametrize("scores", [np.zeros(3), None, np.full(35, np.nan)])
def test_importance_that_cannot_rank_the_units_is_refused(scores):
    with pytest.raises(ConfigError, match="importance"):
        prunekit.prune(net := mlp(32), torch.zeros(1, 4), importance=lambda model, analysis: scores)
    assert net[0].out_features == 32


def test_users_pruner_is_driven_by_the_callback_and_resumes_mid_run():
    def run(seed, *more, **options):
        torch.manual_seed(seed)
        callback = prunekit.PruningCallback(Gradual(keep=0.6, round_to=1))
        fit(module := Classifier(), callback, *more, max_epochs=4, **options)
        return module, callback.history

    whole, history = run(0, ModelCheckpoint(".", "{step}", save_top_k=-1))
    assert [step for step, _ in history] == [3, 6, 9, 12]
    assert 0.57 <= torch_macs(whole.net, X) / torch_macs(Residual(), X) <= 0.6
    resumed, its_history = run(1, ckpt_path="step=8.ckpt")
    assert its_history == history
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("round_to", [1, 8])
def test_staircase_cost_is_met_on_the_edges_of_its_steps(round_to):
    net = mlp(64, 80)
    prunekit.prune(net, torch.zeros(1, 4), keep=0.6, resource=Tiles(), round_to=round_to)
    assert (net[0].out_features, net[1].out_features) == (32, 48)  # 2 + 3 + 1 tiles of 4 + 5 + 1


def test_staircase_cost_in_a_callback_survives_a_resume():
    def pruner():
        return prunekit.GroupFisherPruningCallback(keep=0.7, resource=Tiles(), interval=3, end_step=6, round_to=1)

    fit(whole := Classifier(), pruner(), ModelCheckpoint(".", "{step}", save_top_k=-1), max_epochs=2)
    fit(resumed := Classifier(), callback := pruner(), ckpt_path="step=4.ckpt", max_epochs=2)
    assert (resumed.net.a[0].out_channels, resumed.net.top[0].out_channels, callback.done) == (16, 16, True)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())


def test_min_group_keep_sets_each_groups_floor_and_is_named_when_it_blocks_the_budget():
    callback = prunekit.GroupFisherPruningCallback(keep=0.4, interval=1, end_step=3, round_to=1, min_group_keep=0.55)
    fit(module := Classifier(), callback, max_steps=3)
    widths = [block[0].out_channels for block in (module.net.stem, module.net.a, module.net.top)]
    assert min(np.divide(widths, (16, 24, 32))) >= 0.55
    with pytest.raises(BudgetError, match=r"min_group_keep=0\.9 also sets a floor"):
        prunekit.prune(Residual(), X, min_group_keep=0.9)


def train(model, pruner, optimizer, steps, scale=1.0):
    with pruner:
        for _ in range(steps):
            optimizer.zero_grad()
            (F.cross_entropy(model(X), Y) * scale).backward()
            pruner.after_backward(1 / scale)
            if all(parameter.grad.isfinite().all() for parameter in model.parameters()):
                optimizer.step()
            pruner.step(optimizer)


@pytest.mark.parametrize("repair", [False, True])
def test_plain_fisher_pruner_resumes_from_its_state(repair):
    def start(model):
        options = {"interval": 2, "end_step": 6, "round_to": 1, "repair": repair, "calibration_data": [X, X.flip(3)]}
        return model, prunekit.GroupFisherPruner(model, X, **options), torch.optim.SGD(model.parameters(), 0.1)

    whole = start(Residual())
    stopped = start(copy.deepcopy(whole[0]))
    train(*whole, steps=6)
    train(*stopped, steps=3)
    torch.save({"state_dict": stopped[0].state_dict(), "pruner": stopped[1].state_dict()}, "run.pt")
    state = torch.load("run.pt", weights_only=True)["pruner"]
    with pytest.raises(CheckpointError, match="load_pruned"):
        start(Residual())[1].load_state_dict(state)
    resumed = start(prunekit.load_pruned(Residual(), "run.pt"))
    resumed[1].load_state_dict(state)
    train(*resumed, steps=3)
    assert resumed[1].history == whole[1].history
    torch.testing.assert_close(resumed[0].state_dict(), whole[0].state_dict())


@pytest.mark.filterwarnings("ignore:.*left out")
def test_plain_fisher_pruner_outlasts_a_scalers_warm_up():
    model = Residual()
    parts = model, prunekit.GroupFisherPruner(model, X, end_step=20, round_to=1), torch.optim.SGD(model.parameters())
    train(*parts, steps=16, scale=1e45)
    train(*parts, steps=4)
    assert torch_macs(model, X) <= 0.5 * torch_macs(Residual(), X)
