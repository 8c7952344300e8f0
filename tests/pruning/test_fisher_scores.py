import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import prunekit
from tests.modules import Classifier, Residual, dataset, fit
from tests.oracles import assert_equals_twin, leftovers, randomized

X, Y = dataset(8).tensors


def gate_scores(model, consumers, width, x=X, y=Y, expand=lambda gate: gate[:, :, None, None]):
    """Put one explicit gate a sample in front of the consumers, and let autograd differentiate the loss by it."""
    model, gate = copy.deepcopy(model), torch.ones(len(x), width, requires_grad=True)
    for path in consumers:
        model.get_submodule(path).register_forward_pre_hook(lambda module, args: args[0] * expand(gate))
    return torch.autograd.grad(F.cross_entropy(model(x), y), gate)[0].square().sum(dim=0)


def pruner_scores(model):
    with prunekit.GroupFisherPruner(model, X, end_step=100, round_to=1) as pruner:
        F.cross_entropy(model(X), Y).backward()
        pruner.step()
    assert not leftovers(model)
    return pruner.scores


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5 * float(expected.max()))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_scores_of_a_residual_net_equal_the_gates_gradients(layout):
    model = randomized(Residual())
    scores = pruner_scores(copy.deepcopy(model).to(memory_format=layout))
    close(scores["stem.0"], gate_scores(model, ["a.0", "top.0"], 16))
    close(scores["a.0"], gate_scores(model, ["b.0"], 24))
    close(scores["top.0"], gate_scores(model, ["fc"], 32, expand=lambda gate: gate))


class SharedHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.levels = nn.ModuleList(nn.Conv2d(3, 8, 3, stride) for stride in (1, 1, 2, 2, 3))
        self.head, self.out = nn.Conv2d(8, 12, 1), nn.Conv2d(12, 4, 1)

    def forward(self, x):
        return sum(self.out(F.relu(self.head(level(x)))).mean((2, 3)) for level in self.levels)


def test_calls_of_a_shared_head_add_before_squaring():
    model = SharedHead()
    scores = pruner_scores(model)
    close(scores["levels.0"], gate_scores(model, ["head"], 8))
    close(scores["head"], gate_scores(model, ["out"], 12))


def test_channels_of_one_unit_add_before_squaring():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=4), nn.Flatten(), nn.Linear(32, 4))
    twin, gate = copy.deepcopy(model), torch.ones(8, 4, requires_grad=True)
    hidden = twin[1](twin[0](X) * gate.repeat_interleave(2, 1)[:, :, None, None])
    loss = F.cross_entropy(twin[3](hidden.flatten(1) * gate.repeat_interleave(8, 1)), Y)
    close(pruner_scores(model)["0"], torch.autograd.grad(loss, gate)[0].square().sum(0))


def test_functional_layer_and_frozen_input_are_scored():
    class Functional(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(4, 8))

        def forward(self, x):
            return F.linear(x.mean((2, 3)), self.weight * 2)

    model = nn.Sequential(nn.Conv2d(3, 8, 3).requires_grad_(False), Functional())
    close(pruner_scores(model)["0"], gate_scores(model, ["1"], 8))


@pytest.mark.parametrize("normalize", ["none", "activations", "flops"])
def test_channels_go_in_the_oracles_order(normalize):
    module = Classifier(randomized(Residual(norm=False)), lr=0)
    dense, plans = copy.deepcopy(module.net), []
    callback = prunekit.GroupFisherPruningCallback(
        keep=0.8, normalize=normalize, interval=1, channels_per_event=1, round_to=1, stop_at_target=True
    )
    module.on_train_batch_end = lambda *_: plans.append(prunekit.Plan.of(module.net))
    fit(module, callback, data=[(X, Y)] * 80, max_epochs=1)
    assert len(plans) > 4
    model = dense
    for plan in plans:
        stream, inner, top = model.stem[0].out_channels, model.a[0].out_channels, model.top[0].out_channels
        saves = {
            "none": (1, 1, 1),
            "activations": (72, 36, 36),
            "flops": (324 * (3 + 2 * inner + top), 324 * 2 * stream, 324 * stream + 4),
        }[normalize]
        scores = {
            "stem.0.weight": gate_scores(model, ["a.0", "top.0"], stream) / saves[0],
            "a.0.weight": gate_scores(model, ["b.0"], inner) / saves[1],
            "top.0.weight": gate_scores(model, ["fc"], top, expand=lambda gate: gate) / saves[2],
        }
        key = min(scores, key=lambda key: scores[key].min())
        before = prunekit.Plan.of(model).kept.get(key, {}).get(0, list(range(len(scores[key]))))
        assert set(before) - set(plan.kept[key][0]) == {before[scores[key].argmin()]}
        model = plan.apply(copy.deepcopy(dense))
    assert_equals_twin(module.net, dense, plans[-1], X)


def test_plain_loop_carries_the_optimizers_state_over():
    model = Residual()
    optimizer = torch.optim.Adam(model.parameters())
    with prunekit.GroupFisherPruner(model, X, interval=1, end_step=1, round_to=1) as pruner:
        F.cross_entropy(model(X), Y).backward()
        optimizer.step()
        before = optimizer.state[model.fc.weight]["exp_avg"]
        pruner.step(optimizer)
    assert pruner.done
    assert torch.equal(optimizer.state[model.fc.weight]["exp_avg"], before[:, pruner.plan.kept["fc.weight"][1]])
    assert [id(p) for p in optimizer.param_groups[0]["params"]] == [id(p) for p in model.parameters()]


def test_plain_loop_outside_the_with_block_is_refused():
    with pytest.raises(prunekit.PrunekitError, match="inside `with pruner:`"):
        prunekit.GroupFisherPruner(Residual(), X, channels_per_event=1).step()


def test_plain_loop_warns_of_a_cut_that_no_optimizer_hears_of():
    model = Residual()
    with prunekit.GroupFisherPruner(model, X, interval=1, end_step=1) as pruner:
        F.cross_entropy(model(X), Y).backward()
        with pytest.warns(prunekit.PrunekitWarning, match=r"Call step\(optimizer\)"):
            pruner.step()
