import math

import pytest
import scipy.optimize
import torch
from support import (
    F64,
    STUDENT,
    CustomStudent,
    array,
    assert_close,
    assert_same_scatter,
    double,
    embed,
    field,
    matrices,
    real_data,
    spd,
    sym,
    trace,
)

import torch_ellip as te

pytestmark = pytest.mark.usefixtures("both_paths")

FAMILIES = [
    te.Gaussian(),
    STUDENT,
    te.StudentT(0.5),
    te.Kotz(5, 1, 0.55),
    te.Kotz(300, 1, 0.5),
    te.Kotz(-8, 0.3, 2),
    te.Kotz(2, 8, 1e-3),
    te.Weibull(3, 0.1),
    te.GeneralizedGaussian(0.2, 1),
    CustomStudent(3.0),
]
ACCURACY = {"auto": 1e-7, "cg": 1e-5, "adam": 1e-3}


def draws(shape, p, n, family, dtype):
    return te.EllipticalWishart(n, spd(p, dtype=dtype), family).sample(shape)


def newton_step(S, n, family, center):
    """The distance to the root of the likelihood's gradient, by one exact Newton step."""
    p, c, factor = S.shape[-1], field(S), torch.linalg.cholesky(center)
    whitened = sym(torch.linalg.solve(factor, torch.linalg.solve(factor, S).mH))

    def loss(entries):
        change = sym(torch.complex(*entries) if c == 2 else entries[0])
        precision = torch.eye(p) - change + change @ change / 2
        q = c * trace(precision @ whitened)
        return c * n / 2 * trace(change) - family.log_h(q, q.new_tensor(c * n * p)).mean()

    zero = torch.zeros(c, p, p, dtype=F64)
    hessian = torch.autograd.functional.hessian(loss, zero).view(c * p * p, -1)
    gradient = torch.autograd.functional.jacobian(loss, zero).flatten()
    return (torch.linalg.pinv(hessian, rtol=1e-10) @ gradient).abs().max()


@pytest.mark.parametrize("method", ACCURACY)
@pytest.mark.parametrize("family", FAMILIES, ids=repr)
def test_every_method_finds_the_maximum(family, method, dtype):
    S = draws((2, 25), 3, 8, family, dtype)
    fit = te.fit_wishart(S, 8, family, method=method)
    assert fit.converged.all()
    assert max(newton_step(s, 8, family, x) for s, x in zip(S, fit.center)) < ACCURACY[method]


def test_scale_is_exact_where_the_plain_iteration_crawls():
    S = draws((300,), 16, 100, STUDENT, F64)
    fit = te.fit_wishart(S, 100, STUDENT)
    q = array(trace(torch.linalg.solve(fit.center, S)))
    root = scipy.optimize.brentq(lambda s: (1605 * q / (5 * s + q)).mean() - 1600, 0.5, 2)
    assert abs(root - 1) < 1e-7 and fit.iterations <= 7
    assert_close(fit.weights, 1605 / (5 + q), 1e-9)


@pytest.mark.parametrize("method", ACCURACY)
@pytest.mark.parametrize("scale", [1e-26, 1e12])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, F64])
def test_units_do_not_matter(scale, method, dtype):
    S = matrices(60, 5, n=40, dtype=dtype)
    fit = te.fit_wishart(S * scale, 40, STUDENT, method=method)
    assert fit.center.dtype == dtype and fit.weights.dtype == dtype.to_real()
    expected = te.fit_wishart(double(S), 40, STUDENT, tol=1e-13).center * scale
    assert_same_scatter(fit.center, expected, ACCURACY[method] if dtype == F64 else 1e-3)


def test_congruence_and_the_real_embedding():
    S, a = matrices(30, 3, dtype=torch.complex128), torch.randn(3, 3, dtype=torch.complex128)
    center = te.fit_wishart(S, 10, STUDENT).center
    assert_same_scatter(te.fit_wishart(a @ S @ a.mH, 10, STUDENT).center, a @ center @ a.mH, 1e-7)
    assert_same_scatter(te.fit_wishart(embed(S), 10, STUDENT).center, embed(center), 1e-7)


@pytest.mark.parametrize("method", ACCURACY)
def test_a_problem_does_not_depend_on_its_neighbours(method):
    S = matrices(4, 20, 3)
    S[1] *= 1e-20
    S[2] = matrices(20, 3, nu=0.3, center=spd(3, condition=1e8))
    nu = torch.tensor([5.0, 50.0, 0.3, 2.0], dtype=F64)
    together = te.fit_wishart(S, 10, te.StudentT(nu), method=method)
    for i in (0, 1, 3):
        alone = te.fit_wishart(S[i], 10, te.StudentT(nu[i]), method=method)
        assert_same_scatter(together.center[i], alone.center, 1e-11)
        assert together.iterations[i] == alone.iterations


@pytest.mark.parametrize("method", ACCURACY)
def test_weights_repeat_and_pad(method, dtype):
    S, counts = matrices(12, 3, dtype=dtype), torch.tensor([0, 3, 1, 2] * 3)
    expected = te.fit_wishart(S.repeat_interleave(counts, 0), 10, STUDENT).center
    S[0], S[4] = torch.nan, -S[4]
    fit = te.fit_wishart(S, 10, STUDENT, sample_weight=counts * 1e-9, method=method)
    assert_same_scatter(fit.center, expected, 2 * ACCURACY[method])
    assert not fit.weights[::4].any()


@pytest.mark.parametrize("method", ACCURACY)
def test_shrinkage_shrinks_each_matrix(method, dtype):
    S = matrices(2, 6, n=2, dtype=dtype)
    shrunk = 0.7 * S + 0.3 * trace(S)[:, None, None] / 6 * torch.eye(6)
    fit = te.fit_wishart(S, 2, STUDENT, shrinkage=0.3, method=method)
    assert_same_scatter(fit.center, te.fit_wishart(shrunk, 2, STUDENT).center, ACCURACY[method])


def test_a_start_at_the_answer_ends_at_once_and_a_wild_one_still_ends():
    S = matrices(30, 4)
    fit = te.fit_wishart(S, 10, STUDENT)
    assert te.fit_wishart(S, 10, STUDENT, init=fit).iterations == 1
    for method, tol in ACCURACY.items():
        again = te.fit_wishart(S, 10, STUDENT, init=spd(4, condition=1e6) * 1e30, method=method)
        assert_same_scatter(again.center, fit.center, tol)


def test_running_out_of_iterations_raises_or_is_flagged():
    S = matrices(2, 30, 4)
    init = torch.stack([te.fit_wishart(S[0], 10, STUDENT).center, spd(4)])
    short = {"init": init, "max_iter": 3}
    with pytest.raises(te.ConvergenceError, match=r"S\[1\] did not converge.*max_iter"):
        te.fit_wishart(S, 10, STUDENT, **short)
    fit = te.fit_wishart(S, 10, STUDENT, **short, on_failure="mask", keep_history=True)
    assert fit.status.tolist() == [te.Status.CONVERGED, te.Status.NOT_CONVERGED]
    assert fit.history[1, -1] == fit.residual[1] and "1 of 2" in repr(fit)


def test_the_estimate_is_efficient():
    center, manifold = spd(16), te.manifolds.EllipticalWishartManifold(100, STUDENT)
    fit = te.fit_wishart(te.EllipticalWishart(100, center, STUDENT).sample((60, 500)), 100, STUDENT)
    assert_close(500 * manifold.dist2(center, fit.center).mean(), 136, 0.05)


@pytest.mark.host
def test_real_eeg_and_radar():
    eeg = torch.from_numpy(real_data("ssvep/subject01.npz")["cov24"])
    radar = torch.from_numpy(real_data("polsar_sanfrancisco.npz")["T"]).flatten(0, 1)
    for S in (eeg, radar):
        fit = te.fit_wishart(S, None, te.StudentT())
        balance = (fit.weights[:, None, None] * double(S)).mean(0) / fit.n
        assert_same_scatter(fit.center, balance, 1e-2)
        wishart = te.fit_wishart(S, None).distribution()
        assert fit.distribution().log_prob(S).mean() > wishart.log_prob(S).mean()


@pytest.mark.parametrize("unit", [1e-305, 1e300])
def test_weights_have_no_unit(unit):
    S, weights = matrices(12, 4), torch.rand(12, dtype=F64) + 0.5
    found, expected = (
        te.fit_wishart(S, 10, STUDENT, sample_weight=x, shrinkage="auto")
        for x in (weights * unit, weights)
    )
    for name in ("center", "count", "shrinkage"):
        assert_close(getattr(found, name), getattr(expected, name), 1e-9)


class Contaminated(te.DensityGenerator):
    def log_h(self, q, d):
        return torch.logaddexp(math.log(0.9) - q / 2, math.log(0.1) - d * math.log(3) - q / 18)


class Bounded(te.DensityGenerator):
    def log_h(self, q, d):
        return 2 * (1 - q / 100).clamp_min(0).log()


@pytest.mark.parametrize(("family", "n"), [(Contaminated(), 50), (Bounded(), 5)])
@pytest.mark.parametrize("method", ACCURACY)
def test_a_users_family_with_two_peaks_or_an_edge(family, n, method):
    center = spd(3)
    S = te.EllipticalWishart(n, center, family).sample((400,))
    assert_same_scatter(te.fit_wishart(S, n, family, method=method).center, center, 0.1)
