"""Models whose results decide what runs: their figures are those of many samples, and of the real output."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import prunekit
from tests.modules import Classifier, fit

pytestmark = pytest.mark.filterwarnings("ignore:Some groups have lost")
X = torch.randn(256, 16, generator=torch.Generator().manual_seed(1))


class Experts(nn.Module):
    """Four experts, of which each sample takes two."""

    def __init__(self, outputs=16):
        super().__init__()
        self.stem, self.router, self.outputs = nn.Linear(16, 16), nn.Linear(16, 4), outputs
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, outputs)) for _ in range(4)
        )
        self.head = nn.Linear(16, 4) if outputs == 16 else nn.Identity()

    def forward(self, x):
        x = self.stem(x)
        weights, chosen = self.router(x).softmax(1).topk(2)
        mixed = x.new_zeros(len(x), self.outputs)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)
            if len(rows):
                mixed = self.put(mixed, rows, expert(x[rows]) * weights[rows, slots, None])
        return self.head(mixed)

    def put(self, mixed, rows, values):
        return mixed.index_add(0, rows, values)


class LastExperts(Experts):
    def __init__(self):
        super().__init__(outputs=4)

    def put(self, mixed, rows, values):
        mixed[rows] += values
        return mixed


def flops(model):
    with FlopCounterMode(display=False) as counter:
        model(X)
    return counter.get_total_flops()


def assert_true_figures(model, dense, share, moved):
    assert share == pytest.approx(flops(model) / flops(dense), abs=0.005)
    assert 0.4 < share <= 0.5
    assert sum(expert[0].out_features < 64 for expert in model.experts) > 2
    with torch.no_grad():
        assert moved == pytest.approx(((model(X) - dense(X)).square().mean().sqrt() / dense(X).std()).item(), rel=0.5)


@pytest.mark.parametrize("kind", [Experts, LastExperts])
def test_one_sample_as_the_example_does_not_hide_experts(kind):
    model = copy.deepcopy(dense := kind())
    pruner = prunekit.AutoPruner(model, X[:1], keep=0.5, round_to=2)
    pruner.prune(X.split(32), progress=False)
    assert_true_figures(model, dense, pruner.share(), pruner.moved)
    assert pruner.agreement is not None


def test_a_fit_and_its_report_give_the_mean_too():
    module = Classifier(copy.deepcopy(dense := Experts()), lr=0)
    callback = prunekit.AutoPruningCallback(keep=0.5, round_to=2, start_step=0)
    report = prunekit.FLOPsReportCallback()
    fit(module, callback, report, data=[(x, x[:, :4].argmax(1)) for x in X.split(64)], max_epochs=1)
    assert_true_figures(module.net, dense, callback.verdict.kept, callback.moved)
    assert report.report.kept() == pytest.approx(callback.verdict.kept, abs=0.03)
    assert "as a mean over its samples" in str(callback.verdict)


def test_without_data_the_cost_is_the_mean_over_the_example():
    model = copy.deepcopy(dense := Experts())
    prunekit.prune(model, X, keep=0.5, round_to=2)
    assert 0.4 < flops(model) / flops(dense) <= 0.51
