import mpmath
import numpy as np
import pytest
import scipy.linalg
import torch
from support import C64, C128, F32, F64, array, assert_close, double, gradcheck, spd, sym, trace

import torch_ellip as te
from torch_ellip.linalg import eigen, factor, series
from torch_ellip.linalg.functions import decomposed_function
from torch_ellip.linalg.spectra import Exp, Log

pytestmark = pytest.mark.usefixtures("both_paths")

FUNCTIONS = {
    "logm": (te.linalg.logm, np.log),
    "expm": (te.linalg.expm, np.exp),
    "sqrtm": (te.linalg.sqrtm, np.sqrt),
    "invsqrtm": (te.linalg.invsqrtm, lambda x: x**-0.5),
    "powm": (lambda x: te.linalg.powm(x, 0.3), lambda x: x**0.3),
    "negative powm": (lambda x: te.linalg.powm(x, -1.7), lambda x: x**-1.7),
}
each_function = pytest.mark.parametrize(("function", "scalar"), FUNCTIONS.values(), ids=FUNCTIONS)


def by_numpy(scalar, x):
    values, vectors = np.linalg.eigh(array(double(x)))
    return (vectors * scalar(values)[..., None, :]) @ vectors.conj().swapaxes(-1, -2)


def tied(dtype):
    identity, block = torch.eye(4, dtype=dtype), spd(2, dtype=dtype)
    nearly = identity + 1e-9 * sym(torch.randn(4, 4, dtype=dtype))
    return torch.stack([identity, 2 * identity, torch.block_diag(block, block), nearly])


@each_function
@pytest.mark.parametrize("shape", [(1,), (2, 3, 5), (1000, 2), (1000, 3), (1000, 4), (40, 24)])
@pytest.mark.parametrize("dtype", [F32, F64, C64, C128])
def test_values_match_numpy(function, scalar, shape, dtype):
    x = spd(*shape, dtype=dtype) * 3
    assert_close(function(x), by_numpy(scalar, x), 100 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("size", [1e-8, 1.0, 30.0])
def test_exponential_matches_scipy_at_any_norm(size, dtype):
    x = size * sym(torch.randn(10, 30, 30, dtype=dtype)) / 6
    assert_close(te.linalg.expm(x), scipy.linalg.expm(array(x)), 1e-12)


def test_exponential_by_products_matches_the_plain_path(single, dtype):
    for kind in (single, dtype):
        x = te.linalg.logm(spd(4, 24, dtype=kind, condition=1e6)) - 40 * torch.eye(24)
        x[0], x[1] = 0, x[1] / 1e4
        weights = torch.randn_like(x.requires_grad_())
        found, plain = series.exponential(sym(x)), decomposed_function(x, Exp())[0]
        slopes = [torch.autograd.grad(y, x, weights)[0] for y in (found, plain)]
        for i in range(3):
            assert_close(found[i], plain[i], 300 * torch.finfo(kind).eps)
            assert_close(slopes[0][i], slopes[1][i], 300 * torch.finfo(kind).eps)


@each_function
def test_gradients_are_exact_at_equal_eigenvalues(function, scalar, dtype):
    x = torch.cat([tied(dtype), spd(2, 4, dtype=dtype)])
    assert gradcheck(lambda x: function(sym(x)), x)


@each_function
def test_gradients_of_large_batches_match_those_of_single_matrices(function, scalar, dtype):
    x = torch.cat([tied(dtype), spd(1000, 4, dtype=dtype)]).requires_grad_()
    weights = torch.randn_like(x)
    (batched,) = torch.autograd.grad(function(x), x, weights)
    (few,) = torch.autograd.grad(function(x[:6]), x, weights[:6])
    assert_close(batched[:6], few[:6], 1e-12)


@pytest.mark.parametrize("gap", [0, 1e-15, 1e-10, 1e-5, 1e3])
def test_divided_difference_matches_mpmath(gap):
    x = torch.tensor([[3.0, 0], [0, 3 + gap]], dtype=F64, requires_grad=True)
    (slope,) = torch.autograd.grad(te.linalg.logm(x)[0, 1], x)
    with mpmath.workdps(50):
        other = mpmath.mpf(3 + gap)
        expected = float(mpmath.log(other / 3) / (other - 3)) if other != 3 else 1 / 3
    assert_close(slope.sum(), expected, 1e-14)


@each_function
def test_torch_func(function, scalar, dtype):
    def loss(x):
        return trace(function(x) @ function(x))

    x = tied(dtype).requires_grad_()
    assert_close(torch.func.vmap(function)(x), function(x), 1e-13)
    (expected,) = torch.autograd.grad(loss(x).sum(), x)
    assert_close(torch.func.vmap(torch.func.grad(loss))(x.detach()), expected, 1e-12)


@each_function
@pytest.mark.parametrize("shape", [(3,), (60, 8), (70, 8), (1000, 3), (3, 30)])
def test_second_derivatives_are_right_for_expm_and_raise_for_the_rest(function, scalar, shape):
    x, weights, direction = spd(3, *shape)

    def gradient(x):
        return torch.autograd.grad(function(x), x, weights, create_graph=True)[0]

    first = gradient(x.requires_grad_())
    if function is not te.linalg.expm:
        with pytest.raises(NotImplementedError, match="second derivatives"):
            first.sum().backward()
        return
    difference = (gradient(x + 1e-5 * direction) - gradient(x - 1e-5 * direction)) / 2e-5
    assert_close(torch.autograd.grad(first, x, direction)[0], difference, 1e-8)


def test_a_tensor_exponent_is_differentiable(dtype):
    exponents = torch.tensor([0.3, -1.0], dtype=F64)
    x = spd(2, 3, dtype=dtype)
    assert_close(te.linalg.powm(x, exponents)[1], x[1].inverse(), 1e-12)
    assert gradcheck(lambda x, t: te.linalg.powm(sym(x), t), x, exponents)


@pytest.mark.parametrize("p", [1, 2, 3, 4, 22, 70])
@pytest.mark.parametrize("dtype", [F32, F64, C64, C128])
@pytest.mark.parametrize("scale", [1e-26, 1e12])
def test_fast_paths_match_lapack_on_ill_conditioned_input(p, dtype, scale, two_threads):
    eps = torch.finfo(dtype).eps
    x = spd(1000 if p < 5 else 60, p, dtype=dtype, condition=1e12 if eps < 1e-10 else 1e5) * scale
    x[0] = scale * torch.eye(p)
    identity = torch.eye(p).expand_as(x)
    values, vectors = eigen.eigh(x)
    assert_close(values.sort(-1).values, torch.linalg.eigvalsh(double(x)), 20 * eps)
    assert_close(eigen.eigvalsh(x).sort(-1).values, torch.linalg.eigvalsh(double(x)), 20 * eps)
    assert_close((vectors * values.unsqueeze(-2)) @ vectors.mH, x, 30 * eps)
    assert_close(vectors.mH @ vectors, identity, 30 * eps)
    lower = factor.cholesky(x)
    assert_close(lower @ lower.mH, x, 10 * eps)
    plain = torch.linalg.solve_triangular(double(lower), double(identity.to(dtype)), upper=False)
    assert_close(factor.invert_lower(lower), plain, 100 * eps**0.75)


@pytest.mark.parametrize("count", [3, 1000])
@pytest.mark.parametrize("p", [1, 3, 22, 70])
def test_a_failed_factorization_is_flagged_alone(count, p, dtype, two_threads):
    x = spd(min(count, 60) if p > 4 else count, p, dtype=dtype)
    x[0], x[2, 0, 0] = 0, -1
    assert factor.failed(factor.cholesky(x)).nonzero().flatten().tolist() == [0, 2]


def test_guarded_decomposition_splits_huge_batches(monkeypatch):
    monkeypatch.setattr(eigen, "_WORKSPACE", 2**18 * 4)
    x = spd(3, 5, 6, dtype=C64)
    values, vectors = eigen.in_guarded_calls(x, True)
    assert (values.dtype, vectors.dtype) == (F32, C64)
    assert_close((vectors * values.unsqueeze(-2)) @ vectors.mH, x, 3e-7)


class Logarithms(torch.utils.data.Dataset):
    def __init__(self, x):
        self.x = x

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return te.linalg.logm(self.x)


@pytest.mark.host
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_survive_a_fork(two_threads):
    x = spd(64, 22)
    expected = te.linalg.logm(x)
    loader = torch.utils.data.DataLoader(
        Logarithms(x), None, num_workers=1, timeout=60, multiprocessing_context="fork"
    )
    assert_close(torch.stack(list(loader)), torch.stack([expected, expected]), 1e-13)


@pytest.mark.host
def test_threads_obey_torchs_setting_and_pass_errors_on(two_threads):
    from torch_ellip.linalg.threads import thread_count

    x = spd(64, 22)
    with torch.inference_mode():
        assert_close(te.linalg.logm(x.clone()), by_numpy(np.log, x), 1e-13)
    x[50, 3, 3] = torch.nan
    with pytest.raises(te.InputError, match=r"\[50\] holds NaN"):
        te.nn.LogEig()(x)
    torch.set_num_threads(1)
    assert thread_count(x, 1) == 1


def test_input_outside_the_domain_is_named():
    x = spd(3, 4)
    x[1] -= 0.5 * torch.eye(4)
    for function in (te.linalg.logm, te.linalg.sqrtm, te.linalg.invsqrtm):
        with pytest.raises(te.InputError, match=r"x\[1\] is not positive"):
            function(x)
    x[2, 0, 1] += 1
    with pytest.raises(te.InputError, match=r"x\[2\] is not symmetric"):
        te.linalg.expm(x)


@pytest.mark.parametrize("kind", [F32, F64, torch.complex128])
def test_matrix_functions_of_channels_that_differ_by_1e8(kind):
    units = torch.tensor([1, 1e-8, 1, 1e-8], dtype=kind)
    x = spd(4, dtype=kind) * units * units[:, None]
    whitener, tol = double(te.linalg.invsqrtm(x)), 1e-4 if kind == F32 else 1e-6
    assert_close(whitener @ double(x) @ whitener, torch.eye(4), tol)
    assert_close(te.linalg.logm(x).trace().real, double(x).slogdet().logabsdet, tol)


def test_the_factored_matrix_function_has_the_right_gradient(dtype):
    def logarithm(root):
        return decomposed_function(root, Log(), is_root=True)[0]

    assert gradcheck(logarithm, torch.randn(2, 3, 3, dtype=dtype))


def test_function_transforms_keep_small_channels():
    units = torch.tensor([1, 1e-5, 1, 1e-5])
    x = spd(2, 4, dtype=F32) * units * units[:, None]
    assert_close(torch.vmap(te.linalg.logm)(x), te.linalg.logm(double(x)), 1e-5)
