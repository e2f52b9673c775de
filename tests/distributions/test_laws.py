import math

import mpmath
import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch
from support import (
    C128,
    F64,
    STUDENT,
    CustomStudent,
    array,
    assert_close,
    embed,
    field,
    gradcheck,
    matrices,
    spd,
    sym,
    trace,
)
from torch.distributions import MultivariateNormal, Wishart, kl_divergence

import torch_ellip as te

pytestmark = pytest.mark.usefixtures("both_paths")

FAMILIES = [te.Gaussian(), te.StudentT(12), te.Kotz(5, 1, 0.55), CustomStudent(12.0)]


def test_gaussian_family_is_torchs_wishart():
    center, n = spd(2, 4), torch.tensor([6.5, 9.0], dtype=F64)
    ours, theirs = te.EllipticalWishart(n, center), Wishart(n, center)
    S = matrices(5, 2, 4)
    assert_close(ours.log_prob(S), theirs.log_prob(S), 1e-12)
    for name in ("mean", "variance", "mode"):
        assert_close(getattr(ours, name), getattr(theirs, name), 1e-12)
    assert_close(ours.entropy(), theirs.entropy(), 1e-12)


def test_complex_wishart_has_goodmans_density():
    center, S, n = spd(3, dtype=C128), matrices(4, 3, dtype=C128), 5
    constant = 3 * math.log(math.pi) + sum(math.lgamma(n - i) for i in range(3))
    expected = (n - 3) * S.logdet().real - n * center.logdet().real - constant
    expected = expected - trace(torch.linalg.solve(center, S))
    assert_close(te.EllipticalWishart(n, center).log_prob(S), expected, 1e-12)


@pytest.mark.parametrize("family", FAMILIES[1:], ids=repr)
def test_density_integrates_to_one(family, dtype):
    center = spd(2, dtype=dtype)
    proposal = te.EllipticalWishart(4.5, center, te.StudentT(4))
    S = proposal.sample((100_000,))
    for law in (te.EllipticalWishart(4.5, center, family), te.EllipticalWishart(4.5, center)):
        assert_close((law.log_prob(S) - proposal.log_prob(S)).exp().mean(), 1, 0.015)


@pytest.mark.parametrize("family", FAMILIES, ids=repr)
def test_moments_and_entropy_match_the_draws(family, dtype):
    law = te.EllipticalWishart(3.6, spd(3, dtype=dtype), family)
    S = law.sample((100_000,))
    assert_close(S.mean(0), law.mean, 0.01)
    assert_close(S.var(0), law.variance, 0.04)
    assert abs(law.log_prob(S).mean() + law.entropy()) < 0.04


@pytest.mark.parametrize("family", FAMILIES, ids=repr)
def test_density_is_flat_at_the_mode(family, dtype):
    law = te.EllipticalWishart(9, spd(3, dtype=dtype), family)
    mode = law.mode.clone().requires_grad_()
    law.log_prob(mode).backward()
    assert (sym(mode.grad) @ mode).abs().max() < 1e-5


def test_draws_match_sums_of_outer_products(dtype):
    center = spd(3, dtype=dtype)
    ours = te.EllipticalWishart(6, center, STUDENT).sample((20_000,))
    direct = matrices(20_000, 3, n=6, dtype=dtype, center=center)
    for statistic in (trace, lambda S: S.logdet().real, lambda S: S[:, 0, 2].real):
        assert scipy.stats.ks_2samp(array(statistic(ours)), array(statistic(direct))).pvalue > 1e-3


def test_moments_that_do_not_exist_say_so():
    center = spd(2)
    assert te.EllipticalWishart(4, center, te.StudentT(2)).mean.isnan().all()
    assert te.EllipticalWishart(4, center, te.StudentT(3)).variance.isinf().all()
    assert te.EllipticalWishart(2.5, center).mode.isnan().all()


def test_nearly_singular_draws_are_finite_and_never_redrawn():
    S = te.EllipticalWishart(3.1, torch.eye(4)).sample((20_000,))
    assert S.isfinite().all()
    assert scipy.stats.kstest(array(S[:, 3, 3]), scipy.stats.chi2(3.1).cdf).pvalue > 0.01
    exact = te.EllipticalWishart(3.1, torch.eye(4, dtype=F64)).sample((20_000,))
    shares = [(torch.linalg.eigvalsh(x.double())[:, 0] < 1e-4).double().mean() for x in (S, exact)]
    assert shares[1] > 0.5 and abs(shares[0] - shares[1]) < 0.02


def test_rsample_has_the_gradient_of_the_mean(dtype):
    n, nu = (torch.tensor(value, dtype=F64, requires_grad=True) for value in (6.0, 9.0))
    center = spd(2, dtype=dtype).requires_grad_()
    law = te.EllipticalWishart(n, center, te.StudentT(nu))
    sampled = torch.autograd.grad(trace(law.rsample((100_000,))).mean(), (n, nu, center))
    for found, exact in zip(sampled, torch.autograd.grad(trace(law.mean), (n, nu, center))):
        assert_close(found, exact, 0.05)


def test_log_prob_gradients(dtype):
    def log_prob(n, nu, center, S):
        return te.EllipticalWishart(n, sym(center), te.StudentT(nu)).log_prob(sym(S))

    n, nu = torch.tensor([6.0, 4.0], dtype=F64)
    assert gradcheck(log_prob, n, nu, spd(3, dtype=dtype), matrices(4, 3, dtype=dtype))


def test_shapes_broadcast_and_expand(single):
    center, location = spd(2, 3, dtype=single), torch.zeros(3, dtype=single)
    family = te.StudentT(torch.tensor([[5.0], [9.0]]))
    for law, event in [
        (te.EllipticalWishart(5, center, family), (3, 3)),
        (te.Elliptical(location, center, family), (3,)),
        (te.CompoundGaussian(location, center, torch.ones(2, 1, 6)), (6, 3)),
    ]:
        law = law.expand((4, 2, 2))
        draws = law.sample((5,))
        assert draws.shape == (5, 4, 2, 2, *event) and draws.dtype == single
        assert law.log_prob(draws).shape == (5, 4, 2, 2)
        assert law.log_prob(draws).dtype == torch.float32
        assert law.support.check(draws).all()
        assert law.mean.shape == law.variance.shape == draws.shape[1:]
        assert law.entropy().shape == (4, 2, 2)
        assert law.sample((0,)).shape == (0, *draws.shape[1:])


def test_elliptical_matches_scipy():
    location, scatter, X = torch.randn(3, dtype=F64), spd(3), torch.randn(9, 3, dtype=F64)
    ours = te.Elliptical(location, scatter, STUDENT)
    theirs = scipy.stats.multivariate_t(array(location), array(scatter), 5)
    assert_close(ours.log_prob(X), theirs.logpdf(array(X)), 1e-12)
    assert_close(ours.entropy(), theirs.entropy(), 1e-12)


def test_complex_elliptical_is_its_real_embedding():
    scatter, X = spd(3, dtype=C128), torch.randn(9, 3, dtype=C128)
    theirs = scipy.stats.multivariate_t(np.zeros(6), array(embed(scatter)) / 2, 5)
    ours = te.Elliptical(torch.zeros(3, dtype=C128), scatter, STUDENT)
    assert_close(ours.log_prob(X), theirs.logpdf(array(torch.cat([X.real, X.imag], -1))), 1e-12)


@pytest.mark.parametrize("family", FAMILIES, ids=repr)
def test_elliptical_draws_have_the_stated_moments(family, dtype):
    law = te.Elliptical(torch.randn(3, dtype=dtype), spd(3, dtype=dtype), family)
    X = law.sample((100_000,))
    assert (X.mean(0) - law.mean).abs().max() < 0.02
    assert_close(X.T.cov(), law.scatter * law.variance[0] / law.scatter[0, 0], 0.02)
    assert abs(law.log_prob(X).mean() + law.entropy()) < 0.03


def compound(dtype):
    textures = torch.rand(4, dtype=F64) + 0.5
    return te.CompoundGaussian(torch.randn(3, dtype=dtype), spd(3, dtype=dtype), textures)


def as_normal(law):
    location, scatter = law.location, law.scatter
    if field(scatter) == 2:
        location, scatter = torch.cat([location.real, location.imag]), embed(scatter) / 2
    return MultivariateNormal(location, law.textures[:, None, None] * scatter)


def test_compound_gaussian_is_a_product_of_normals(dtype):
    first, second = compound(dtype), compound(dtype)
    X = first.sample((20_000,))
    real = torch.cat([X.real, X.imag], -1) if dtype.is_complex else X
    assert_close(first.log_prob(X), as_normal(first).log_prob(real).sum(-1), 1e-12)
    assert_close(X.var(0), first.variance, 0.03)
    assert_close(first.entropy(), as_normal(first).entropy().sum(), 1e-12)
    expected = kl_divergence(as_normal(first), as_normal(second)).sum()
    assert_close(kl_divergence(first, second), expected, 1e-12)


def test_bad_parameters_and_values_are_named():
    with pytest.raises(te.InputError, match="greater than p − 1"):
        te.EllipticalWishart(2, spd(3))
    with pytest.raises(te.InputError, match=r"value\[1\] is not symmetric"):
        S = matrices(2, 3)
        S[1, 0, 2] += 1
        te.EllipticalWishart(5, spd(3)).log_prob(S)
    with pytest.raises(te.InputError, match="every parameter"):
        te.EllipticalWishart(5, spd(3), te.StudentT())


def test_a_law_follows_a_change_to_its_family_or_its_n():
    center, n, S = spd(3), torch.tensor(9.0, dtype=torch.float64), spd(4, 3)
    fixed, moving = (te.EllipticalWishart(x, center, te.StudentT(3)) for x in (10, n))
    for law in (fixed, moving):
        law.log_prob(S), law.entropy().zero_()
        law.family.nu = 7.0
    n += 1
    expected = te.EllipticalWishart(10, center, te.StudentT(7))
    for law in (fixed, moving):
        assert_close(law.log_prob(S), expected.log_prob(S), 1e-14)
        assert_close(law.entropy().clone(), expected.entropy(), 1e-14)


def test_the_gradient_in_n_is_finite_where_pivots_underflow():
    n = torch.tensor(2.1, requires_grad=True)
    te.EllipticalWishart(n, torch.eye(3)).rsample((5000,)).sum().backward()
    assert_close(n.grad / 5000, 3, 0.1)


@pytest.mark.host
def test_a_law_keeps_nothing_from_a_trace():
    law, x = te.Elliptical(torch.zeros(3), torch.eye(3), validate_args=False), torch.ones(5, 3)
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        law.log_prob(x)
    assert_close(law.log_prob(x), -1.5 * np.log(2 * np.pi * np.e), 1e-6)


def test_students_entropy_reaches_the_gaussians():
    laws = (
        te.EllipticalWishart(7, torch.eye(3, dtype=F64), f)
        for f in (te.StudentT(1e20), te.Gaussian())
    )
    assert_close(*(law.entropy() for law in laws), 1e-12)


def test_the_mode_is_the_location_unless_the_density_peaks_on_a_shell():
    law = te.Elliptical(torch.ones(2), torch.eye(2), te.Kotz(torch.tensor([0.5, 1, 2]), 1, 1))
    assert law.mode[:2].eq(1).all() and law.mode[2].isnan().all()


@pytest.mark.parametrize(("n", "p"), [(0.01, 1), (3.5, 4), (3.01, 4), (16, 16), (63.1, 64)])
def test_log_prob_takes_the_laws_own_draws(n, p, single):
    for dtype in (single, torch.promote_types(single, F64)):
        law = te.EllipticalWishart(n, spd(p, dtype=dtype, condition=1e3), STUDENT)
        assert law.log_prob(law.sample((20_000 // p,))).isfinite().all()


@pytest.mark.parametrize("n", [5, 450, 1e8, 1e16])
def test_entropy_at_any_n(n):
    with mpmath.workdps(60):
        halves = [(mpmath.mpf(n) - j) / 2 for j in range(3)]
        gammas = sum(mpmath.loggamma(a) - (halves[0] - 2) * mpmath.digamma(a) for a in halves)
        expected = float(
            6 * mpmath.log(2 / mpmath.mpf(n)) + gammas + 3 * halves[0]
        ) + 1.5 * math.log(math.pi)
    assert_close(te.EllipticalWishart(n, torch.eye(3, dtype=F64) / n).entropy(), expected, 1e-12)
