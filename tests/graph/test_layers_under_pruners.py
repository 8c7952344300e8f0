"""Scoring, refitting and exporting the layers of layer_cases.py."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import prunekit
from tests.graph.layer_cases import CASES, EXACT, Deformable, assert_same, built
from tests.graph.test_coupling import X, conv
from tests.modules import Classifier, fit
from tests.oracles import leftovers


def every_case(*quick):
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in CASES]


@pytest.mark.parametrize(
    "case", every_case("deformable", "packed gru", "cbam", "weight norm as a hook", "split by unequal stored sizes")
)
def test_fisher_callback_trains_through_its_cuts_and_repairs(case):
    module = Classifier(nn.Sequential(built(case), nn.Flatten()))
    callback = prunekit.GroupFisherPruningCallback(keep=0.5, round_to=1, interval=1, end_step=2, repair=True)
    fit(module, callback, max_epochs=1)
    assert prunekit.count(module.net, X).macs <= 0.5 * prunekit.count(built(case), X).macs
    assert module.net[0].first.out_channels < 16
    assert all(parameter.isfinite().all() for parameter in module.parameters())
    assert not [name for _, name in leftovers(module) if name == "forward"]


class Stepped(nn.ModuleList):
    def forward(self, x):
        state = None
        for step in x.unbind(1):
            state = self[0](step, state)
        return self[1](state)


def test_fisher_scores_of_hidden_units_are_those_of_a_gate_on_the_state():
    torch.manual_seed(0)
    cell, head, x = nn.GRUCell(3, 8), nn.Linear(8, 2), torch.randn(4, 5, 3)
    model = Stepped([cell, head])
    with prunekit.GroupFisherPruner(model, x, end_step=5, round_to=1) as pruner:
        model(x).square().sum().backward()
        pruner.after_backward()
        (scores,) = pruner.scores.values()
    gates, state = torch.ones(4, 8, requires_grad=True), torch.zeros(4, 8)
    for step in x.unbind(1):
        from_x = F.linear(step, cell.weight_ih, cell.bias_ih).chunk(3, 1)
        from_state = F.linear(state * gates, cell.weight_hh, cell.bias_hh).chunk(3, 1)
        reset, stay = (torch.sigmoid(from_x[part] + from_state[part]) for part in (0, 1))
        state = (1 - stay) * torch.tanh(from_x[2] + reset * from_state[2]) + stay * state
    (gradient,) = torch.autograd.grad(head(state * gates).square().sum(), gates)
    torch.testing.assert_close(scores, gradient.square().sum(0))


def errors_after_lasso(dense, model, prune_ratio):
    """On new images: the error of the pruned `model`, and of the same cut with no refit."""
    *batches, x = torch.randn(3, 64, 3, 6, 6)
    plan = prunekit.LassoPruner(model, X, round_to=1, prune_ratio=prune_ratio).prune(batches, progress=False)
    with torch.no_grad():
        expected = dense(x)
        return [float(F.mse_loss(net(x), expected)) for net in (model, plan.apply(dense))]


@pytest.mark.parametrize("case", every_case("lstm", "layer norm by hand", "weight norm"))
def test_lassos_refit_beats_the_bare_cut(case):
    refitted, bare = errors_after_lasso(built(case), built(case), 0.3)
    # LASSO measures a layer's inputs before the cut, so it does not see a norm's statistics change.
    assert refitted < (0.7 if case in EXACT else 1) * bare


def test_deformable_convolution_is_refitted_on_what_it_really_reads():
    torch.manual_seed(0)
    dense = nn.Sequential(conv(3, 8, bias=False), Deformable(8, 4, 2, masked=True, stride=2))
    # Each set of offsets has four channels, of which any three determine the fourth.
    refitted, bare = errors_after_lasso(dense, copy.deepcopy(dense), 0.25)
    assert refitted < 1e-3 * bare


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
@pytest.mark.parametrize("case", [case for case in CASES if case != "packed gru"])  # torch exports no packed input
def test_export_agrees(case, suffix, tmp_path):
    if (case, suffix) == ("lstm with a projection", ".onnx"):
        pytest.skip("ONNX's LSTM has no projection")
    model, path = built(case).eval(), tmp_path / f"model{suffix}"
    prunekit.prune(model, X, keep=0.5, round_to=1)
    prunekit.export(model, X, path)
    if suffix == ".pt2":
        assert_same(torch.export.load(path).module(), model)
    else:
        session = pytest.importorskip("onnxruntime").InferenceSession(path)
        assert_same(lambda x: torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]), model)
