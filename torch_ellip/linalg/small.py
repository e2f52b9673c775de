"""Factorizations of many tiny matrices, as arithmetic on one whole-batch tensor per entry.

This serves devices with no kernels. At p ≤ 4 a library spends its time on the call, not the matrix.
"""

import torch
from torch import Tensor

from .basics import real_product

_LEAST_COUNT = 512


def applies(x: Tensor) -> bool:
    p = x.shape[-1]
    return p <= 4 and not torch.compiler.is_compiling() and x.numel() >= _LEAST_COUNT * p * p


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
