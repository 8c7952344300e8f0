import itertools

import numpy as np
import pytest
import torch
from sklearn.linear_model import Lasso, lars_path

from prunekit.pruning.calibration.lasso_solver import SweepOperator, lasso_support, select
from prunekit.pruning.calibration.ridge_fit import RidgeFit
from prunekit.pruning.calibration.statistics import Moments
from tests.pruning.lasso.support import regression


def problem(seed, channels=12, taps=3, outputs=5, rows=600):
    generator = torch.Generator().manual_seed(seed)

    def randn(*shape):
        return torch.randn(*shape, generator=generator, dtype=torch.float64)

    x = (randn(rows, channels * taps) @ randn(channels * taps, channels * taps)).relu()
    weight = randn(channels * taps, outputs)
    return x, weight, x @ weight + randn(rows, outputs)


def contributions(x, weight, taps=3):
    return torch.stack([(a @ b).flatten() for a, b in zip(x.split(taps, 1), weight.split(taps), strict=True)], 1)


def chosen(regressions, count, refine, channels=12):
    return select(regressions, np.arange(1, channels + 1), np.ones(channels + 1, bool), count, refine=refine) - 1


def first_supports(z, y):
    """For each size, scikit-learn's support and a lambda inside the first stretch of the path that has it."""
    alphas, _, coefficients = lars_path(z.numpy(), y.numpy(), method="lasso")
    supports = {}
    for alpha, middle in zip(
        (alphas[1:] + alphas[:-1]) / 2, (coefficients[:, 1:] + coefficients[:, :-1]).T, strict=True
    ):
        support = np.flatnonzero(abs(middle) > 1e-12)
        supports.setdefault(len(support), (support, alpha))
    return supports


@pytest.mark.parametrize("seed", range(3))
def test_selection_is_scikit_learns_lasso(seed):
    x, weight, y = problem(seed)
    z = contributions(x, weight)
    for count in (1, 4, 7, 11):
        alpha = first_supports(z, y.flatten())[count][1]
        by_descent = Lasso(alpha, fit_intercept=False, tol=1e-12, max_iter=10**5).fit(z, y.flatten())
        assert chosen([regression(x, weight, y, 3)], count, False).tolist() == np.flatnonzero(by_descent.coef_).tolist()


def test_path_is_followed_where_coefficients_leave_it():
    departures = 0
    for seed in range(12):
        torch.manual_seed(seed)
        z = (torch.randn(40, 4) @ torch.randn(4, 14) + 0.3 * torch.randn(40, 14)).double()
        y = z @ torch.randn(14).double()
        departures += lars_path(z.numpy(), y.numpy(), method="lasso")[2].shape[1] > 15
        for count, (support, _) in first_supports(z, y).items():
            assert np.flatnonzero(lasso_support(z.T @ z, z.T @ y, count)).tolist() == support.tolist()
    assert departures > 3


def test_consumers_add_their_objectives():
    problems = [problem(0), problem(1, outputs=2)]
    z = torch.cat([contributions(x, weight) for x, weight, _ in problems])
    support, _ = first_supports(z, torch.cat([y.flatten() for *_, y in problems]))[6]
    assert chosen([regression(*each, taps=3) for each in problems], 6, False).tolist() == support.tolist()


def test_another_groups_channels_count_as_given():
    x, weight, y = problem(0)
    rest = y - x[:, 24:] @ weight[24:]
    support, _ = first_supports(contributions(x[:, :24], weight[:24]), rest.flatten())[4]
    kept = select([regression(x, weight, y, 3)], np.arange(1, 9), np.ones(13, bool), 4, refine=False)
    assert (kept - 1).tolist() == support.tolist()


@pytest.mark.parametrize("has_bias", [False, True])
def test_refit_is_lstsq(has_bias):
    x, weight, y = problem(0, rows=5000)
    alive = np.arange(13) % 2 == 0
    new, shift = RidgeFit(regression(x, weight, y, 3, has_bias), alive, follows_noise=False).result()
    kept = np.repeat(alive[1:], 3)
    design = torch.cat([x[:, kept], torch.full((len(x), 1), float(has_bias))], 1)
    expected = torch.linalg.lstsq(design, y, driver="gelsd").solution
    torch.testing.assert_close(torch.cat([new[kept], shift[None]]), expected, atol=1e-4, rtol=1e-4)
    assert not new[~kept].any()


@pytest.mark.parametrize("seed", range(3))
def test_swaps_lower_the_residual_and_come_near_the_best_subset(seed):
    x, weight, y = problem(seed, channels=8)

    def residual(channels):
        design = x.unflatten(1, (8, 3))[:, list(channels)].flatten(1)
        return float((y - design @ torch.linalg.lstsq(design, y).solution).square().sum())

    plain, refined = (residual(chosen([regression(x, weight, y, 3)], 4, refine, 8)) for refine in (False, True))
    assert refined <= plain * (1 + 1e-9)
    assert refined <= 1.05 * min(map(residual, itertools.combinations(range(8), 4)))


def test_sweep_stays_equal_to_a_fresh_solve():
    x, _, y = problem(0)
    gram, sides = x.T @ x, x.T @ y
    sweep, inside = SweepOperator(gram.clone(), sides.clone(), 12, 3), np.zeros(12, bool)
    for block in np.random.default_rng(0).integers(12, size=300):
        inside[block] ^= True
        sweep.move(block, into_fit=inside[block])
    columns = np.repeat(inside, 3)
    torch.testing.assert_close(sweep.sides[columns], torch.linalg.lstsq(x[:, columns], y).solution)
    first = 3 * np.flatnonzero(inside)[0]
    torch.testing.assert_close(sweep.diagonal[first // 3], -gram[columns][:, columns].inverse()[:3, :3])


def test_wide_statistics_keep_the_variance_of_values_near_1e4():
    x = 1e4 + torch.randn(2500, 700)
    x[5, 3] = torch.nan
    moments = Moments(700, 2, x.device)
    moments.add(x, x[:, :2])
    moments.finish()
    assert (moments.dtype, moments.rows, moments.left_out) == (torch.float32, 2499, 1)
    expected = x[x.isfinite().all(1)].double().T.cov(correction=0)
    mean = moments.x / 2499
    torch.testing.assert_close(moments.xx / 2499 - mean.outer(mean), expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(moments.xy / 2499 - mean.outer(mean[:2]), expected[:, :2], atol=1e-5, rtol=0)
