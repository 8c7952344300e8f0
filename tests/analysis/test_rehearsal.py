"""The rehearsal must not pass for want of evidence."""

import copy
import itertools

import pytest
import torch
from torch import nn

import prunekit
from prunekit.analysis import analyse
from prunekit.graph import Tracer
from prunekit.program import Program
from prunekit.utils.model_copies import analysis_copy


def frozen(net, example):
    return {group.name: group.frozen_because for group in prunekit.trace(net, example).groups}


class DividedByWidth(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(4, 32, bias=False), nn.Linear(32, 16), nn.Linear(16, 2)

    def forward(self, x):
        hidden = self.a(x)
        return self.c(self.b(hidden / hidden.shape[1]))


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_an_input_without_a_signal_still_shows_a_width_used_as_a_number(value):
    reasons = frozen(DividedByWidth(), torch.full((1, 4), value))
    assert "depends on the width" in reasons["a"]
    assert reasons["b"] is None


def test_zeros_stay_where_the_model_refuses_noise():
    class Strict(nn.Sequential):
        def forward(self, x, mask):
            assert not mask.any()
            return super().forward(x)

    net = Strict(nn.Linear(4, 32), nn.Linear(32, 2))
    assert frozen(net, (torch.ones(1, 4), torch.zeros(1, 4)))["0"] is None


def test_groups_of_a_training_path_that_cannot_be_repeated_are_frozen_and_the_rest_pruned():
    calls = itertools.count(1)

    class Auxiliary(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c, self.aux = nn.Linear(4, 32), nn.Linear(32, 32), nn.Linear(32, 2), nn.Linear(32, 2)

        def forward(self, x):
            hidden = self.a(x)
            logits = self.c(self.b(hidden))
            return (logits, self.aux(hidden.view(-1, 32)) + next(calls)) if self.training else logits

    net, x = Auxiliary(), torch.randn(3, 4)
    assert "two runs of the model disagree" in frozen(net, x)["a"]
    prunekit.prune(net, x, keep=0.7)
    assert net.b.out_features < 32
    assert [output.shape for output in net.train()(x)] == [(3, 2), (3, 2)]


class WideDividedByWidth(DividedByWidth):
    """Its weights are large enough to be masked op by op."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(4, 256), nn.Linear(256, 128), nn.Linear(128, 2)

    def forward(self, x):
        self.c.weight.data.clamp_(-0.05, 0.05)
        return super().forward(x.to(self.a.weight.dtype)) + torch.zeros(2) * self.c.bias


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_copy_that_shares_memory_proves_as_much_and_never_writes_to_the_model(dtype):
    net = WideDividedByWidth().to(dtype)
    before = copy.deepcopy(net.state_dict())
    first, second, _ = analyse(analysis_copy(net), Tracer(), [Program.of(torch.randn(2, 4))]).groups
    assert "depends on the width" in first.frozen_because
    assert second.frozen_because is None
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def test_a_twin_that_fails_freezes_only_the_group_at_fault():
    class RefusesZeros(nn.Module):
        def forward(self, x):
            assert x.all()
            return x

    layers = [nn.Linear(8, 8) for _ in range(6)]
    reasons = frozen(nn.Sequential(*layers[:4], RefusesZeros(), *layers[4:]), torch.randn(2, 8))
    assert [name for name, reason in reasons.items() if reason] == ["3", "6"]
