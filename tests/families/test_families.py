import math

import mpmath
import pytest
import scipy.stats
import torch
from support import F64, CustomStudent, array, assert_close, field, sym, trace

import torch_ellip as te

FAMILIES = [
    te.Gaussian(),
    te.StudentT(7),
    te.BetaPrime(0.5, 3.5),
    te.Kotz(5, 1, 0.55),
    te.Kotz(1, 0.5, 0.5),
    te.Kotz(2, 2, 0.3),
    te.Weibull(0.7, 1.0),
    te.GeneralizedGaussian(1.5, 0.2),
]


def number(value):
    return torch.tensor(value, dtype=F64)


def from_log_h(family):
    class Opaque(te.DensityGenerator):
        def log_h(self, q, d):
            return family.log_h(q, d)

    return Opaque()


@pytest.mark.parametrize("family", FAMILIES, ids=repr)
@pytest.mark.parametrize("d", [1.0, 15.0, 1600.0, 100_000.0])
def test_log_h_alone_gives_the_closed_forms(family, d):
    d, opaque = number(d), from_log_h(family)
    q = d * number([0.3, 1.0, 4.0])
    assert_close(opaque.weight(q, d), family.weight(q, d), 1e-12)
    exact, found = family.law(d), opaque.law(d)
    assert abs(found.log_normalizer() - exact.log_normalizer()) < 1e-9 + 1e-13 * d
    assert_close(found.fisher(), exact.fisher(), 1e-7)
    assert_close(found.moment(1), exact.moment(1), 1e-7)
    assert_close(found.mean_log(), exact.mean_log(), 1e-8)
    assert_close(found.mean_log_h(), exact.mean_log_h(), 1e-8)


@pytest.mark.parametrize("family", FAMILIES, ids=repr)
def test_normalizer_matches_mpmath(family):
    def integrand(q):
        return math.exp(family.log_h(number(float(q)), number(6.0))) * q**2

    expected = mpmath.log(mpmath.quad(integrand, [0, 1, 10, 100, 1000, mpmath.inf]))
    assert abs(family.law(number(6.0)).log_normalizer() - float(expected)) < 1e-9


@pytest.mark.parametrize("d", [3, 100_000])
@pytest.mark.parametrize("family", [te.StudentT(2.5), CustomStudent(2.5)], ids=["exact", "custom"])
def test_student_radii_follow_fishers_f(family, d):
    law, reference = family.law(number(float(d))), scipy.stats.f(d, 2.5, scale=d)
    draws = law.rsample(torch.Size([20_000]))
    assert scipy.stats.kstest(array(draws), reference.cdf).pvalue > 0.01
    assert_close(law.survival(draws[:50]), reference.sf(array(draws[:50])), 1e-5)


def test_kotz_radii_follow_a_gamma_law():
    draws = te.Kotz(5, 2, 0.3).law(number(12.0)).rsample(torch.Size([20_000]))
    assert scipy.stats.kstest(array(0.3 * draws**2), scipy.stats.gamma(5).cdf).pvalue > 0.01


@pytest.mark.parametrize("family", FAMILIES[:5], ids=repr)
def test_fisher_metric_is_the_variance_of_the_score(family, dtype):
    n, identity, c = 5, torch.eye(3, dtype=dtype), field(dtype)
    S = te.EllipticalWishart(n, identity, family).sample((200_000,))
    weights = family.weight(c * trace(S), number(c * n * 3.0))
    manifold = te.manifolds.EllipticalWishartManifold(n, family)
    for direction in (identity, sym(torch.randn(3, 3, dtype=dtype))):
        score = c / 2 * (weights * trace(S @ direction) - n * trace(direction))
        assert_close(score.var(), manifold.inner(identity, direction), 0.02)


@pytest.mark.parametrize(
    ("kotz", "alpha", "beta"),
    [((1, 0.5, 0.5), 2.353, -0.368), ((5, 1, 0.55), 2.657, 0.392), ((2, 2, 0.3), 2.873, 0.931)],
)
def test_kotz_coefficients_are_the_corrected_ones(kotz, alpha, beta):
    manifold = te.manifolds.EllipticalWishartManifold(5, te.Kotz(*kotz))
    assert manifold.coefficients(torch.eye(3)) == pytest.approx((alpha, beta), abs=1e-3)


def test_metric_stays_positive_where_alpha_and_beta_cancel():
    manifold, identity = te.manifolds.EllipticalWishartManifold(1000, te.StudentT(5)), torch.eye(64)
    assert_close(manifold.inner(identity, identity), 64 * 500 * 5 / 64_007, 1e-5)


def test_a_generator_with_no_finite_integral_is_refused():
    with pytest.raises(te.InputError, match="no finite integral"):
        CustomStudent(-1.0).replace(log_h=lambda q, d: -q.log1p()).law(number(4.0)).fisher()


@pytest.mark.parametrize(
    "build",
    [
        lambda: te.StudentT(0),
        lambda: te.StudentT(math.nan),
        lambda: te.StudentT(torch.tensor([3.0, -1.0])),
        lambda: te.Kotz(1, 0, 1),
        lambda: te.Weibull(1, -1),
        lambda: te.Huber(1.0),
        lambda: te.Maronna(1, 2),
        lambda: te.EllipticalWishart(3, torch.eye(2), te.Kotz(-2, 1, 1)),
    ],
)
def test_parameters_out_of_range_are_refused(build):
    with pytest.raises(te.InputError, match="must"):
        build()
