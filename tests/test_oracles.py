"""The kept twin against norms that are built small by hand, with no part of prunekit."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.oracles import kept_twin, randomized, zeroed_twin

KEPT = [0, 2, 3, 7]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


NORMS = {
    "layer": nn.LayerNorm,
    "layer without weights": lambda width: nn.LayerNorm(width, elementwise_affine=False),
    "rms": nn.RMSNorm,
    "one group": lambda width: nn.GroupNorm(1, width),
    "batch statistics": lambda _: Apply(lambda x: F.batch_norm(x[None], None, None, training=True)[0]),
    "by hand": lambda _: Apply(lambda x: (x - x.mean(1, keepdim=True)) / x.std(1)[:, None]),
    "maximum": lambda _: Apply(lambda x: x * (-x.abs()).max(1, keepdim=True).values),
    "length": lambda _: Apply(lambda x: F.normalize(x.sigmoid())),
}


@pytest.mark.parametrize("case", NORMS)
def test_kept_twin_equals_the_small_model_where_the_zeroed_twin_does_not(case):
    dense, small = (nn.Sequential(nn.Linear(5, n), NORMS[case](n), nn.Linear(n, 3)) for n in (8, len(KEPT)))
    weights = randomized(dense).state_dict()
    axes = {key: list(tensor.shape).index(8) for key, tensor in weights.items() if 8 in tensor.shape}
    sliced = {key: weights[key].index_select(axis, torch.tensor(KEPT)) for key, axis in axes.items()}
    small.load_state_dict(weights | sliced)
    plan, x = SimpleNamespace(kept={key: {axis: KEPT} for key, axis in axes.items()}), torch.randn(6, 5)
    torch.testing.assert_close(kept_twin(dense, plan)(x), small(x))
    assert not torch.allclose(zeroed_twin(dense, plan)(x), small(x), atol=1e-3)
