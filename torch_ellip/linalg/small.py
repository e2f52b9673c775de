"""Factorizations of many tiny matrices, as arithmetic on one whole-batch tensor per entry.

This serves devices with no kernels. At p ≤ 4 a library spends its time on the call, not the matrix.
"""

import itertools

import torch
from torch import Tensor

from .basics import real_product

# Fewer matrices do not repay the many operations, each of which is a launch on a GPU.
_LEAST_ON_CPU, _LEAST_ELSEWHERE = 512, 2**16
# Jacobi's sweeps that reach double precision, for each p.
_SWEEPS = {1: 0, 2: 1, 3: 5, 4: 7}


def applies(x: Tensor, count: int | None = None) -> bool:
    p, count = x.shape[-1], count or (_LEAST_ON_CPU if x.is_cpu else _LEAST_ELSEWHERE)
    return p <= 4 and not torch.compiler.is_compiling() and x.numel() >= count * p * p


def _entries(x: Tensor) -> list[list[Tensor]]:
    p = x.shape[-1]
    flat = x.reshape(-1, p * p).T.contiguous().unbind()
    return [list(flat[i * p : (i + 1) * p]) for i in range(p)]


def _lower_matrix(rows: list[list[Tensor]], like: Tensor) -> Tensor:
    zero = like.new_zeros(rows[0][0].shape)
    flat = [entry for row in rows for entry in row + [zero] * (len(rows) - len(row))]
    return torch.stack(flat).T.to(like.dtype).contiguous().view(like.shape)


def cholesky(x: Tensor) -> Tensor:
    """The lower factor. Its last entry is NaN where x is not positive definite."""
    a = _entries(x)
    rows: list[list[Tensor]] = []
    inverse_pivots: list[Tensor] = []
    for i in range(len(a)):
        row: list[Tensor] = []
        pivot = a[i][i].real
        for j in range(i):
            entry = a[i][j]
            for k in range(j):
                entry = torch.addcmul(entry, row[k], rows[j][k].conj(), value=-1)
            row.append(entry * inverse_pivots[j])
            pivot = pivot - real_product(row[j], row[j])
        inverse_pivots.append(pivot.rsqrt())
        rows.append([*row, pivot * inverse_pivots[i]])
    return _lower_matrix(rows, x)


def invert_lower(factor: Tensor) -> Tensor:
    a = _entries(factor)
    rows: list[list[Tensor]] = []
    for i in range(len(a)):
        inverse_pivot = a[i][i].real.reciprocal()
        negated = -inverse_pivot
        row = []
        for j in range(i):
            entry = a[i][j] * rows[j][j]
            for k in range(j + 1, i):
                entry = torch.addcmul(entry, a[i][k], rows[k][j])
            row.append(entry * negated)
        rows.append([*row, inverse_pivot])
    return _lower_matrix(rows, factor)


def _rotate(first: Tensor, second: Tensor, cosine: Tensor, sine: Tensor) -> None:
    kept = first * sine
    first.mul_(cosine).addcmul_(second, sine.conj(), value=-1)
    second.mul_(cosine).add_(kept)


def eigh(x: Tensor) -> tuple[Tensor, Tensor]:
    """By a fixed number of Jacobi's sweeps, so it never waits. It reads the lower triangle."""
    p = x.shape[-1]
    flat = (x.tril() + x.tril(-1).mH).reshape(-1, p, p)
    identity = torch.eye(p, dtype=x.dtype, device=x.device).expand_as(flat)
    # The matrix lies above its eigenvectors, so that one rotation turns the columns of both.
    both = torch.cat([flat, identity], 1).permute(1, 2, 0).contiguous()
    tiny = torch.finfo(x.dtype).tiny
    for i, j in list(itertools.combinations(range(p), 2)) * _SWEEPS[p]:
        off, gap = both[i, j], (both[j, j].real - both[i, i].real) / 2
        tangent = off / (torch.hypot(gap, off.abs()) + gap.abs()).clamp_min(tiny).copysign(gap)
        cosine = real_product(tangent, tangent).add_(1).rsqrt_()
        sine = tangent * cosine
        _rotate(both[:, i], both[:, j], cosine, sine)
        _rotate(both[i], both[j], cosine, sine.conj())
        # Rounding would leave it unequal to its mirror image.
        both[i, j].zero_()
        both[j, i].zero_()
    values = both[:p].diagonal(0, 0, 1).real.reshape(x.shape[:-1])
    return values, both[p:].permute(2, 0, 1).reshape(x.shape)
