import pytest
import torch
from support import (
    F64,
    assert_close,
    assert_same_scatter,
    embed,
    gradcheck,
    matrices,
    spd,
    sym,
    trace,
    with_harm,
)

import torch_ellip as te

pytestmark = pytest.mark.usefixtures("both_paths")
M = te.manifolds.PositiveDefinite()


def covariances(*shape, n, dtype=F64, center=None):
    return matrices(*shape, n=n, dtype=dtype, nu=1e12, center=center) / n


def largest_log(a, b):
    return torch.linalg.eigvals(torch.linalg.solve(a, b)).real.log().abs().max()


def test_the_shape_solves_its_equation(dtype):
    C = matrices(40, 5, n=3, dtype=dtype)
    whitener = torch.linalg.inv(torch.linalg.cholesky((fit := te.fit_center(C)).center))
    A = whitener @ C @ whitener.mH
    R = torch.linalg.inv(torch.eye(5) + 1.5 * 5 * A / trace(A)[:, None, None])
    assert_close((R / trace(R)[:, None, None]).mean(0), torch.eye(5, dtype=F64) / 5, 1e-8)
    assert_close(fit.sizes, trace(A) / 5, 1e-12)


@pytest.mark.parametrize("scale", [1e-26, 1e12])
def test_affine_equivariance(scale, dtype):
    C, units = (
        with_harm(matrices(3, 30, 4, dtype=dtype), "source"),
        torch.logspace(0, -8, 4, dtype=F64),
    )
    G = units[:, None] * torch.randn(4, 4, dtype=dtype) * scale**0.5
    assert_same_scatter(
        te.fit_center(G @ C @ G.mH).center, G @ te.fit_center(C).center @ G.mH, 1e-6
    )


def test_one_matrix_or_copies_of_one_are_their_own_centre(dtype):
    C = spd(2, 1, 4, dtype=dtype)
    assert_close(te.fit_center(C).center, C[:, 0], 1e-12)
    assert_close(te.fit_center(C.expand(-1, 7, -1, -1)).center, C[:, 0], 1e-12)
    sizes = torch.tensor([1, 2, 3, 1e9, 1e-9], dtype=F64)
    assert_close(te.fit_center(sizes[:, None, None]).center, [[2]], 0.01)


@pytest.mark.parametrize("harm", ["loud", "quiet", "source", "dead"])
@pytest.mark.parametrize(("p", "n"), [(3, 10), (3, 100), (8, 16), (22, 24), (64, 200)])
def test_a_fifth_of_artefacts_moves_it_little(p, n, harm, dtype):
    C = covariances(100, p, n=n, dtype=dtype)
    assert largest_log(te.fit_center(C).center, te.fit_center(with_harm(C, harm)).center) < 0.8


def test_sources_in_single_precision(single):
    C = covariances(100, 8, n=50, dtype=single)
    for size in (1e4, 1e10):
        fit = te.fit_center(with_harm(C, "source", size=size))
        assert fit.center.dtype == single and largest_log(te.fit_center(C).center, fit.center) < 0.8


@pytest.mark.parametrize(("p", "n"), [(3, 5), (3, 50), (8, 5), (8, 9), (16, 100)])
def test_it_is_nearly_as_accurate_as_the_mean(p, n, dtype):
    center = spd(p, dtype=dtype)
    C = covariances(2000 // p**2 + 4, 100, p, n=n, dtype=dtype, center=center)
    errors = [M.dist2(center, x).mean() for x in (te.fit_center(C).center, C.mean(1))]
    assert errors[0] < 1.4 * errors[1]


@pytest.mark.parametrize(("p", "n"), [(2, 2), (3, 1), (3, 4), (4, 30)])
def test_it_is_consistent_in_scale(p, n, dtype):
    C = covariances(60_000, p, n=n, dtype=dtype)
    assert abs(trace(torch.linalg.solve(C.mean(0), te.fit_center(C).center)) / p - 1) < 0.008


def test_weights_are_repeats_and_zero_hides_anything(dtype):
    C, counts = matrices(12, 3, dtype=dtype), torch.arange(12) % 3
    expected = te.fit_center(C.repeat_interleave(counts, 0)).center
    C[0], C[3] = torch.nan, -C[3]
    assert_close(te.fit_center(C, sample_weight=counts).center, expected, 1e-7)


def test_gradients(dtype):
    C, weights = matrices(2, 7, 3, n=2, dtype=dtype), torch.rand(2, 7, dtype=F64) + 0.1

    def center(C, weights, amount):
        fit = te.fit_center(sym(C), sample_weight=weights, shrinkage=amount, tol=1e-12)
        return fit.center, fit.sizes

    assert gradcheck(center, C + 0.01 * torch.eye(3), weights, torch.tensor(0.2, dtype=F64))


def test_a_bad_problem_is_named_or_masked(dtype):
    C = matrices(4, 20, 3, dtype=dtype)
    expected = te.fit_center(C[0]).center
    C[1, 5], C[2, :, 0], C[2, :, :, 0], C[3, :15, 0], C[3, :15, :, 0] = torch.nan, 0, 0, 0, 0
    for k, message in ((1, r"C\[5\] holds NaN"), (2, "rank 2 of 3"), (3, "degenerates")):
        with pytest.raises(te.InputError, match=message):
            te.fit_center(C[k])
    weights = torch.ones(20, dtype=F64, requires_grad=True)
    fit = te.fit_center(C.requires_grad_(), sample_weight=weights, on_failure="mask")
    assert fit.converged.tolist() == [True, False, False, False] and fit.center[1:].isnan().all()
    assert_close(fit.center[0], expected, 1e-9)
    fit.center[0].abs().sum().backward()
    assert weights.grad.isfinite().all() and not C.grad[1:].any()
    with pytest.raises(te.ConvergenceError):
        te.fit_center(C[0].detach(), max_iter=2)


def test_options(dtype):
    C = matrices(3, 6, 8, n=1, dtype=dtype)
    for amount in ("auto", 0.1):
        fit = te.fit_center(C, shrinkage=amount, keep_history=True)
        assert (fit.shrinkage > 0).all() and fit.history.shape[-1] == fit.iterations.max()
    again = te.fit_center(C, shrinkage=fit.shrinkage, init=fit)
    assert (again.iterations <= 2).all() and "CenterFit" in repr(again)
    assert_close(again.center, fit.center, 1e-7)
    assert te.fit_center(C[:0], shrinkage=0.1).center.shape == (0, 8, 8)


def test_large_sets_are_read_in_blocks(monkeypatch):
    C = matrices(300, 3).requires_grad_()

    def found():
        center = te.fit_center(C, shrinkage=0.1).center
        return center, *torch.autograd.grad(center.sum(), C)

    expected = found()
    monkeypatch.setitem(te.fitting.samples.base._BLOCK, C.device.type, 500)
    for ours, theirs in zip(found(), expected):
        assert_close(ours, theirs, 1e-9)


def test_complex_shapes_are_those_of_the_real_embedding():
    C = matrices(30, 3, dtype=torch.complex128)
    own, real = embed(te.fit_center(C).center), te.fit_center(embed(C)).center
    assert_close(own / trace(own), real / trace(real), 1e-7)


def test_the_derivative_in_a_weight_of_zero():
    C, weights = 1e3 * matrices(12, 3), torch.ones(12, dtype=torch.float64)
    weights[0] = 0

    def size(weights):
        return te.fit_center(C, sample_weight=weights, tol=1e-13).center.logdet()

    slope = (size(weights + 1e-6 * (weights == 0)) - size(weights)) / 1e-6
    assert_close(torch.autograd.grad(size(weights.requires_grad_()), weights)[0][0], slope, 1e-4)
