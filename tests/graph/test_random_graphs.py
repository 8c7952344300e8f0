import copy

import numpy as np
import pytest
import torch

import prunekit
from prunekit.pruning.risky_groups import release_held_groups
from tests.graph.random_graphs import RandomGraph, ResidualBlock
from tests.oracles import assert_equals_twin, flat, kept_twin, randomized, torch_macs


def random_units(analysis, generator):
    """The prunable groups, and some units of each."""
    release_held_groups(analysis.groups)
    free = [group for group in analysis.groups if not group.frozen_because]
    gone = [g.first + generator.permutation(g.size)[generator.integers(g.fewest, g.size + 1) :] for g in free]
    return free, np.concatenate(gone)


def check(seed, with_cost=False, attention=False):
    """Cut random units from every prunable group, which is harsher than any pruner. Returns those groups."""
    model = randomized(RandomGraph(seed, attention))
    dense, x = copy.deepcopy(model), torch.randn(3, 3, 4, 4)
    analysis, generator = prunekit.trace(model, x), np.random.default_rng(seed)
    free, gone = random_units(analysis, generator)
    analysis.remove(model, gone)
    try:
        # A norm over a nearly constant map would magnify float32's rounding.
        pair = (copy.deepcopy(net).double() for net in (model, dense)) if attention else (model, dense)
        inputs = x.double() if attention else x
        assert_equals_twin(*pair, prunekit.Plan.of(model), inputs, tolerance=1e-3, twin_of=kept_twin)
        if with_cost:
            assert analysis.share("flops") == pytest.approx(torch_macs(model, x) / torch_macs(dense, x))
    except Exception as error:
        raise AssertionError(f"seed {seed}: {model.nodes}") from error
    return free


def test_random_graphs_equal_their_twins():
    assert np.mean([len(check(seed, with_cost=True)) for seed in (*range(50), 98, 270, 894, 1624)]) > 2


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 5000, 100))
def test_five_thousand_random_graphs_equal_their_twins(first):
    assert np.mean([len(check(seed)) for seed in range(first, first + 100)]) > 2


def share_with_fewer_heads(seeds):
    return np.mean([any(group.heads for group in check(seed, with_cost=True, attention=True)) for seed in seeds])


def test_random_graphs_with_attention_equal_their_twins():
    assert share_with_fewer_heads([*range(10), 313, 1930]) > 0.4


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 2000, 100))
def test_two_thousand_random_graphs_with_attention_equal_their_twins(first):
    assert share_with_fewer_heads(range(first, first + 100)) > 0.4


def check_branches(seed):
    """Remove random branches, alone and then with random units. Returns how many."""
    dense = randomized(RandomGraph(seed, attention=seed % 4 == 0, residual=True)).double()
    x, generator = torch.randn(3, 3, 4, 4).double(), np.random.default_rng(seed)
    analysis = prunekit.AutoPruner(dense, x, keep=1, cuts=("width", "depth")).analysis
    levels = (generator.random(len(analysis.levels)) < 0.7).astype(int)
    shallow, narrow, twin = (copy.deepcopy(dense) for _ in range(3))
    copy.copy(analysis).remove(shallow, np.zeros(0, int), levels=levels)
    analysis.remove(narrow, random_units(analysis, generator)[1], levels=levels)
    modes = {False, True}
    for zeroed, left in zip(twin.layers, shallow.layers, strict=True):
        if len(list(left.parameters())) < len(list(zeroed.parameters())):
            # A whole block gives zeros where it is itself the branch of an add outside it.
            is_inner = isinstance(zeroed, ResidualBlock) and not isinstance(left, torch.nn.Hardshrink)
            for parameter in (zeroed.branch if is_inner else zeroed).parameters():
                parameter.detach().zero_()
            if is_inner and zeroed.join == "relu" and isinstance(left, torch.nn.Identity):
                modes.discard(True)  # its ReLU went with it, and may be idle under the stored statistics alone
    try:
        for training in modes:
            outputs = (flat(copy.deepcopy(net).train(training)(x)) for net in (shallow, twin))
            torch.testing.assert_close(*outputs, atol=1e-4, rtol=0)  # a norm undoes a scale only up to its epsilon
        assert_equals_twin(narrow, shallow, prunekit.Plan.of(narrow), x, tolerance=1e-3, twin_of=kept_twin)
        assert analysis.share("flops") == pytest.approx(torch_macs(narrow, x) / torch_macs(dense, x))
    except Exception as error:
        raise AssertionError(f"seed {seed}: {dense.nodes} of {dense.layers}") from error
    return levels.sum()


def test_random_graphs_without_some_branches_equal_their_twins():
    assert np.mean([check_branches(seed) for seed in (*range(10), 64)]) > 0.7


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 1000, 100))
def test_a_thousand_random_graphs_without_some_branches_equal_their_twins(first):
    assert np.mean([check_branches(seed) for seed in range(first, first + 100)]) > 0.7
