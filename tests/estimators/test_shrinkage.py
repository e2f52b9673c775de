import numpy as np
import pytest
import scipy.optimize
import torch
from support import (
    F32,
    F64,
    GAUSSIAN,
    STUDENT,
    array,
    assert_close,
    assert_same_scatter,
    gradcheck,
    matrices,
    spd,
    trace,
    vectors,
)

import torch_ellip as te
from torch_ellip.estimators.nonlinear import _falling

each_rule = pytest.mark.parametrize("rule", ["auto", "nonlinear"])
FAMILIES = te.Gaussian(), STUDENT, te.StudentT(), te.Huber(), te.Tyler()


def inverse_loss(found, truth):
    """The loss in a filter's signal-to-clutter ratio, averaged over directions; 1 is none."""
    factor = torch.linalg.cholesky(truth)
    relative = factor.mH @ torch.linalg.solve(found, factor)
    return (len(truth) * trace(relative @ relative) / trace(relative).square()).mean()


@each_rule
@pytest.mark.parametrize("n", [12, 16, 17, 40, 400])
@pytest.mark.parametrize("condition", [2, 1e4])
def test_the_inverse_is_near_that_of_the_best_amount(condition, n, rule, dtype):
    truth = spd(16, dtype=dtype, condition=condition)
    X = vectors(20, n, 16, dtype=dtype, scatter=truth)
    amounts = [1e-4, 1e-3, 0.01, 0.05, 0.2, 0.5, 0.9]
    found, *fixed = (
        inverse_loss(
            te.fit_elliptical(X, te.Tyler(), 0, shrinkage=x, on_failure="mask").scatter, truth
        )
        for x in [rule, *amounts]
    )
    assert found < 1.35 * min(x for x in fixed if x.isfinite())


@each_rule
@pytest.mark.parametrize("family", FAMILIES, ids=repr)
@pytest.mark.parametrize("location", ["joint", "mean", 0])
def test_no_channels_unit_matters(location, family, rule, dtype):
    X, units = vectors(2, 9, 12, dtype=dtype), torch.tensor([1e-13, 1e-5, 3] * 4, dtype=F64)
    plain, scaled = (te.fit_elliptical(x, family, location, shrinkage=rule) for x in (X, X * units))
    found = scaled.scaled_scatter() / units / units[:, None]
    assert_same_scatter(found, plain.scaled_scatter(), 1e-5)
    assert_close(scaled.location / units, plain.location, 1e-6)


@pytest.mark.parametrize(
    "fit",
    [
        lambda S: te.fit_wishart(S, 2, STUDENT, shrinkage="auto").center,
        lambda S: te.fit_center(S, shrinkage="auto").center,
        lambda S: te.nn.WishartPool(shrinkage="auto")(S),
    ],
)
def test_nor_for_matrices(fit, single):
    S, units = matrices(3, 8, n=2, dtype=single), torch.tensor([1e-13, 1e-5] * 4)
    units = units * units[:, None]
    assert_close(fit(S * units) / units, fit(S), 1e-3)


@each_rule
@pytest.mark.parametrize("family", [te.Huber(), te.Tyler(), "compound"], ids=repr)
def test_the_trace_is_kept_with_a_market_factor(family, rule):
    loadings = 1 + 0.3 * torch.randn(120, 1, dtype=F64)
    X = vectors(4, 30, 120, nu=GAUSSIAN, scatter=loadings @ loadings.T + torch.eye(120))
    fit = (
        te.fit_compound_gaussian(X, shrinkage=rule)
        if family == "compound"
        else te.fit_elliptical(X, family, shrinkage=rule)
    )
    assert abs(trace(fit.scaled_scatter()).mean() / X.var(1).sum(-1).mean() - 1) < 0.1


@each_rule
def test_outliers_stale_channels_and_weights_of_zero(rule):
    truth = spd(20, condition=30)
    X = vectors(10, 30, 20, nu=GAUSSIAN, scatter=truth)
    clean = te.fit_elliptical(X, te.Huber(), shrinkage=rule).scatter
    dirty = torch.cat([X, 1e9 * torch.randn(10, 2, 20)], 1)
    assert_close(te.fit_elliptical(dirty, te.Huber(), shrinkage=rule).scatter, clean, 0.35)
    weights = torch.arange(32).flip(0) < 30
    padded = te.fit_elliptical(dirty.roll(2, 1), te.Huber(), shrinkage=rule, sample_weight=weights)
    assert_close(padded.scatter, clean, 1e-6)
    X[:, 2:, 0], X[..., 1] = 0, 0
    found = te.fit_elliptical(X, te.Huber(), shrinkage=rule).scatter
    variances = found.diagonal(0, 1, 2)
    assert (variances[:, :2] > variances[:, 2:].median(1, True).values / 2).all()
    assert not found[:, :2, 2:].any()


@each_rule
def test_many_samples_give_the_plain_fit(rule, dtype):
    X = vectors(5000, 4, dtype=dtype)
    for family in FAMILIES:
        found, expected = (te.fit_elliptical(X, family, shrinkage=x) for x in (rule, 0))
        assert_same_scatter(found.scatter, expected.scatter, 0.02)


@each_rule
@pytest.mark.parametrize("n", [4, 12])
def test_gradients(n, rule, dtype):
    def fitted(X):
        return te.fit_elliptical(X, STUDENT, shrinkage=rule, tol=1e-13).scatter

    assert gradcheck(fitted, vectors(n, 6, dtype=dtype))


@each_rule
def test_a_bad_problem_is_named_or_masked(rule):
    X = vectors(3, 8, 10, dtype=F32)
    X[1, 2, 3] = torch.nan
    with pytest.raises(te.InputError, match=r'X\[1, 2\] holds NaN.*nan_policy="omit"'):
        te.fit_elliptical(X, te.Huber(), shrinkage=rule)
    fit = te.fit_elliptical(X.requires_grad_(), te.Huber(), shrinkage=rule, on_failure="mask")
    assert fit.converged.tolist() == [True, False, True] and fit.scatter.dtype == F32
    assert_close(fit.scatter[2], te.fit_elliptical(X[2], te.Huber(), shrinkage=rule).scatter, 1e-5)
    fit.scatter[fit.converged].sum().backward()
    assert X.grad.isfinite().all() and not X.grad[1].any()


@each_rule
@pytest.mark.parametrize("family", [te.Gaussian(), te.StudentT(), te.Tyler()], ids=repr)
def test_repeated_rows_count_as_weights(family, rule):
    X, counts = vectors(20, 40, scatter=spd(40, condition=100)), 1 + torch.arange(20) % 3
    weighted = te.fit_elliptical(X, family, shrinkage=rule, sample_weight=counts)
    repeated = te.fit_elliptical(X.repeat_interleave(counts, 0), family, shrinkage=rule)
    assert_close(repeated.scatter, weighted.scatter, 1e-5)
    near = te.fit_elliptical(
        torch.cat([X, X[:2] + 1e-3 * torch.randn(2, 40)]), family, shrinkage=rule
    )
    assert_close(
        near.scaled_scatter(), te.fit_elliptical(X, family, shrinkage=rule).scaled_scatter(), 0.5
    )


@pytest.mark.parametrize("family", [te.StudentT(4), te.StudentT()], ids=repr)
@pytest.mark.parametrize("p", [15, 100])
def test_holidays_do_not_collapse_a_law(p, family):
    X = vectors(100, p) + 0.02
    expected = te.fit_elliptical(X, family, shrinkage="auto").scatter
    found = te.fit_elliptical(torch.cat([X, 0 * X[:8]]), family, shrinkage="auto").scatter
    assert_close(found, expected, 0.15)


def test_the_monotone_fit_is_scipys():
    values = torch.randn(5, 30, dtype=F64)
    expected = [scipy.optimize.isotonic_regression(x, increasing=False).x for x in array(values)]
    assert_close(_falling(values), np.array(expected), 1e-12)


@pytest.mark.parametrize(("nu", "low", "high"), [(4.0, 3, 6), (GAUSSIAN, 40, np.inf)])
def test_tails_are_judged_on_held_out_distances(nu, low, high, dtype):
    fit = te.fit_elliptical(vectors(10, 36, 30, dtype=dtype, nu=nu), te.StudentT())
    assert low < fit.family.nu.median() < high


def test_problems_with_few_and_with_many_samples_share_a_batch():
    X, weights = vectors(2, 60, 5), torch.arange(60) < torch.tensor([[15], [60]])
    for rule in (0, "auto"):
        fit = te.fit_elliptical(X, te.StudentT(), shrinkage=rule, sample_weight=weights)
        for k, own in enumerate([X[0, :15], X[1]]):
            alone = te.fit_elliptical(own, te.StudentT(), shrinkage=rule)
            assert_close(fit.scatter[k], alone.scatter, 1e-5)
