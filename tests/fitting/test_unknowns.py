import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import torch
from support import F64, array, assert_close, assert_same_scatter, matrices, spd, vectors

import torch_ellip as te

pytestmark = pytest.mark.usefixtures("both_paths")


def test_n_and_nu_from_3000_matrices(dtype):
    S = torch.stack(
        [matrices(3000, 4, n=n, nu=nu, dtype=dtype) for n, nu in ((6, 3.0), (40, 10.0))]
    )
    fit = te.fit_wishart(S, None, te.StudentT())
    assert (fit.n / torch.tensor([6, 40]) - 1).abs().max() < 0.04
    assert (fit.family.nu / torch.tensor([3, 10]) - 1).abs().max() < 0.12


@pytest.mark.parametrize(
    ("truth", "family"),
    [
        (te.StudentT(4), te.StudentT()),
        (te.Kotz(3, 0.6, 0.5), te.Kotz(None, 0.6, 0.5)),
        (te.Kotz(3, 0.6, 0.5), te.Kotz()),
        (te.Weibull(2, 0.1), te.Weibull()),
        (te.GeneralizedGaussian(0.4, 1), te.GeneralizedGaussian(None, 1)),
    ],
    ids=repr,
)
def test_estimates_maximize_the_likelihood(truth, family, dtype):
    center = spd(2, dtype=dtype)
    S = te.EllipticalWishart(4, center, truth).sample((1000,))
    fit = te.fit_wishart(S, None, family)

    def likelihood(n, family):
        return te.fit_wishart(S, n, family).distribution().log_prob(S).sum()

    best = fit.distribution().log_prob(S).sum()
    assert best >= te.EllipticalWishart(4, center, truth).log_prob(S).sum()
    for factor in (0.999, 1.001):
        assert likelihood(fit.n * factor, fit.family) < best
        for name in set(family.unknowns()) - {"r"}:
            moved = fit.family.replace(**{name: getattr(fit.family, name) * factor})
            assert likelihood(fit.n, moved) < best + 1e-9


def test_nu_of_vectors_matches_scipy():
    x = vectors(500, 1, nu=4.0)
    options = {"xtol": 1e-10, "ftol": 1e-13, "disp": 0}
    expected = scipy.stats.t.fit(
        array(x).ravel(),
        optimizer=lambda f, x, args, disp: scipy.optimize.fmin(f, x, args, **options),
    )
    fit = te.fit_elliptical(x, te.StudentT())
    found = [float(value) for value in (fit.family.nu, fit.location, fit.scatter.sqrt())]
    assert_close(np.array(found), np.array(expected), 1e-6)


def test_light_tails_give_the_gaussian_limit(dtype):
    S = matrices(8, 1000, 3, n=12, nu=1e12, dtype=dtype)
    fit = te.fit_wishart(S, None, te.StudentT())
    assert (fit.family.nu > 200).all() and (fit.family.nu > 1e6).any()
    assert_same_scatter(fit.distribution().mean, S.mean(1), 5e-3)
    X = torch.rand(500, 3, dtype=F64)
    assert_same_scatter(te.fit_elliptical(X, te.StudentT()).scatter, X.T.cov(correction=0), 1e-4)


@pytest.mark.parametrize("method", ["cg", "adam"])
def test_descent_takes_unknowns_too(method):
    S = matrices(200, 3)
    expected = te.fit_wishart(S, None, te.StudentT()).center
    assert_same_scatter(
        te.fit_wishart(S, None, te.StudentT(), method=method).center, expected, 1e-4
    )


def test_n_needs_varied_matrices_of_full_rank():
    with pytest.raises(te.InputError, match="pass n"):
        te.fit_wishart(matrices(30, 4, n=2), None)
    with pytest.raises(te.InputError, match="all proportional"):
        te.fit_wishart(spd(3) * torch.rand(9, 1, 1, dtype=F64), None, te.StudentT(5))


@pytest.mark.parametrize(("p", "n"), [(3, 20), (12, 3000)])
def test_kotz_converges_where_the_data_cannot_tell_a_from_b(p, n, dtype):
    """A small set's likelihood is nearly flat along a ridge, and often rises to b's lower bound."""
    law = te.EllipticalWishart(n, torch.eye(p, dtype=dtype), te.Kotz(2, 0.5, 0.5))
    S = law.sample((60, 12))
    free, nested = (te.fit_wishart(S.transpose(0, 1), n, f) for f in (te.Kotz(), te.Kotz(a=2)))
    gain = (free.distribution().log_prob(S) - nested.distribution().log_prob(S)).sum(0)
    assert free.iterations.max() < 500 and gain.min() > -1e-4
