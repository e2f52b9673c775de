"""The Hermitian eigendecomposition, by the fastest safe route. Nothing here is differentiable."""

import functools

import torch
from torch import Tensor

from .._arrays import double_dtype
from . import small
from .basics import all_finite, can_branch, diagonal
from .factor import cholesky, failed, require_finite
from .fusion import fused
from .symbols import Symbol
from .threads import across_threads, join

_THREAD_GRAIN = 2048
# cuSOLVER is reported to take about this many bytes of workspace for each matrix, however small.
_LEAST_BYTES = 2**18
_WORKSPACE = 2**29
# More tiny matrices than this would take several calls. Any 2×2 takes one rotation.
_JACOBI_COUNT = 2048


def _lapack(x: Tensor, vectors: bool) -> tuple[Tensor, ...]:
    return tuple(torch.linalg.eigh(x)) if vectors else (torch.linalg.eigvalsh(x),)


def in_guarded_calls(x: Tensor, vectors: bool) -> tuple[Tensor, ...]:
    """Avoid CUDA's reported faults: huge workspaces, and non-orthonormal vectors in complex64."""
    if small.applies(x, _JACOBI_COUNT if x.shape[-1] > 2 else 1):
        return small.eigh(x)[: 1 + vectors]
    wide = x.reshape(-1, *x.shape[-2:]).to(torch.complex128 if x.is_complex() else x.dtype)
    count = max(1, _WORKSPACE // (_LEAST_BYTES + 64 * x.shape[-1] ** 2))
    results = [_lapack(piece, vectors) for piece in wide.split(count)]
    pairs = zip(zip(*results), (x.real.dtype, x.dtype))
    return tuple(join(list(parts), x.shape[:-2]).to(dtype) for parts, dtype in pairs)


@fused(2)
def _decompose(x: Tensor, vectors: bool) -> tuple[Tensor, ...]:
    if torch.compiler.is_compiling():
        return (_lapack if x.is_cpu else in_guarded_calls)(x, vectors)
    try:
        if isinstance(x, Symbol):
            parts = x.eigh(vectors)
        elif can_branch(x):
            parts = across_threads(functools.partial(_lapack, vectors=vectors), x, _THREAD_GRAIN)
        else:
            return in_guarded_calls(x, vectors)
    except torch.linalg.LinAlgError:
        require_finite(x, "The input")
        raise
    if not all_finite(parts[0]):
        require_finite(x, "The input")
    return parts


def eigh(x: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues, in no particular order, and eigenvectors. Only the lower triangle is read."""
    values, vectors = _decompose(x.detach(), True)
    return values, vectors


def eigvalsh(x: Tensor) -> Tensor:
    return _decompose(x.detach(), False)[0]


def is_spread(values: Tensor, share: float = 2 / 3) -> Tensor:
    """Where the smallest eigenvalue has lost this share of its digits to the largest, or is 0."""
    low, high = values.aminmax(dim=-1)
    return low <= torch.finfo(values.dtype).eps ** share * high


def eigh_of_square(root: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenpairs of root·rootᴴ, by an SVD, which spans twice the digits."""
    vectors, values, _ = torch.linalg.svd(root)
    return values.square(), vectors


def graded_eigh(x: Tensor) -> tuple[Tensor, Tensor]:
    """``eigh`` that keeps the small eigenvalues that come from channels in small units."""
    values, vectors = eigh(x)
    low, high = diagonal(x).aminmax(dim=-1)
    graded = is_spread(values) & (high > 1e3 * low)
    if torch.compiler.is_compiling() or not graded.any():
        return values, vectors
    root = cholesky(x.to(double_dtype(x.dtype)))
    graded &= ~failed(root)
    exact = eigh_of_square(root[graded])
    values[graded], vectors[graded] = exact[0].to(values.dtype), exact[1].to(x.dtype)
    return values, vectors
