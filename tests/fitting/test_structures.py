import pytest
import torch
from benchmarks.structured import PARAMETERS, descended
from support import (
    F64,
    STUDENT,
    assert_close,
    assert_same_scatter,
    gradcheck,
    spd,
    trace,
    unit_determinant,
    vectors,
)

import torch_ellip as te
import torch_ellip.sklearn
from torch_ellip.structures import Factor, Kronecker, LowRank, Persymmetric, Toeplitz

STRUCTURES = Toeplitz(), Persymmetric(), Kronecker(2, 3), LowRank(2), Factor(1)
each = pytest.mark.parametrize("structure", STRUCTURES, ids=repr)


def truth(structure, dtype, p=6):
    return PARAMETERS[type(structure)](structure, p, dtype)[1]().detach()


@each
@pytest.mark.parametrize("family", [te.Gaussian(), STUDENT, te.Tyler()], ids=repr)
def test_the_fit_is_that_of_conjugate_gradient(family, structure, dtype):
    X = vectors(40, 6, dtype=dtype, scatter=truth(structure, dtype))
    fit = te.fit_elliptical(X, family, 0, structure=structure)
    expected = descended(X, family, structure)
    assert_same_scatter(
        fit.scatter, expected if family.fixes_scale else unit_determinant(expected), 2e-4
    )


@each
@pytest.mark.parametrize("family", [te.Gaussian(), te.StudentT(), te.Huber(), te.Tyler()], ids=repr)
def test_fewer_samples_than_channels(family, structure, dtype):
    structure = Kronecker(4, 5) if isinstance(structure, Kronecker) else structure
    scatter = truth(structure, dtype, 20)
    X = vectors(4, 18, 20, dtype=dtype, scatter=scatter, nu=1e12) + 1
    found = te.fit_elliptical(X, family, structure=structure).scaled_scatter()
    assert_close(
        found / trace(found)[:, None, None], (scatter / trace(scatter)).expand_as(found), 0.9
    )
    # The result has the structure: it is its own fit.
    again = te.fit_wishart(found[:, None] * 100, 100, structure=structure).center
    assert_same_scatter(again, found, 1e-5)


@each
def test_matrices_are_fitted_as_their_vectors(structure, dtype):
    X = vectors(3, 30, 6, dtype=dtype)
    S = X[..., None] * X.conj()[..., None, :]
    for family in (STUDENT, te.Tyler()):
        found = te.fit_wishart(S, 1, family, structure=structure).center
        assert_close(found, te.fit_elliptical(X, family, 0, structure=structure).scatter, 1e-6)


@each
@pytest.mark.parametrize("n", [5, 20])
def test_gradients(n, structure, dtype):
    def fitted(X):
        return te.fit_elliptical(X, STUDENT, 0, structure=structure, tol=1e-12).scatter

    assert gradcheck(fitted, vectors(n, 6, dtype=dtype, scatter=truth(structure, dtype)), atol=1e-5)


@each
def test_units_shrinkage_and_a_start(structure, single):
    X = vectors(3, 30, 6, dtype=single, scatter=truth(structure, torch.promote_types(single, F64)))
    for amount in (0, 0.1, "auto"):
        fit = te.fit_elliptical(X, te.Huber(), structure=structure, shrinkage=amount)
        options = {"structure": structure, "shrinkage": amount, "init": 1e-26 * spd(6)}
        assert_close(
            te.fit_elliptical(1e-13 * X, te.Huber(), **options).scatter / 1e-26, fit.scatter, 1e-3
        )


def test_a_factor_model_ignores_each_channels_unit(dtype):
    X = vectors(60, 6, dtype=dtype, scatter=truth(Factor(2), dtype))
    units = torch.tensor([1e-13, 1e-5, 1e3] * 2, dtype=F64)
    plain, scaled = (te.fit_elliptical(x, STUDENT, structure=Factor()) for x in (X, X * units))
    assert_close(scaled.scatter / units / units[:, None], plain.scatter, 1e-6)


@pytest.mark.parametrize("kind", [LowRank, Factor])
@pytest.mark.parametrize("n", [24, 300])
def test_the_rank_is_chosen_for_each_problem(n, kind, dtype):
    ranks = torch.tensor([0, 1, 3]).repeat(4)
    loadings = torch.randn(12, 30, 3, dtype=dtype) * (torch.arange(3) < ranks[:, None, None])
    noise = torch.diag(1 + 3 * torch.rand(30) * (kind is Factor))
    X = vectors(12, n, 30, dtype=dtype, scatter=2 * loadings @ loadings.mH + noise)
    fit = te.fit_elliptical(X, te.Tyler(), structure=kind())
    assert (fit.rank == ranks).sum() >= 10


@pytest.mark.parametrize("kind", [LowRank, Factor])
def test_a_rank_that_would_collapse_keeps_held_out_weights(kind, dtype):
    X = vectors(5, 8, 30, dtype=dtype, scatter=torch.eye(30, dtype=dtype))
    fit = te.fit_elliptical(X, te.Tyler(), 0, structure=kind(3))
    assert torch.linalg.cond(fit.scatter).median() < 1e3


def test_an_image_and_the_scikit_learn_estimators():
    image, toeplitz = vectors(7, 7, 4), {"structure": Toeplitz()}
    expected = te.fit_elliptical(image.view(-1, 4), te.Huber(), **toeplitz).scatter
    assert_close(te.fit_windows(image, 7, te.Huber(), **toeplitz).scatter[3, 3], expected, 1e-7)
    assert_close(
        te.sklearn.EllipticalCovariance(**toeplitz).fit(image.view(-1, 4)).covariance_,
        expected,
        1e-7,
    )
    assert_close(
        te.sklearn.Covariances(**toeplitz).transform(image.view(1, -1, 4).mT)[0], expected, 1e-7
    )


def test_refusals():
    X = vectors(30, 6)
    with pytest.raises(te.ConvergenceError, match="max_iter"):
        te.fit_elliptical(X, te.Tyler(), structure=Toeplitz(), max_iter=2)
    for options, message in [
        ({"structure": Kronecker(2, 2)}, "needs 4 channels"),
        ({"structure": LowRank(6)}, "rank below"),
        ({"structure": Toeplitz}, "an instance"),
        ({"structure": Toeplitz(), "method": "cg"}, 'method="auto"'),
        ({"structure": Toeplitz(), "shrinkage": "nonlinear"}, "no structure"),
    ]:
        with pytest.raises(te.InputError, match=message):
            te.fit_elliptical(X, **options)
    with pytest.raises(te.InputError, match="too few samples"):
        te.fit_elliptical(X[:2], location=0, structure=Persymmetric())
