"""The parts of the method that are plain arithmetic, against brute force."""

import itertools

import numpy as np
import pytest
import torch

from prunekit.pruning.allocation import Options, allocate
from prunekit.pruning.calibration.elimination import Elimination, removal_order
from prunekit.pruning.calibration.readers import Activation
from prunekit.pruning.calibration.ridge_fit import FitRows, RidgeFit
from prunekit.utils.ranks import Ranks
from tests.pruning.lasso.support import regression


def refit_error(x, y, columns):
    with_bias = torch.cat([x[:, columns], torch.ones_like(x[:, :1])], 1)
    return float((with_bias @ torch.linalg.lstsq(with_bias, y).solution - y).square().sum())


def test_the_error_curve_is_that_of_a_brute_force_refit():
    """Two layers read units 1 to 8; the first also reads two units of another group."""
    layers, units = [], np.arange(1, 9)
    for count, taps in ((10, 3), (8, 1)):
        x = (
            torch.randn(4000, count * taps).double()
            @ (torch.eye(count * taps) + 0.2 * torch.randn(count * taps, count * taps)).double()
            + 1
        )
        weight = torch.randn(count * taps, 5).double()
        layers.append((x, x @ weight, regression(x, weight, x @ weight, taps, has_bias=True)))

    def error(gone):
        return sum(refit_error(x, y, ~np.isin(fit.units, units[gone])) for x, y, fit in layers)

    gone, expected = [], [0.0]
    for _ in range(7):
        gone.append(min((unit for unit in range(8) if unit not in gone), key=lambda unit: error([*gone, unit])))
        expected.append(error(gone))
    fits = [Elimination.of(fit, *fit.inverse(), fit.weight, units) for *_, fit in layers]
    order, errors = removal_order(fits, torch.zeros(8).double(), 7)
    assert order.tolist() == gone
    np.testing.assert_allclose(errors, expected, rtol=5e-3)


def test_units_that_go_in_blocks_keep_the_errors_of_a_brute_force_refit():
    """Of 300 units, 100 repeat another. Several blocks go, and never both of a pair."""
    x, weight = (
        torch.randn(20000, 200).double() @ (torch.eye(200) + 0.05 * torch.randn(200, 200)).double(),
        torch.randn(300, 6).double(),
    )
    x = torch.cat([x, x[:, :100]], 1)
    fit = regression(x, weight, x @ weight, has_bias=True)
    order, errors = removal_order([Elimination.of(fit, *fit.inverse(), fit.weight, fit.units)], torch.zeros(300), 250)
    assert sorted(order[:100] % 200) == list(range(100))
    for gone in (170, 250):
        assert errors[gone] == pytest.approx(
            refit_error(x, x @ weight, ~np.isin(np.arange(300), order[:gone])), rel=0.02
        )


COSTS = {
    "a chain of layers": lambda c: 3 * c[0] + 9 * c[0] * c[1] + 4 * c[1] * c[2] + c[2] * c[3] + 10 * c[3],
    "a staircase": lambda c: float(np.ceil(c / 24) @ [5, 3, 2, 4]),
}


@pytest.mark.parametrize("name", COSTS)
def test_allocation_is_as_good_as_exhaustive_search(name):
    cost, counts, steps = COSTS[name], np.full(4, 48), np.arange(48, 0, -8)
    every = [(blocks, cost(steps[list(blocks)]) / cost(counts)) for blocks in itertools.product(range(6), repeat=4)]
    ratios = []
    for seed, limit in itertools.product(range(8), (0.75, 0.5)):
        rng = np.random.default_rng(seed)
        losses = rng.lognormal(size=(4, 1)) * np.arange(6) ** rng.uniform(1, 2.5, (4, 1))
        options = {place: Options(steps, losses[place]) for place in range(4)}
        chosen = allocate(options, counts, lambda counts: cost(counts) / cost(np.full(4, 48)), limit)
        assert cost(chosen) <= limit * cost(counts)
        best = min(losses[range(4), blocks].sum() for blocks, share in every if share <= limit)
        ratios.append(losses[range(4), (48 - chosen) // 8].sum() / best)
    assert ratios == pytest.approx([1] * len(ratios))


def test_groups_that_save_only_together_go_together():
    options = {place: Options(np.arange(48, 0, -8), np.arange(6.0) ** 2) for place in range(3)}
    assert allocate(options, np.full(3, 48), lambda counts: max(counts[:2]) / 48, 0.5).tolist() == [24, 24, 48]


def test_the_ridge_vanishes_where_the_fit_is_exact_and_helps_where_rows_are_few():
    x, weight = torch.randn(600, 100).double().repeat(1, 2), torch.randn(200, 4).double()
    alive = np.arange(201) <= 100
    exact, _ = RidgeFit(regression(x, weight, x @ weight), alive).result()
    torch.testing.assert_close(exact[:100], weight[:100] + weight[100:], atol=1e-3, rtol=0)

    x = torch.randn(150, 200).double()  # the columns that go are noise to those that stay
    few = regression(x, weight, x @ weight)
    plain = torch.linalg.lstsq(x[:, :100], x @ weight).solution
    assert (RidgeFit(few, alive).result()[0] - weight)[:100].norm() < 0.3 * (plain - weight[:100]).norm()


def test_the_fit_past_a_relu_keeps_the_mean_that_least_squares_loses():
    x, weight, shortcuts = torch.randn(6000, 8), torch.randn(8, 3), 0.3 * torch.randn(6000, 3)
    y = x @ weight + 2 * torch.randn(6000, 3)
    activation = Activation("relu", (), {}, torch.tensor([1.0, -0.5, 2.0]), torch.tensor([-1.0, -0.5, 0.0]))
    fit, wanted = RidgeFit(regression(x, weight, y, has_bias=True), np.ones(9, bool)), activation(y + shortcuts)

    def errors():
        weight, shift = (tensor.float() for tensor in fit.result())
        return wanted - activation(x @ weight + shift + shortcuts)

    before = errors()
    fit.match_activations(lambda: map(FitRows, *(t.split(1000) for t in (x, y, shortcuts))), activation, Ranks())
    assert (before.mean(0) > 0.1 * wanted.mean(0)).all()
    assert (errors().mean(0).abs() < 0.5 * before.mean(0)).all()
    assert (errors().square().mean(0) < before.square().mean(0)).all()
