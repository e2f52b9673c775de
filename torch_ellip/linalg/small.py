"""Factorizations of many tiny matrices, as arithmetic on one whole-batch tensor per entry.

At p ≤ 4, LAPACK spends its time on the call and not on the matrix.
"""

import itertools

import torch
from torch import Tensor

from .basics import real_product

_MAX_SWEEPS = 16


def applies(x: Tensor, least_count: int) -> bool:
    p = x.shape[-1]
    return p <= 4 and not torch.compiler.is_compiling() and x.numel() >= least_count * p * p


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


def _rotate(left: Tensor, right: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return (cos * left).addcmul_(sin.conj(), right, value=-1), (cos * right).addcmul_(sin, left)


def eigh(x: Tensor, vectors: bool) -> tuple[Tensor, Tensor | None]:
    """Unordered eigenpairs by cyclic Jacobi rotations, which stay accurate at close eigenvalues."""
    p = x.shape[-1]
    limits = torch.finfo(x.dtype)
    flat = x.reshape(-1, p * p).T.contiguous()
    unit = flat.abs().amax(0).clamp_min_(limits.tiny)
    a = (flat * unit.reciprocal()).view(p, p, -1)
    values = [a[i, i].real.clone() for i in range(p)]
    pairs = list(itertools.combinations(range(p), 2))
    upper = {(i, j): a[i, j] for i, j in pairs}
    basis = torch.eye(p, dtype=x.dtype, device=x.device)[..., None].expand(a.shape)
    columns = list(basis.unbind())
    zero, one = torch.zeros_like(flat[0]), torch.ones_like(unit)
    smallest_gap = limits.eps**2

    for sweep in range(_MAX_SWEEPS if pairs else 0):
        for i, j in pairs:
            size = real_product(upper[i, j], upper[i, j])
            half_gap = (values[j] - values[i]).mul_(0.5)
            root = torch.addcmul(size, half_gap, half_gap).sqrt_().clamp_min_(smallest_gap)
            inverse = root.copysign_(half_gap).add_(half_gap).reciprocal_()
            shift = size.mul_(inverse)
            values[i].sub_(shift)
            values[j].add_(shift)
            cos = torch.addcmul(one, shift, inverse).rsqrt_()
            sin = upper[i, j] * inverse.mul_(cos)
            cos = cos.to(x.dtype)
            upper[i, j] = zero
            for k in set(range(p)) - {i, j}:
                left = upper[k, i] if k < i else upper[i, k].conj()
                right = upper[k, j] if k < j else upper[j, k].conj()
                left, right = _rotate(left, right, cos, sin)
                upper[min(k, i), max(k, i)] = left if k < i else left.conj()
                upper[min(k, j), max(k, j)] = right if k < j else right.conj()
            if vectors:
                columns[i], columns[j] = _rotate(columns[i], columns[j], cos, sin)
        if p == 2:
            break
        if sweep >= 2 and not (torch.stack(list(upper.values())).abs() > limits.eps / 4).any():
            break

    eigenvalues = (torch.stack(values) * unit).T.contiguous().view(x.shape[:-1])
    if not vectors:
        return eigenvalues, None
    return eigenvalues, torch.stack(columns, 1).view(p * p, -1).T.contiguous().view(x.shape)
