import numpy as np
import pytest
import scipy.stats
import torch
from support import (
    GAUSSIAN,
    STUDENT,
    array,
    assert_close,
    forms,
    matrices,
    spd,
    textured_matrices,
    vectors,
    with_harm,
)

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


def test_a_fit_prints_as_a_short_summary():
    X = vectors(2, 30, 3)
    fits = te.fit_wishart(matrices(50, 3), None, te.StudentT()), te.fit_elliptical(X, te.Huber())
    for fit in (*fits, te.fit_compound_gaussian(X)):
        lines = repr(fit).splitlines()
        assert len(lines) <= 7 and max(map(len, lines)) < 90 and "converged" in lines[1]


@pytest.mark.parametrize(
    ("law", "fit"),
    [
        ("Wishart", lambda S, n: te.fit_wishart(S, n)),
        ("Student", lambda S, n: te.fit_wishart(S, None, te.StudentT())),
        *((law, lambda S, n: te.fit_center(S)) for law in ("Wishart", "Student", "K")),
    ],
)
@pytest.mark.parametrize(
    ("sets", "count", "p", "n"), [(100, 20, 3, 10), (30, 20, 16, 20), (4, 50, 64, 100)]
)
def test_outlier_p_values_hold_their_level_on_new_matrices(sets, count, p, n, law, fit):
    S = textured_matrices((sets, count + 150), p, n, torch.float64, law)
    fitted, new = fit(S[:, :count], n), S[:, count:]
    assert 0.01 < (diagnostics.outlier_p_values(new, fitted) < 0.05).double().mean() < 0.075
    for harm in ("loud", "quiet", "source", "dead"):
        assert diagnostics.outlier_p_values(with_harm(new[:, :5], harm, 1.0), fitted).max() < 0.01


def test_outliers_among_the_fitted_matrices_do_not_hide(dtype):
    S = matrices(100, 6, n=30, dtype=dtype, nu=20.0)
    for k, harm in enumerate(("loud", "quiet", "source", "dead")):
        S[5 * k :] = with_harm(S[5 * k :], harm, 5 / (100 - 5 * k), 30.0)
    values = diagnostics.outlier_p_values(S, te.fit_center(S))
    assert values[:20].max() < 1e-3 < values[20:].min()


@pytest.mark.parametrize("family", [te.Gaussian(), STUDENT, te.Tyler()], ids=repr)
def test_vector_fits_have_a_bound_distances_and_p_values(family, dtype):
    M, truth = te.manifolds.UnitDeterminant(), torch.eye(3, dtype=dtype)
    X = vectors(400, 250, 3, dtype=dtype, nu=5.0 if family is STUDENT else GAUSSIAN, scatter=truth)
    fit = te.fit_elliptical(X[:, :200], family)
    bound = diagnostics.cramer_rao_bound(fit, "affine")
    assert_close(M.dist2(fit.scatter, truth).mean(), bound[0], 0.12)
    scatter = fit.scaled_scatter(np.ones(200))
    assert_close(fit.mahalanobis(X[:, 200:]), forms(X[:, 200:], fit.location, scatter), 1e-9)
    assert 0.04 < (diagnostics.outlier_p_values(X[:, 200:], fit) < 0.05).double().mean() < 0.06


@pytest.mark.host
def test_diagnostics_of_one_problem_ignore_its_neighbours():
    S, odd = matrices(3, 50, 3, n=20), 20 * spd(1, 3, condition=1e3)
    S[2, 0] = torch.nan
    fit = te.fit_wishart(S, torch.tensor([20, 2, 20.0]), STUDENT, on_failure="mask")
    alone = te.fit_wishart(S[0], 20, STUDENT)
    for read in (
        lambda fit: diagnostics.outlier_p_values(odd, fit),
        lambda fit: diagnostics.confidence_region(fit).statistic(odd[0]),
    ):
        assert_close(read(fit)[0], read(alone), 1e-6)
        assert read(fit)[1].isfinite().all() and read(fit)[2].isnan().all()
    with pytest.raises(te.InputError, match=r"fit\[1\] failed, or has n"):
        diagnostics.goodness_of_fit(S, fit)
    with pytest.raises(te.InputError, match=r"S\[0\].*not a Hermitian positive"):
        diagnostics.outlier_p_values(-odd, alone)


@pytest.mark.parametrize("shrinkage", [1e-4, 0.1, "auto"])
@pytest.mark.parametrize("is_singular", [False, True])
def test_outliers_about_a_shrunk_centre(shrinkage, is_singular, dtype):
    x = vectors(10, 500, 100, 6, dtype=dtype, nu=GAUSSIAN).mT
    x = x - x.mean(-2, keepdim=True) * is_singular
    x[:, -1, 2] *= 8
    S = x @ x.mH
    found = diagnostics.outlier_p_values(S[:, 100:], te.fit_center(S[:, :100], shrinkage=shrinkage))
    assert (found[:, :-1] < 0.01).double().mean() < 0.015 and found[:, -1].max() < 1e-3
    with pytest.raises(te.InputError, match="fit_center"):
        diagnostics.outlier_p_values(S, te.fit_wishart(S, 100, shrinkage=0.1))


@pytest.mark.parametrize("nu", [5.0, GAUSSIAN])
def test_a_compound_fits_p_values_allow_for_its_textures(nu, dtype):
    X = vectors(10, 2100, 8, dtype=dtype, nu=nu)
    found = diagnostics.outlier_p_values(X[:, 100:], te.fit_compound_gaussian(X[:, :100]))
    assert 0.003 < (found < 0.01).double().mean() < 0.02
