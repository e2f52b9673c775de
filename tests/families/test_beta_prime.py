import numpy as np
import pytest
import scipy.stats
import torch
from support import F64, array, assert_close, matrices, spd, trace

import torch_ellip as te

pytestmark = pytest.mark.usefixtures("both_paths")


def largest_log(a, b):
    return torch.linalg.eigvals(torch.linalg.solve(a, b)).real.log().abs().max()


def test_beta_prime_nests_student(dtype):
    S, half = matrices(50, 3, dtype=dtype), 15 * (1 + dtype.is_complex)
    fits = [te.fit_wishart(S, 10, family) for family in (te.BetaPrime(half, 2.5), te.StudentT(5))]
    assert_close(fits[0].center, fits[1].center, 1e-8)
    assert_close(*(fit.distribution().log_prob(S) for fit in fits), 1e-8)
    with pytest.raises(te.InputError, match="a must be at most d/2"):
        te.fit_wishart(S, 10, te.BetaPrime(half + 1, 2))


def test_beta_prime_maximizes_scipys_likelihood(dtype):
    S = te.EllipticalWishart(20, spd(4, dtype=dtype), te.BetaPrime(2, 4)).sample((400,))
    fit, c = te.fit_wishart(S, 20, te.BetaPrime()), 1 + dtype.is_complex
    q = array(c * trace(torch.linalg.solve(fit.center, S)))
    a, b, _, scale = scipy.stats.betaprime.fit(q, 2, 4, floc=0, scale=q.mean())
    assert_close(torch.stack([fit.family.a, fit.family.b]), [a, b], 1e-3)
    assert_close(b * 80 * c / a, scale, 1e-3)
    assert abs(np.log(a / 2)) < 0.4 and abs(np.log(b / 4)) < 0.6


@pytest.mark.parametrize("factor", [1e-8, 1e8])
def test_beta_prime_resists_both_sizes(factor):
    S = matrices(150, 6, n=50, nu=1e12)
    spoiled = torch.cat([S[:1] * factor, S[1:]])
    assert largest_log(S.mean(0) / 50, te.fit_wishart(spoiled, None, te.BetaPrime()).center) < 0.3


def test_beta_prime_refuses_to_estimate_a_location():
    X = torch.randn(200, 4, dtype=F64)
    for family in (te.BetaPrime(), te.BetaPrime(1.5, 3)):
        with pytest.raises(te.InputError, match="falls onto a sample"):
            te.fit_elliptical(X, family)
        assert te.fit_elliptical(X, family, 0).weights.max() < 1e3
    student = te.fit_elliptical(X, te.StudentT(6))
    assert_close(te.fit_elliptical(X, te.BetaPrime(2, 3)).location, student.location, 1e-6)
