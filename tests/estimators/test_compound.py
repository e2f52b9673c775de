import pytest
import torch
from support import (
    C128,
    F64,
    assert_close,
    assert_same_scatter,
    double,
    forms,
    spd,
    unit_determinant,
    vectors,
)

import torch_ellip as te

pytestmark = pytest.mark.usefixtures("both_paths")


def textured(textures, scatter):
    noise = torch.randn(*textures.shape, len(scatter), dtype=scatter.dtype)
    return noise * textures.sqrt()[..., None] @ torch.linalg.cholesky(scatter).mT


def gamma(shape, size):
    return torch.distributions.Gamma(*torch.tensor([shape, shape], dtype=F64)).sample(size)


@pytest.mark.parametrize(("method", "tol"), [("auto", 1e-7), ("cg", 1e-5), ("adam", 1e-3)])
@pytest.mark.parametrize("regularization", ["auto", 0.3])
def test_fit_is_stationary(method, tol, regularization, dtype):
    X = vectors(3, 40, 4, dtype=dtype)
    fit = te.fit_compound_gaussian(X, regularization, method=method)
    t = forms(X, fit.location, fit.scatter)
    assert_close(fit.textures, (t + fit.regularization[:, None]) / 4, tol)
    weights, centred = 1 / fit.textures[..., None], X - fit.location[:, None]
    assert ((weights * centred).sum(1) / weights.sum(1)).abs().max() < tol
    assert_same_scatter(unit_determinant((weights * centred).mT @ centred.conj()), fit.scatter, tol)
    assert not fit.collapsed.any()
    assert fit.distribution().log_prob(X).isfinite().all()


@pytest.mark.parametrize("repeats", [False, True])
def test_default_is_affine_equivariant(repeats, dtype):
    X, a = vectors(5, 30, 3, dtype=dtype), 1e-9 * torch.randn(3, 3, dtype=dtype)
    X = torch.cat([X, X, X[:, :4]], 1) if repeats else X
    fit, moved = te.fit_compound_gaussian(X), te.fit_compound_gaussian((X + 5) @ a.T)
    assert (fit.regularization > 1e-4).all()
    assert_close(moved.location, (fit.location + 5) @ a.T, 1e-7)
    assert_same_scatter(moved.scatter, unit_determinant(a @ fit.scatter @ a.mH), 1e-6)


@pytest.mark.parametrize("method", ["auto", "cg", "adam"])
def test_published_estimator_says_where_it_collapsed(method):
    X = textured(gamma(1.0, (12, 30)), spd(10, dtype=C128))
    fit = te.fit_compound_gaussian(X, 0, method=method)
    assert all(x.isfinite().all() for x in (fit.location, fit.scatter, fit.textures, fit.weights))
    nearest = (X - fit.location[:, None]).norm(dim=-1).amin(-1)
    assert torch.equal(fit.collapsed, nearest < 1e-4) and fit.collapsed.sum() >= 6


@pytest.mark.parametrize("count", [30, 300])
@pytest.mark.parametrize(
    ("textures", "bounds"),
    [
        (lambda size: gamma(0.1, size), (0.5, 0.85)),
        (lambda size: gamma(1.0, size), (0.9, 1.03)),
        (lambda size: 1 / gamma(1.5, size), (1.0, 1.03)),
        (lambda size: torch.ones(size, dtype=F64), (1.1, 1.03)),
    ],
    ids=["gamma 0.1", "gamma 1", "student 3", "constant"],
)
def test_errors_relative_to_tylers_joint_estimator(count, textures, bounds):
    scatter = unit_determinant(spd(10, dtype=C128))
    X = textured(textures((150, count)), scatter)
    ours, tyler = te.fit_compound_gaussian(X), te.fit_elliptical(X, te.Tyler())
    assert (ours.location.norm() / tyler.location.norm()) ** 2 <= bounds[0]
    assert ((ours.scatter - scatter).norm() / (tyler.scatter - scatter).norm()) ** 2 <= bounds[1]


@pytest.mark.parametrize("regularization", ["auto", 0])
def test_very_spiky_textures(regularization, dtype):
    textures = torch.ones(20, 60, dtype=F64)
    textures[:, :15] = torch.logspace(-20, -2, 15)
    X = textured(textures, spd(5, dtype=dtype)) + 1
    error = (te.fit_compound_gaussian(X, regularization).location - 1).abs().max()
    assert error < 1e-4 * (X.mean(1) - 1).abs().max()
    narrow = X.to(torch.complex64 if dtype.is_complex else torch.float32)
    fit = te.fit_compound_gaussian(narrow, regularization, on_failure="mask")
    assert fit.converged.any() and fit.scatter[fit.converged].isfinite().all()
    assert (double(fit.location[fit.converged]) - 1).abs().max() < 1e-4


def test_weights_repeat_and_shrinkage_fits_few_samples(dtype):
    X, counts = vectors(32, 3, dtype=dtype), torch.tensor([0, 3, 1, 2] * 8)
    expected = te.fit_compound_gaussian(X.repeat_interleave(counts, 0))
    for method, tol in (("auto", 1e-7), ("cg", 1e-5)):
        fit = te.fit_compound_gaussian(X, sample_weight=counts, method=method)
        assert_same_scatter(fit.scatter, expected.scatter, tol)
    few = te.fit_compound_gaussian(vectors(6, 12, dtype=dtype), shrinkage="auto")
    assert_close(torch.linalg.det(few.scatter), 1, 1e-10)


@pytest.mark.parametrize(("count", "p"), [(4, 3), (5, 3), (8, 6)])
def test_the_compound_fit_exists_where_tylers_may_not(count, p, dtype):
    X = vectors(10, count, p, dtype=dtype)
    fit = te.fit_compound_gaussian(X)
    weights, centred = 1 / fit.textures.unsqueeze(-1), X - fit.location.unsqueeze(-2)
    assert_close((weights * X).sum(-2) / weights.sum(-2), fit.location, 1e-7)
    scatter = (weights * centred).mT @ centred.conj()
    assert_same_scatter(te.manifolds.UnitDeterminant().projx(scatter), fit.scatter, 1e-6)


def test_tyler_for_matrices_and_a_compound_fit_about_a_known_location(dtype):
    X = vectors(30, 3, dtype=dtype) + 2
    expected = te.fit_elliptical(X, te.Tyler(), 2)
    S = (X - 2)[:, :, None] * (X - 2).conj()[:, None]
    assert_close(te.fit_wishart(S, 1, te.Tyler()).center, expected.scatter, 1e-7)
    fit = te.fit_compound_gaussian(X, location=2)
    assert_close(fit.scatter, expected.scatter, 1e-7)
    assert_close(fit.textures, 1 / expected.weights, 1e-7)
    assert (fit.location == 2).all() and not fit.collapsed
