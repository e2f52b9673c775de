"""Data and reference formulas, written without the package."""

import ctypes
import mmap
import os
import socket
from pathlib import Path

import numpy as np
import pytest
import torch

import torch_ellip as te

ROOT = Path(__file__).resolve().parents[1]
LABELS = np.arange(260) % 2
# The ν at which Student is Gaussian to rounding.
GAUSSIAN = 1e12
DATA = Path(os.environ.get("TORCH_ELLIP_DATA", ROOT.parent / "shared" / "data"))
F32, F64, C64, C128 = torch.float32, torch.float64, torch.complex64, torch.complex128
STUDENT = te.StudentT(5)


class CustomStudent(te.DensityGenerator):
    """Student's law, known to the package only by its log h."""

    def __init__(self, nu):
        self.nu = nu

    def log_h(self, q, d):
        return -(self.nu + d) / 2 * torch.log(self.nu + q)


def real_data(name):
    if not (DATA / name).exists():
        pytest.skip(f"{name} is not in the folder TORCH_ELLIP_DATA")
    return np.load(DATA / name)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def field(x):
    return 2 if (x if isinstance(x, torch.dtype) else x.dtype).is_complex else 1


def double(x):
    return x.to(torch.promote_types(x.dtype, F64))


def array(x):
    return x.numpy(force=True) if isinstance(x, torch.Tensor) else np.asarray(x)


def sym(x):
    return (x + x.mH) / 2


def trace(x):
    return x.diagonal(0, -2, -1).sum(-1).real


def spd(*shape, dtype=F64, condition=10.0):
    """Matrices ``(*shape, p)`` whose eigenvalues run from 1 / condition to 1."""
    p, wide = shape[-1], torch.promote_types(dtype, F64)
    basis = torch.linalg.qr(torch.randn(*shape, p, dtype=wide)).Q
    values = condition ** -torch.linspace(0, 1, p, dtype=F64)
    return sym((basis * values) @ basis.mH).to(dtype)


def vectors(*shape, dtype=F64, nu=5.0, scatter=None):
    """Student vectors; the last size is p."""
    scatter = spd(shape[-1], dtype=dtype) if scatter is None else scatter
    textures = nu / torch.distributions.Chi2(torch.tensor(nu, dtype=F64)).sample(shape[:-1])
    noise = torch.randn(shape, dtype=torch.promote_types(dtype, F64)) * textures.sqrt()[..., None]
    return (noise @ torch.linalg.cholesky(double(scatter)).mT).to(dtype)


def matrices(*shape, n=10, dtype=F64, nu=5.0, center=None):
    """t-Wishart matrices, as sums of outer products; the last size is p."""
    p, wide = shape[-1], torch.promote_types(dtype, F64)
    center = spd(p, dtype=wide) if center is None else center.to(wide)
    x = torch.linalg.cholesky(center) @ torch.randn(*shape, n, dtype=wide)
    textures = nu / torch.distributions.Chi2(torch.tensor(nu, dtype=F64)).sample(shape[:-1])
    return sym(x @ x.mH * textures[..., None, None]).to(dtype)


def classes(count=60, groups=3, dtype=F64, condition=10, n=10, nu=5.0, p=4):
    """Shuffled sample covariances and their labels, as arrays."""
    centers = spd(groups, p, dtype=dtype, condition=condition)
    S = torch.cat([matrices(count, p, n=n, dtype=dtype, nu=nu, center=x) for x in centers])
    order = torch.randperm(len(S))
    return array(S[order] / n), np.arange(groups).repeat(count)[order]


def assert_close(actual, expected, tol):
    """The norm of the difference, relative to that of ``expected``."""
    actual, expected = (array(x).astype(complex) for x in (actual, expected))
    assert actual.shape == expected.shape or not expected.ndim
    expected = np.broadcast_to(expected, actual.shape)
    unit = np.abs(expected).max(initial=0) or 1
    error = np.linalg.norm((actual - expected) / unit) / max(np.linalg.norm(expected / unit), 1)
    assert error <= tol, f"relative error {error:.3g} > {tol:g}"


def assert_same_scatter(actual, expected, tol):
    """In every direction and every problem: the difference after whitening by ``expected``."""
    factor = torch.linalg.cholesky(double(expected))
    half = torch.linalg.solve_triangular(factor, double(actual) - double(expected), upper=False)
    error = torch.linalg.solve_triangular(factor, half.mH, upper=False).abs().max().item()
    assert error <= tol, f"whitened error {error:.3g} > {tol:g}"


def unit_determinant(x):
    return x / (torch.linalg.slogdet(x).logabsdet / x.shape[-1]).exp()[..., None, None]


def forms(X, location, scatter):
    centred = X - location.unsqueeze(-2)
    return (centred.conj() * torch.linalg.solve(scatter, centred.mT).mT).sum(-1).real


def embed(x):
    """The real matrix of twice the size that stands for a complex one."""
    return torch.cat([torch.cat([x.real, -x.imag], -1), torch.cat([x.imag, x.real], -1)], -2)


def gradcheck(function, *inputs, atol=1e-6):
    leaves = [x.detach().clone().requires_grad_() for x in inputs]
    return torch.autograd.gradcheck(function, leaves, atol=atol, rtol=1e-4, fast_mode=True)


def between_guard_pages(values):
    """Copies that begin and end at memory whose reading would crash the process."""
    page = mmap.PAGESIZE
    size = -(-values.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for offset in (0, size + page):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, page, 0) == 0
    for start in (page, page + size - values.nbytes):
        copy = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
        copy[...] = values
        yield copy


def with_harm(C, kind, share=0.2, size=1e4):
    """The first ``share`` of each set is loud, quiet, holds one source, or has a dead channel."""
    C, p = C.clone(), C.shape[-1]
    some = C[..., : round(share * C.shape[-3]), :, :]
    if kind == "source":
        direction = torch.randn(p, 1, dtype=C.dtype)
        some += (
            size
            * trace(some)[..., None, None]
            * sym(direction @ direction.mH)
            / direction.norm() ** 2
        )
    elif kind == "dead":
        some[..., 1, :] = some[..., :, 1] = 0
    else:
        some *= size**2 if kind == "loud" else size**-2
    return C


def sample_covariances(x):
    return x @ x.swapaxes(-1, -2) / x.shape[-1]


def drawn_classes(centers, counts, n):
    parts = [
        matrices(k, len(x), n=n, nu=GAUSSIAN, center=x, dtype=x.dtype) / n
        for x, k in zip(centers, counts)
    ]
    return torch.cat(parts), np.arange(len(parts)).repeat(counts)


def near_identity(p, distance, dtype=F64):
    noise = sym(torch.randn(p, p, dtype=dtype))
    return te.linalg.expm(noise * distance / noise.norm())


def textured_matrices(shape, p, n, dtype, law):
    S = matrices(
        *shape,
        p,
        n=n,
        dtype=dtype,
        nu=4.0 if law == "Student" else GAUSSIAN,
        center=torch.eye(p, dtype=dtype),
    )
    return S * torch.distributions.Gamma(1.5, 1.5).sample((*shape, 1, 1)) if law == "K" else S
