"""Products with many long rows, shaped so that BLAS uses every thread."""

import math

import torch
from torch import Tensor

_FOLDED_ENTRIES = 2**18


def _folds(rows: Tensor) -> int:
    """BLAS may leave one long, thin product on one thread, but it shares out a batch."""
    large = rows.shape[0] == 1 and rows.is_cpu and rows.numel() >= _FOLDED_ENTRIES
    return math.gcd(rows.shape[1], torch.get_num_threads()) if large else 1


def dot_rows(vectors: Tensor, rows: Tensor) -> Tensor:
    """``(B, 1, m)`` against each of the rows ``(B, K, m)``, as ``(B, 1, K)``."""
    if (folds := _folds(rows)) == 1:
        return vectors.bmm(rows.mT)
    return vectors.expand(folds, 1, -1).bmm(rows[0].unflatten(0, (folds, -1)).mT).view(1, 1, -1)


def combine_rows(weights: Tensor, rows: Tensor) -> Tensor:
    """The sum of the rows ``(B, K, m)`` with weights ``(B, 1, K)``, as ``(B, 1, m)``.

    The problems may share their rows, ``(1, K, m)``.
    """
    if len(rows) < len(weights):
        return (weights.squeeze(1) @ rows[0]).unsqueeze(1)
    if (folds := _folds(rows)) == 1:
        return weights.bmm(rows)
    return weights.reshape(folds, 1, -1).bmm(rows[0].unflatten(0, (folds, -1))).sum(0, True)


def inner_products(a: Tensor, b: Tensor) -> Tensor:
    """a·bᵀ for long rows ``(B, m, K)``."""
    if (folds := _folds(a.mT)) == 1:
        return a.bmm(b.mT)
    left, right = (x[0].unflatten(1, (folds, -1)).transpose(0, 1) for x in (a, b))
    return left.bmm(right.mT).sum(0, True)
