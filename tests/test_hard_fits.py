"""Fits and geometry far from the easy case: a right answer, or a quick and true refusal."""

import math

import mpmath
import pytest
import torch
from support import (
    F32,
    F64,
    STUDENT,
    assert_close,
    assert_same_scatter,
    double,
    gradcheck,
    spd,
    vectors,
)

import torch_ellip as te
from torch_ellip._geoopt import ManifoldParameter
from torch_ellip.linalg.functions import decomposed_function
from torch_ellip.linalg.spectra import Log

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


class Contaminated(te.DensityGenerator):
    def log_h(self, q, d):
        return torch.logaddexp(math.log(0.9) - q / 2, math.log(0.1) - d * math.log(3) - q / 18)


class Bounded(te.DensityGenerator):
    def log_h(self, q, d):
        return 2 * (1 - q / 100).clamp_min(0).log()


@pytest.mark.parametrize(("family", "n"), [(Contaminated(), 50), (Bounded(), 5)])
@pytest.mark.parametrize("method", METHODS)
def test_a_users_family_with_two_peaks_or_an_edge(family, n, method):
    center = spd(3)
    S = te.EllipticalWishart(n, center, family).sample((400,))
    assert_same_scatter(te.fit_wishart(S, n, family, method=method).center, center, 0.1)


@pytest.mark.parametrize(("count", "p"), [(4, 3), (5, 3), (8, 6)])
def test_the_compound_fit_exists_where_tylers_may_not(count, p, dtype):
    X = vectors(10, count, p, dtype=dtype)
    fit = te.fit_compound_gaussian(X)
    weights, centred = 1 / fit.textures.unsqueeze(-1), X - fit.location.unsqueeze(-2)
    assert_close((weights * X).sum(-2) / weights.sum(-2), fit.location, 1e-7)
    scatter = (weights * centred).mT @ centred.conj()
    assert_same_scatter(te.manifolds.UnitDeterminant().projx(scatter), fit.scatter, 1e-6)


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_conjugate_gradient_from_far_away(scale):
    target = scale * spd(2, dtype=F32)
    x = ManifoldParameter(torch.eye(2), te.manifolds.PositiveDefinite())
    optimizer = te.optim.RiemannianCG([x], max_iter=500)

    def closure():
        loss = x.logdet() + torch.linalg.solve(x, target).trace()
        loss.backward()
        return loss

    optimizer.step(closure)
    assert_same_scatter(x.detach(), target, 1e-4)


@pytest.mark.parametrize("kind", [F32, F64, torch.complex128])
def test_matrix_functions_of_channels_that_differ_by_1e8(kind):
    units = torch.tensor([1, 1e-8, 1, 1e-8], dtype=kind)
    x = spd(4, dtype=kind) * units * units[:, None]
    whitener, tol = double(te.linalg.invsqrtm(x)), 1e-4 if kind == F32 else 1e-6
    assert_close(whitener @ double(x) @ whitener, torch.eye(4), tol)
    assert_close(te.linalg.logm(x).trace().real, double(x).slogdet().logabsdet, tol)


@pytest.mark.parametrize(("kind", "condition"), [(F32, 1e6), (F64, 1e12)])
@pytest.mark.parametrize("tracked", [False, True])
def test_distance_between_ill_conditioned_points(kind, condition, tracked):
    x, y = (spd(5, dtype=kind, condition=condition).requires_grad_(tracked) for _ in range(2))
    with mpmath.workdps(60):
        values = mpmath.eig(
            mpmath.matrix(x.tolist()) ** -1 * mpmath.matrix(y.tolist()), right=False
        )
        expected = float(mpmath.norm([mpmath.log(value) for value in values]))
    assert_close(te.manifolds.PositiveDefinite().dist(x, y), expected, 1e-5)


def test_frechet_mean_of_distant_points(dtype):
    manifold, points = te.manifolds.PositiveDefinite(), spd(10, 4, 12, dtype=dtype, condition=1e6)
    whitener = te.linalg.invsqrtm(manifold.frechet_mean(points)).unsqueeze(1)
    assert te.linalg.logm(whitener @ points @ whitener).mean(1).abs().max() < 1e-6


def test_students_entropy_reaches_the_gaussians():
    laws = (
        te.EllipticalWishart(7, torch.eye(3, dtype=F64), f)
        for f in (te.StudentT(1e20), te.Gaussian())
    )
    assert_close(*(law.entropy() for law in laws), 1e-12)


@pytest.mark.parametrize(("kind", "condition"), [(F32, 1e5), (F64, 1e10)])
def test_gradient_of_a_distance_between_ill_conditioned_points(kind, condition):
    """The distance is symmetric, so its gradient is the same in either place."""
    x, y = (spd(8, 4, dtype=kind, condition=condition).requires_grad_() for _ in range(2))
    dist = te.manifolds.PositiveDefinite().dist
    first, second = (torch.autograd.grad(d.sum(), x)[0] for d in (dist(x, y), dist(y, x)))
    assert_close(first, second, 1e-4)
    wide = double(x)
    assert_close(first, torch.autograd.grad(dist(wide, double(y)).sum(), wide)[0], 1e-4)


def test_the_factored_matrix_function_has_the_right_gradient(dtype):
    def logarithm(root):
        return decomposed_function(root, Log(), is_root=True)[0]

    assert gradcheck(logarithm, torch.randn(2, 3, 3, dtype=dtype))


def test_function_transforms_keep_small_channels():
    units = torch.tensor([1, 1e-5, 1, 1e-5])
    x = spd(2, 4, dtype=F32) * units * units[:, None]
    assert_close(torch.vmap(te.linalg.logm)(x), te.linalg.logm(double(x)), 1e-5)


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


def test_transport_never_drops_an_imaginary_part():
    x, y, v = spd(3), spd(3), spd(3, dtype=torch.complex128)
    transp = te.manifolds.PositiveDefinite().transp
    assert_close(transp(x, y, v), transp(x.to(v.dtype), y.to(v.dtype), v), 1e-13)
