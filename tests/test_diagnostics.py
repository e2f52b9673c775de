import matplotlib
import pytest
import scipy.stats
import torch
from support import STUDENT, array, assert_close, matrices, spd, vectors

import torch_ellip as te
from torch_ellip import diagnostics


@pytest.mark.parametrize("known", [True, False])
def test_bound_is_reached_and_the_region_covers(known, dtype):
    center = spd(3, dtype=dtype)
    S = matrices(3000, 100, 3, dtype=dtype, center=center)
    fit = te.fit_wishart(S, *((10, STUDENT) if known else (None, te.StudentT())))
    assert 0.87 < diagnostics.confidence_region(fit, 0.9).contains(center).double().mean() < 0.93
    manifolds = te.manifolds.EllipticalWishartManifold(10, STUDENT), te.manifolds.PositiveDefinite()
    for metric, manifold in zip(("fisher", "affine"), manifolds):
        bound = diagnostics.cramer_rao_bound(fit, metric).mean()
        assert_close(manifold.dist2(center, fit.center).mean(), bound, 0.1)


@pytest.mark.parametrize(("p", "n"), [(1, 4), (3, 3), (3, 20), (8, 12), (4, 2)])
def test_outlier_p_values_are_uniform(p, n, dtype):
    S = matrices(24_000, p, n=n, dtype=dtype)
    values = diagnostics.outlier_p_values(S[:4000], te.fit_wishart(S[4000:], n, STUDENT))
    assert scipy.stats.kstest(array(values), "uniform").statistic < 0.035
    assert 0.004 < (values < 0.01).double().mean() < 0.017


def test_outliers_of_size_and_of_shape_are_found(dtype):
    S = matrices(200, 4, n=30, dtype=dtype)
    S[0], S[1], S[2] = S[0] * 1e4, S[1] * 1e-3, S[2].flip(0, 1)
    values = diagnostics.outlier_p_values(S, te.fit_wishart(S, 30, STUDENT))
    assert values[:3].max() < 1e-5 < values[3:].min()


def test_goodness_of_fit_has_its_size_and_power(dtype):
    S = matrices(100, 40, 2, dtype=dtype)
    right = diagnostics.goodness_of_fit(S, te.fit_wishart(S, 10, STUDENT), 39).p_value
    assert 0.03 <= (right <= 0.1).double().mean() <= 0.19
    wrong = diagnostics.goodness_of_fit(S[:20], te.fit_wishart(S[:20], 10), 39).p_value
    assert (wrong <= 0.025).all()


@pytest.mark.parametrize(
    ("count", "n", "family", "nu"),
    [(1, 10, te.Gaussian(), 1e12), (20, 10, STUDENT, 5.0), (40, None, te.StudentT(), 5.0)],
)
def test_change_test_has_its_size_and_power(count, n, family, nu, dtype):
    S = matrices(2, 1500, count, 3, dtype=dtype, nu=nu)
    assert 0.033 < (diagnostics.change_test(*S, n, family).p_value < 0.05).double().mean() < 0.07
    stretch = torch.tensor([1, 1, 4.0])
    changed = S[1, :50] * stretch * stretch[:, None]
    assert diagnostics.change_test(S[0, :50], changed, n, family).p_value.median() < 0.01


def test_a_fit_prints_as_a_short_summary():
    X = vectors(2, 30, 3)
    fits = te.fit_wishart(matrices(50, 3), None, te.StudentT()), te.fit_elliptical(X, te.Huber())
    for fit in (*fits, te.fit_compound_gaussian(X)):
        lines = repr(fit).splitlines()
        assert len(lines) <= 7 and max(map(len, lines)) < 90 and "converged" in lines[1]


@pytest.mark.host
def test_plots_draw_the_fit():
    matplotlib.use("Agg")
    from torch_ellip import plot

    S = matrices(50, 3)
    fit = te.fit_wishart(S, 10, STUDENT, keep_history=True)
    assert_close(plot.weights(fit).lines[0].get_ydata(), fit.weights, 1e-15)
    assert_close(plot.convergence(fit).lines[0].get_ydata(), fit.history, 1e-15)
    assert_close(*plot.quantiles(S, fit).lines[0].get_data(), 0.3)
    plot.plt.close("all")
