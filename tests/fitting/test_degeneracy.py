"""Fits near and past the edge of existence: a right answer, or a quick and true refusal."""

import pytest
import torch
from support import F64, STUDENT, assert_same_scatter, vectors

import torch_ellip as te

pytestmark = pytest.mark.usefixtures("both_paths")


METHODS = ["auto", "cg", "adam"]


@pytest.mark.parametrize("family", [te.Huber(), te.StudentT(0.5), te.StudentT()], ids=str)
@pytest.mark.parametrize("location", [0, "joint"])
def test_a_collapse_onto_repeated_samples_is_flagged_early(family, location, dtype):
    X = vectors(20, 50, 3, dtype=dtype)
    X[:, :30] = 0
    fit = te.fit_elliptical(X, family, location, on_failure="mask")
    assert (fit.status == te.Status.DEGENERATE).all() and fit.iterations.max() < 500


def test_weights_that_have_no_solution():
    def weight(t):
        return 1 / (1 + t)

    with pytest.raises(te.InputError, match="degenerates"):
        te.fit_elliptical(vectors(50, 3), te.Maronna(weight, weight))


def test_an_estimated_nu_stays_where_the_likelihood_has_a_maximum():
    assert te.fit_elliptical(vectors(50, 10, 3, nu=1.0), te.StudentT()).family.nu.min() > 3 / 9


@pytest.mark.parametrize("size", [1e6, 1e36])
@pytest.mark.parametrize("method", METHODS)
def test_an_outliers_size_does_not_matter(size, method, dtype):
    X = vectors(60, 4, dtype=dtype)
    mild, wild = (torch.cat([X[:1] * factor, X[1:]]) for factor in (1e5, size))
    fit = te.fit_elliptical(wild, STUDENT, method=method)
    assert_same_scatter(fit.scatter, te.fit_elliptical(mild, STUDENT).scatter, 1e-3)
    assert fit.iterations < 200
    found, expected = (te.fit_compound_gaussian(x, 1.0).scatter for x in (wild, mild))
    assert_same_scatter(found, expected, 1e-3)


@pytest.mark.parametrize("family", [te.Gaussian(), STUDENT], ids=str)
@pytest.mark.parametrize("location", ["joint", "mean"])
def test_a_channel_stuck_at_any_value_is_dead(family, location, dtype):
    X = vectors(199, 4, dtype=dtype)
    X[:, 2] = 3.7
    with pytest.raises(te.InputError, match="rank 3 of 4"):
        te.fit_elliptical(X, family, location)


@pytest.mark.parametrize("family", [STUDENT, te.Tyler(), te.Huber()], ids=str)
@pytest.mark.parametrize("location", [0, "joint"])
def test_a_fill_value_in_one_channel_is_no_collapse(family, location):
    """The estimate shrinks by 1e72 from its start, and then stops."""
    X = vectors(100, 4)
    mild, wild = X.clone(), X.clone()
    mild[3, 1], wild[3, 1] = 1e9, 9.97e36
    found, expected = (te.fit_elliptical(x, family, location) for x in (wild, mild))
    assert_same_scatter(found.scatter, expected.scatter, 1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_a_sample_that_is_zero_in_the_only_large_channel(method):
    X, units = vectors(40, 4), torch.tensor([1e9, 1, 1, 1], dtype=F64)
    X[0, 0] = 0
    family = te.Tyler() if method == "auto" else STUDENT
    found, expected = (te.fit_elliptical(x, family, 0, method=method) for x in (X * units, X))
    restored = found.scaled_scatter() / units / units[:, None]
    assert_same_scatter(restored, expected.scaled_scatter(), 1e-3)


def test_slow_collapses_end_after_a_fair_try(dtype):
    X = vectors(10, 49, 3, dtype=dtype)
    X[:, :34, 2] = 0
    fit = te.fit_elliptical(X, te.Tyler(), 0, on_failure="mask")
    assert (fit.status == te.Status.DEGENERATE).all() and fit.iterations.max() < 500


@pytest.mark.parametrize(
    "fit",
    [
        lambda X: te.fit_elliptical(X, te.Tyler(), 0),
        lambda X: te.fit_elliptical(X.float(), te.Tyler()),
        te.fit_compound_gaussian,
        *(lambda X, m=m: te.fit_elliptical(X, te.StudentT(1), method=m) for m in METHODS),
    ],
)
def test_a_subspace_along_the_axes_is_refused(fit):
    X = vectors(200, 4)
    X[:170, 2:] = 0
    with pytest.raises(te.InputError, match="degenerates"):
        fit(X)
