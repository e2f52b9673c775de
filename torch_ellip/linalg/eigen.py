"""The Hermitian eigendecomposition, by the fastest safe route. Nothing here is differentiable."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from . import small
from .factor import require_finite

_SMALL_COUNT = 1024
# Entries that repay the start of one more thread.
_THREAD_ENTRIES = 8192
# cuSOLVER's batched routine is reported to fail above about 32,000 matrices a call.
_CUDA_COUNT = 16384


def _lapack(x: Tensor, vectors: bool) -> tuple[Tensor, ...]:
    return tuple(torch.linalg.eigh(x)) if vectors else (torch.linalg.eigvalsh(x),)


def in_guarded_calls(flat: Tensor, vectors: bool) -> list[tuple[Tensor, ...]]:
    """Avoid CUDA's reported faults: huge batches, and non-orthonormal vectors in complex64."""
    dtypes = (flat.dtype.to_real(), flat.dtype)
    wide = torch.complex128 if flat.is_complex() else flat.dtype
    return [
        tuple(part.to(dtype) for part, dtype in zip(_lapack(piece.to(wide), vectors), dtypes))
        for piece in flat.split(_CUDA_COUNT)
    ]


def _across_threads(flat: Tensor, vectors: bool, threads: int) -> list[tuple[Tensor, ...]]:
    own, *others = flat.chunk(threads)
    # The pool lives for one call: a lasting one would be dead in a forked worker.
    with ThreadPoolExecutor(len(others)) as pool:
        futures = [pool.submit(_lapack, piece, vectors) for piece in others]
        return [_lapack(own, vectors), *(future.result() for future in futures)]


def _decompose(x: Tensor, vectors: bool) -> tuple[Tensor, ...]:
    if torch.compiler.is_compiling() or x.is_meta:
        return _lapack(x, vectors)
    x = x.detach()
    if small.applies(x, _SMALL_COUNT):
        return tuple(part for part in small.eigh(x, vectors) if part is not None)
    p = x.shape[-1]
    threads = min(torch.get_num_threads(), x.numel() // max(p * p, _THREAD_ENTRIES))
    try:
        if x.is_cuda:
            pieces = in_guarded_calls(x.reshape(-1, p, p), vectors)
        elif threads > 1:
            pieces = _across_threads(x.reshape(-1, p, p), vectors, threads)
        else:
            return _lapack(x, vectors)
    except torch.linalg.LinAlgError:
        require_finite(x, "The input")
        raise
    values = torch.cat([piece[0] for piece in pieces]).view(x.shape[:-1])
    if not vectors:
        return (values,)
    return values, torch.cat([piece[1].mT for piece in pieces]).view(x.shape).mT


def eigh(x: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues, in no particular order, and eigenvectors."""
    values, vectors = _decompose(x, True)
    return values, vectors


def eigvalsh(x: Tensor) -> Tensor:
    return _decompose(x, False)[0]
