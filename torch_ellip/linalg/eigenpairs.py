"""Eigenvectors with a derivative, for results that treat equal eigenvalues alike."""

import torch
from torch import Tensor

from .basics import congruence, diagonal, hermitian, product
from .eigen import eigh

# Eigenvalues this near, relative to the largest, are equal but for rounding.
TIED = 1e-13


def eigenpairs(x: Tensor) -> tuple[Tensor, Tensor]:
    """Of Hermitian ``(B, p, p)``, largest first. A lost problem rides along as NaN."""
    fixed = x.detach()
    lost = ~fixed.sum((-2, -1)).isfinite()
    values, vectors = eigh(fixed.masked_fill(lost[:, None, None], 0))
    values, order = values.masked_fill(lost[:, None], torch.nan).sort(-1, descending=True)
    vectors = vectors.gather(-1, order.unsqueeze(-2).expand_as(vectors))
    if not (x.requires_grad and torch.is_grad_enabled()):
        return values, vectors
    change = congruence(vectors.mH, hermitian(x - fixed))
    gaps = values.unsqueeze(-2) - values.unsqueeze(-1)
    turns = gaps.reciprocal().masked_fill(gaps.abs() <= TIED * values[:, :1, None], 0)
    return values + diagonal(change), vectors + product(vectors, change * turns)
