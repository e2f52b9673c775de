"""The Hermitian eigendecomposition, by the fastest safe route. Nothing here is differentiable."""

import functools
from typing import Any

import torch
from torch import Tensor

from . import small
from .basics import all_finite, can_branch
from .factor import require_finite
from .threads import across_threads, join

_SMALL_COUNT = 768
_THREAD_GRAIN = 2048
# cuSOLVER's batched routine is reported to fail above about 32,000 matrices a call.
_CUDA_COUNT = 16384


def _lapack(x: Tensor, vectors: bool) -> tuple[Tensor, ...]:
    return tuple(torch.linalg.eigh(x)) if vectors else (torch.linalg.eigvalsh(x),)


def in_guarded_calls(x: Tensor, vectors: bool) -> tuple[Tensor, ...]:
    """Avoid CUDA's reported faults: huge batches, and non-orthonormal vectors in complex64."""
    wide = x.reshape(-1, *x.shape[-2:]).to(torch.complex128 if x.is_complex() else x.dtype)
    results = [_lapack(piece, vectors) for piece in wide.split(_CUDA_COUNT)]
    pairs = zip(zip(*results), (x.dtype.to_real(), x.dtype))
    return tuple(join(list(parts), x.shape[:-2]).to(dtype) for parts, dtype in pairs)


def _decompose(x: Tensor, vectors: bool) -> tuple[Tensor, ...]:
    if torch.compiler.is_compiling() or x.is_meta:
        return _lapack(x, vectors)
    x = x.detach()
    try:
        if not can_branch(x):
            return in_guarded_calls(x, vectors)
        if small.applies(x, _SMALL_COUNT):
            parts = tuple(part for part in small.eigh(x, vectors) if part is not None)
        else:
            parts = across_threads(functools.partial(_lapack, vectors=vectors), x, _THREAD_GRAIN)
    except torch.linalg.LinAlgError:
        require_finite(x, "The input")
        raise
    if not all_finite(parts[0]):
        require_finite(x, "The input")
    return parts


def eigh(x: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues, in no particular order, and eigenvectors."""
    values, vectors = _decompose(x, True)
    return values, vectors


def eigvalsh(x: Tensor) -> Tensor:
    return _decompose(x, False)[0]


def is_spread(values: Tensor) -> bool:
    """Whether some smallest eigenvalue has lost half its digits to the largest."""
    least = torch.finfo(values.dtype).eps ** 0.55
    return bool((values.amin(-1) < least * values.amax(-1)).any())


def refined(values: Tensor, vectors: Tensor | None, root: Tensor) -> tuple[Tensor, Any]:
    """The eigenpairs of root·rootᴴ again, from an SVD, which spans twice the digits.

    A matrix whose root is not finite keeps the pairs that it had.
    """
    usable = root.isfinite().flatten(-2).all(-1, keepdim=True)
    left, singular, _ = torch.linalg.svd(root.masked_fill(~usable.unsqueeze(-1), 0))
    if vectors is not None:
        vectors = torch.where(usable.unsqueeze(-1), left.to(vectors.dtype), vectors)
    return torch.where(usable, singular.square().to(values.dtype), values), vectors
