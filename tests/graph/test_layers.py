"""The groups of deformable and recurrent layers, statistics over channels, weight norm and chunks."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import prunekit
from prunekit.graph.recurrent import unrolled
from prunekit.surgery import regrow
from tests.graph.layer_cases import CASES, EXACT, C2f, assert_same, built, on_columns
from tests.graph.test_coupling import Around, X, conv, reason
from tests.oracles import flat, kept_twin, leftovers, zeroed_twin


@pytest.mark.parametrize("case", CASES)
def test_random_cut_equals_the_twin_is_priced_and_reloads(case, tmp_path):
    model = built(case)
    analysis = prunekit.trace(model, X)
    groups = [group for group in analysis.groups if not group.frozen_because]
    assert not [group for group in analysis.groups if group.is_frozen_by("rehearsal")]
    analysis.remove(model, torch.cat([g.first + torch.randperm(g.size)[g.size * 2 // 3 :] for g in groups]).numpy())
    plan = prunekit.Plan.of(model)
    assert model.first.out_channels < 16
    assert 1 in plan.kept["last.weight"]
    assert_sizes_are_stated(model)
    assert_same(model, (zeroed_twin if case in EXACT else kept_twin)(built(case), plan))
    cost, dense = prunekit.count(model, X), prunekit.count(built(case), X)
    for resource in ("flops", "params", "activations"):
        assert analysis.share(resource) == pytest.approx(getattr(cost, resource) / getattr(dense, resource))
    assert_same(plan.apply(built(case)), model, tolerance=0)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    assert_same(prunekit.load_pruned(built(case), tmp_path / "weights.pt"), model, tolerance=0)
    regrow(model)
    assert repr(model) == repr(built(case))


def assert_sizes_are_stated(model):
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            assert layer.weight.shape[:2] == (layer.out_channels, layer.in_channels // layer.groups)
        elif isinstance(layer, nn.RNNBase):
            assert layer.weight_hh_l0.shape[1] == (layer.proj_size or layer.hidden_size)
        elif isinstance(layer, nn.GroupNorm):
            assert (layer.num_groups, layer.num_channels) == (1, len(layer.weight))


@pytest.mark.parametrize("case", ["deformable", "lstm", "cbam"])
def test_budget_is_met(case):
    model = built(case)
    prunekit.prune(model, X, keep=0.3, round_to=1)
    assert 0.27 <= prunekit.count(model, X).macs / prunekit.count(built(case), X).macs <= 0.3


@pytest.mark.parametrize(
    "layer",
    [
        nn.LSTM(4, 6, 2, bidirectional=True, proj_size=3),
        nn.GRU(4, 6, 2, bias=False, batch_first=True, bidirectional=True),
        nn.RNN(4, 6),
    ],
    ids=["lstm", "gru", "rnn"],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_unrolled_layer_equals_torchs_kernel(layer):
    for x in (torch.randn(5, 3, 4), torch.randn(5, 4), pack_sequence([torch.randn(n, 4) for n in (2, 5, 3)], False)):
        expected = flat(layer(x))
        with unrolled(layer):
            torch.testing.assert_close(flat(layer(x)), expected)
    assert not leftovers(layer)


def softmax_by_hand(x):
    powers = (x - x.amax(1, keepdim=True)).exp()
    return powers / powers.sum(1, keepdim=True)


class Pooling(Around):
    def forward(self, x):
        return self.between(self, F.relu(self.first(self.stem(x))))


POOLED = {
    "softmax by hand": lambda m, x: m.last(softmax_by_hand(x)),
    "log-softmax by hand": lambda m, x: m.last(x - x.logsumexp(1, keepdim=True)),
    "pooled output": lambda m, x: (m.last(x), x.amax(1).sigmoid()),
    "pooled and added to the output": lambda m, x: m.last(x) + x.mean(1, keepdim=True),
    "applied, and returned too": lambda m, x: (m.last(x - (mean := x.mean(1, keepdim=True))), mean),
    "loss": lambda m, x: m.last(x).sum() + (x - x.mean(1, keepdim=True)).square().mean(1).sum(),
    "sum of squares": lambda m, x: m.last(x).sum() + x.square().sum(1).mean(),
    "place of the maximum": lambda m, x: m.last(x * x.max(1, keepdim=True).indices),
    "mean times the width": lambda m, x: m.last(x - x.mean(1, keepdim=True) * x.shape[1]),
}


@pytest.mark.parametrize("case", POOLED)
def test_statistic_that_is_more_than_a_norm_keeps_its_channels(case):
    reasons = {group.name: group.frozen_because for group in prunekit.trace(Pooling(POOLED[case]), X).groups}
    assert reasons["first"]
    assert not reasons["stem"]


def test_unbiased_variance_is_left_two_channels():
    model = Around(lambda m, x: x / (x.std(1, keepdim=True) + 1))
    analysis = prunekit.trace(model, X)
    assert [(group.frozen_because, group.fewest) for group in analysis.groups if group.name == "first"] == [(None, 2)]


def test_gate_may_be_returned():
    model = Pooling(lambda m, x: (m.last(x * (gate := m.op(x.mean(1, True)).sigmoid())), gate), op=conv(1, 1))
    assert reason(model) is None


def test_constant_count_of_norm_groups_is_still_caught():
    model = Around(lambda m, x: F.group_norm(x, 2, m.scale), scale=nn.Parameter(torch.ones(16)))
    assert "rehearsal" in reason(model)


@pytest.mark.parametrize("keep", [0.7, 0.4])
def test_round_to_holds_within_chunks_and_gates(keep):
    dense = nn.Sequential(conv(3, 48), C2f(48), conv(48, 3), on_columns(lambda m, x: m.op(x)[0], nn.GRU(16, 40), 40))
    model = copy.deepcopy(dense)
    prunekit.prune(model, X[:1], keep=keep, round_to=8)
    widths = [n for layer in model[1].modules() if isinstance(layer, nn.Conv2d) for n in layer.weight.shape[:2]]
    assert not any(width % 8 for width in (*widths, model[3].op.hidden_size))
    assert keep > 0.5 or (model[1].block[0].in_channels < 48 and model[3].op.hidden_size < 40)


@pytest.mark.slow
def test_round_to_holds_in_yolo():
    tasks = pytest.importorskip("ultralytics.nn.tasks")
    model, x = tasks.DetectionModel("yolov8n.yaml", verbose=False), torch.rand(1, 3, 64, 64)
    dense = copy.deepcopy(model)
    plan = prunekit.prune(model, x, keep=0.5, round_to=8)
    assert len(plan.kept) > 200
    assert not [key for key, axes in plan.kept.items() if any(len(kept) % 8 for kept in axes.values())]
    assert_same(model.eval(), zeroed_twin(dense, plan).eval(), x=x)
