import copy

import pytest
import torch
from torch import nn

import prunekit
from prunekit.surgery import shrink
from tests.modules import Residual

X = torch.zeros(1, 3, 6, 6)


def test_smallest_weights_go_and_every_layer_loses_a_like_share():
    model = Residual(width=32)
    with torch.no_grad():
        model.a[0].weight[::4] *= 1e-3
    plan = prunekit.prune(model, X, keep=0.5, round_to=1)
    assert not set(plan.kept["a.0.weight"][0]) & set(range(0, 24, 4))
    shares = [len(plan.kept[key][0]) / plan.shapes[key][0] for key in ("stem.0.weight", "a.0.weight", "top.0.weight")]
    assert max(shares) - min(shares) < 0.06


def test_widths_are_rounded():
    model = Residual(width=60)
    plan = prunekit.prune(model, X, keep=0.5)
    assert all(len(kept) % 8 == 0 for axes in plan.kept.values() for kept in axes.values())


def test_narrow_bottleneck_never_reaches_zero():
    model = nn.Sequential(nn.Conv2d(3, 64, 1), nn.Conv2d(64, 4, 1), nn.Conv2d(4, 64, 1), nn.Conv2d(64, 2, 1))
    prunekit.prune(model, X, keep=0.01, round_to=1)
    assert model[1].out_channels == 1
    assert model(X).shape == (1, 2, 6, 6)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Conv2d(3, 8, 1), {}, "nothing is prunable.*100% of the FLOPs"),
        (nn.ReLU(), {}, "nothing is prunable"),
        (Residual(), {"keep": 0.01}, r"keep=0.01 cannot be reached: the smallest model has 1\d"),
        (Residual(), {"keep": 50}, "write 0.5"),
        (Residual(), {"resource": "macs"}, "'flops', 'params', 'activations'"),
        (Residual(), {"round_to": 0}, "round_to=0"),
    ],
)
def test_bad_request_is_explained_and_changes_nothing(model, options, message):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(prunekit.PrunekitError, match=message):
        prunekit.prune(model, X, **options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_failed_surgery_leaves_model_and_optimizer_as_they_were():
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
    parameters, optimizer = list(model.parameters()), torch.optim.SGD(model.parameters())
    optimizer.state[model[1].weight]["sketch"] = torch.zeros(5)
    with pytest.raises(prunekit.PrunekitError, match="'sketch'"):
        shrink(model, {"0.weight": {0: [1]}, "0.bias": {0: [1]}, "1.weight": {1: [1]}}, [optimizer])
    for held in (model.parameters(), optimizer.param_groups[0]["params"]):
        assert all(ours is theirs for ours, theirs in zip(held, parameters, strict=True))
    assert model[0].out_features == 8
