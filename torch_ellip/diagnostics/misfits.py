"""The law of a Wishart matrix's misfit: −log of Mauchly's sphericity, about a centre."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..distributions.densities import bartlett_shapes
from ..linalg.basics import (
    factor_logdet,
    field_size,
)
from ..linalg.factor import cholesky
from .common import forms_and_logdet


def misfits(S: Tensor, fit: Any) -> tuple[Tensor, Tensor]:
    """The q and the misfit of ``checked_matrices``. A singular matrix's is infinite."""
    q, logdet = forms_and_logdet(S, fit)
    own, p = factor_logdet(cholesky(S)).nan_to_num(-math.inf), S.shape[-1]
    return q, p * (q / (field_size(S) * p)).clamp_min(1e-300).log() + logdet - own


def misfit_cumulant(k: int, n: Tensor, p: int, c: int) -> Tensor:
    """The cumulant of order k + 1, about the true centre."""
    shapes, half = bartlett_shapes(n, p, c), c * n * p / 2
    value = (-1) ** (k + 1) * (shapes.polygamma(k).sum(-1) - p ** (k + 1) * half.polygamma(k))
    return value if k else value - p * math.log(p)


def fitted_misfit(n: Tensor, count: Any, p: int, c: int) -> Tensor:
    """The mean misfit of ``count`` matrices about the centre that is fitted to them."""
    return misfit_cumulant(0, n, p, c) - misfit_cumulant(0, n * count, p, c)


def trace_inflation(total: Tensor, p: int, c: int) -> Tensor:
    """E tr(Σ̂⁻¹Σ)/p, for a centre of ``total`` degrees of freedom."""
    return total / (total - p - (2 - c)).clamp_min(1)


def excess_of_new(total: Tensor, p: int, c: int) -> Tensor:
    """How much the error of such a centre adds to the mean misfit of a new matrix."""
    mean_logdet = (
        bartlett_shapes(total, p, c).digamma() - (c * total / 2).log().unsqueeze(-1)
    ).sum(-1)
    # The second term is the gap between the log of the mean trace and the mean of its log.
    return p * trace_inflation(total, p, c).log() - 1 / (c * total) + mean_logdet


def solve_degrees(mean: Callable[[Tensor], Any], observed: Tensor, p: int) -> Tensor:
    """The n at which a ``mean`` of misfits, which falls as n grows, is the one ``observed``."""
    excess = torch.ones_like(observed)
    for _ in range(12):
        # Such a mean is nearly inverse to n − p + 1, at both ends.
        excess = (excess * (mean(excess + (p - 1)) / observed)).clamp(1e-3, 1e9)
    return excess + (p - 1)


def misfit_survival(misfit: Tensor, first: Tensor, second: Tensor, third: Tensor) -> Tensor:
    """By the shifted gamma law that has these three cumulants."""
    scale = third / (2 * second)
    shape = second / scale.square()
    return torch.special.gammaincc(shape, (shape + (misfit - first) / scale).clamp_min(0))
