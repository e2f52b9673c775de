"""The factorizations in lanes, against LAPACK and mpmath."""

import sys

import mpmath
import pytest
import torch
from paths import all_in_kernels
from support import C64, C128, F32, F64, assert_close, between_guard_pages, double, spd, sym

import torch_ellip as te
from torch_ellip.linalg import eigen, factor
from torch_ellip.linalg.fusion import fused

pytestmark = pytest.mark.host
each_dtype = pytest.mark.parametrize("dtype", [F32, F64, C64, C128])


def with_values(values, dtype):
    p = values.shape[-1]
    basis = torch.linalg.qr(torch.randn(*values.shape, p, dtype=double(values.to(dtype)).dtype)).Q
    return sym((basis * values.unsqueeze(-2)) @ basis.mH)


def tridiagonal(diagonal, beside):
    return torch.diag(diagonal) + torch.diag(beside, 1) + torch.diag(beside, -1)


def hard_matrices(p, dtype):
    """Of norm about 1, and in double precision."""
    wide, eps = torch.promote_types(dtype, F64), torch.finfo(dtype).eps
    steps, ones = torch.arange(p, dtype=F64), torch.ones(p, dtype=F64)
    grades, noise = 1e-8 ** (steps / p), sym(torch.randn(p, p, dtype=wide))
    spectra = [ones, steps % 2, steps % 3 - 1, 1 + eps * steps, 1 + eps**0.5 * steps]
    spectra += [steps == 0, steps > 0, 1e-20 ** (steps / p), (-0.1) ** steps]
    blocks = [spd(size, dtype=wide) for size in (p // 2, p - p // 2) if size]
    others = [torch.zeros(p, p), torch.eye(p), torch.diag(steps - 1) / p, torch.ones(p, p), noise]
    others += [
        torch.block_diag(*blocks),
        torch.block_diag(*blocks).flip(0, 1),
        torch.eye(p).flip(0),
    ]
    for scales in (grades, grades.flip(0), grades[torch.randperm(p)], (steps != 1).double()):
        others.append(spd(p, dtype=wide) * scales * scales[:, None])
    others += [torch.eye(p) + size * noise for size in (eps, eps**2, eps**2.3, eps**3)]
    # Wilkinson's close pairs, a zero diagonal, and couplings whose squares underflow.
    others += [tridiagonal((steps - p // 2).abs(), ones[1:]) / p, tridiagonal(0 * ones, ones[1:])]
    others += [
        tridiagonal(steps % 2, eps ** (steps[1:] % 4)),
        tridiagonal(0 * ones, grades[1:] ** 2),
    ]
    made = with_values(torch.stack([x.double() for x in spectra]), dtype)
    return torch.cat([made, torch.stack([x.to(wide) for x in others])])


def norms(x):
    return torch.linalg.matrix_norm(x)


@each_dtype
@pytest.mark.parametrize("p", [1, 2, 3, 4, 5, 8, 17, 22, 33, 64])
@pytest.mark.parametrize("scale", [1e-26, 1, 1e12])
def test_hard_eigenproblems_are_as_accurate_as_in_lapack(p, dtype, scale):
    x = (hard_matrices(p, dtype) * scale).to(dtype)
    with all_in_kernels():
        (values, vectors), alone = eigen.eigh(x), eigen.eigvalsh(x)
    x, vectors = double(x) / scale, double(vectors)
    exact, allowed = torch.linalg.eigvalsh(x), (8 + 2 * p**0.5) * torch.finfo(dtype).eps
    for found in (values, alone):
        errors = (found.double().sort().values / scale - exact).norm(dim=-1)
        assert (errors <= allowed * norms(x)).all()
    rebuilt = (vectors * (values.double() / scale).unsqueeze(-2)) @ vectors.mH
    assert (norms(rebuilt - x) <= 2 * allowed * norms(x)).all()
    assert (norms(vectors.mH @ vectors - torch.eye(p)) <= 2 * allowed * p**0.5).all()


@each_dtype
def test_eigenvalues_match_mpmath(dtype):
    x = hard_matrices(7, dtype).to(dtype)
    with all_in_kernels():
        found = eigen.eigh(x)[0].sort().values, eigen.eigvalsh(x).sort().values
    with mpmath.workdps(40):
        for k, matrix in enumerate(x.tolist()):
            exact = sorted(map(float, mpmath.eigh(mpmath.matrix(matrix), eigvals_only=True)))
            assert_close(found[0][k], exact, 8 * torch.finfo(dtype).eps)
            assert_close(found[1][k], exact, 8 * torch.finfo(dtype).eps)


@each_dtype
def test_the_logarithm_of_graded_channels_matches_mpmath(dtype):
    units = torch.tensor([1e-13, 1e-5, 1e-13, 1e-9, 1e-5], dtype=F64)
    x = spd(20, 5, dtype=dtype)
    x[3] = (double(x[3]) * units * units[:, None]).to(dtype)
    with mpmath.workdps(60):
        values, vectors = mpmath.eigh(mpmath.matrix(sym(x[3]).tolist()))
        exact = vectors * mpmath.diag([mpmath.log(value) for value in values]) * vectors.H
        exact = [[complex(entry) for entry in row] for row in exact.tolist()]
    assert_close(te.linalg.logm(x)[3], exact, 1e-6)


@each_dtype
@pytest.mark.parametrize("p", [1, 2, 3, 4, 5, 9, 22, 64])
@pytest.mark.parametrize("scale", [1e-26, 1e12])
def test_triangular_factors(p, dtype, scale):
    eps, units = torch.finfo(dtype).eps, torch.logspace(0, -4, p, dtype=F64)
    x = spd(19, p, dtype=torch.promote_types(dtype, F64), condition=eps**-0.7)
    x = (x * units * units[:, None] * scale).to(dtype)
    with all_in_kernels():
        # Neither reads the upper triangle.
        rubbish = torch.full_like(x, torch.nan).triu(1)
        lower = factor.cholesky(x + rubbish)
        inverse = factor.invert_lower(lower + rubbish)
    assert not lower.triu(1).any() and not inverse.triu(1).any()
    x, lower, inverse = double(x), double(lower), double(inverse)
    sizes = lower.abs() @ lower.abs().mT
    assert ((lower @ lower.mH - x).abs() <= (4 + p**0.5) * eps * sizes).all()
    sizes = lower.abs() @ inverse.abs()
    assert ((lower @ inverse - torch.eye(p)).abs() <= (4 + p**0.5) * eps * sizes).all()


@each_dtype
@pytest.mark.parametrize("count", [1, 7, 8, 9, 15, 16, 17, 100])
def test_a_matrix_has_the_same_bits_in_any_company(count, dtype, two_threads):
    x = torch.cat([hard_matrices(6, dtype).to(dtype), spd(80, 6, dtype=dtype)])[-count - 9 :]
    x = x[torch.randperm(len(x))]
    with all_in_kernels():
        for function in (eigen.eigvalsh, lambda x: eigen.eigh(x)[1], factor.whitener):
            few, more = function(x[:count]), function(x.flip(0)).flip(0)[:count]
            torch.testing.assert_close(few, more, rtol=0, atol=0, equal_nan=True)


@each_dtype
@pytest.mark.parametrize("spoil", [torch.nan, torch.inf])
@pytest.mark.parametrize("entry", [(0, 0), (3, 1), (4, 4)])
def test_one_bad_matrix_is_named_and_spoils_no_other(spoil, entry, dtype):
    x = spd(2, 10, 5, dtype=dtype)
    expected = factor.cholesky(x)
    x[1, 3, entry[0], entry[1]] = spoil
    found = factor.cholesky(x)
    assert factor.failed(found).nonzero().tolist() == [[1, 3]]
    found[1, 3] = expected[1, 3]
    assert torch.equal(found, expected)
    for function in (eigen.eigh, eigen.eigvalsh, te.linalg.logm, te.linalg.expm, te.nn.ReEig()):
        with pytest.raises(te.InputError, match=r"\[1, 3\] holds NaN"):
            function(x)


def test_what_a_kernel_does_not_finish_goes_to_lapack(monkeypatch):
    """The sum of this matrix's entries overflows."""
    x, taken, lapack = spd(20, 4, dtype=F32), [], eigen._lapack
    x[5] = torch.diag(torch.tensor([1e38, 2e38, 3e38, 1e37]))
    monkeypatch.setattr(
        eigen, "_lapack", lambda x, vectors: taken.append(len(x)) or lapack(x, vectors)
    )
    assert_close(eigen.eigvalsh(x).sort().values, torch.linalg.eigvalsh(x.double()), 1e-6)
    assert taken == [1]


@fused(1)
def elementary(x):
    return x.log(), x.exp(), x.expm1(), x.abs() ** 0.3, x.sqrt(), x.nan_to_num(1.0), x.maximum(-x)


@pytest.mark.parametrize("dtype", [F32, F64])
def test_elementary_functions_over_the_whole_range(dtype):
    limits = torch.finfo(dtype)
    ends = [0, limits.tiny / 8, limits.tiny, limits.max, torch.inf, torch.nan, 88.7, 709.7, 1]
    x = torch.cat([torch.tensor(ends, dtype=dtype), torch.logspace(-30, 2.8, 200, dtype=dtype)])
    x = torch.stack([x, -x], -1)
    with all_in_kernels():
        found = elementary(x)
    expected = list(elementary.__wrapped__(x))
    # A kernel holds the exponent in the data's precision.
    expected[3] = (x.double().abs() ** float(x.new_tensor(0.3))).to(dtype)
    for k, (ours, theirs) in enumerate(zip(found, expected)):
        # A power goes through its logarithm.
        allowed = limits.eps * (300 if k == 3 and dtype == F64 else 2)
        torch.testing.assert_close(
            ours, theirs, rtol=allowed, atol=limits.tiny / 100, equal_nan=True
        )


@pytest.mark.skipif(sys.platform != "linux", reason="calls mprotect")
@each_dtype
@pytest.mark.parametrize("shape", [(1, 1), (3, 2), (17, 3), (9, 5), (21, 12)])
def test_nothing_is_read_outside_the_matrices(shape, dtype):
    x = spd(*shape, dtype=dtype)
    for guarded in map(torch.from_numpy, between_guard_pages(x.numpy())):
        leaf = guarded.requires_grad_()
        with all_in_kernels():
            found = te.linalg.sqrtm(leaf)
            found.backward(guarded.detach())
        assert_close(found @ found, x, 1e-5)


@each_dtype
@pytest.mark.parametrize("p", [3, 4, 6, 8])
def test_sparse_matrices_with_entries_of_any_size(p, dtype):
    eps, shape = torch.finfo(dtype).eps, (20_000, p, p)
    sizes = eps ** (3 * torch.rand(shape, dtype=F64) * (torch.rand(shape) < 0.6))
    x = sym(
        torch.randn(shape, dtype=dtype) * (sizes * (torch.rand(shape) < 1 / p)).to(dtype.to_real())
    )
    with all_in_kernels():
        found = eigen.eigvalsh(x), eigen.eigh(x)[0]
    exact = torch.linalg.eigvalsh(double(x))
    for values in found:
        assert ((values.sort().values - exact).norm(dim=-1) <= 20 * eps * exact.norm(dim=-1)).all()
