"""Tests of matrices that do not depend on any channel's units."""

import torch
from torch import Tensor

from ..errors import InputError, first
from .basics import diagonal, largest_entry, real_product
from .eigen import eigvalsh
from .factor import checked_cholesky, cholesky, failed, whitener
from .fusion import fused


def rounding_tolerance(dtype: torch.dtype) -> float:
    """The relative asymmetry put down to rounding.

    It is wide in double precision, because such matrices were often computed in single.
    """
    eps = torch.finfo(dtype).eps
    return 1e-5 if eps < 1e-10 else max(1e-4, 8 * eps)


def correlation(x: Tensor) -> Tensor:
    """Scale to a unit diagonal. A zero row stays zero; a negative diagonal entry gives NaN."""
    entries = diagonal(x)
    scale = (entries + torch.finfo(entries.dtype).tiny).rsqrt_()
    return (x * scale.unsqueeze(-1)).mul_(scale.unsqueeze(-2))


def asymmetry(x: Tensor) -> Tensor:
    """The largest entry of x − xᴴ."""
    difference = x - x.mH
    # Real parts come in pairs of opposite sign.
    return largest_entry(difference) if x.is_complex() else difference.amax((-2, -1))


def is_hermitian(x: Tensor, tolerance: float) -> Tensor:
    """For matrices with a positive diagonal."""
    return asymmetry(correlation(x.detach())) <= tolerance


@fused(2)
def are_positive_definite(x: Tensor) -> Tensor:
    return is_hermitian(x, rounding_tolerance(x.dtype)) & ~failed(cholesky(x.detach()))


@fused(2)
def factorize(x: Tensor, name: str, validate: bool, rounding: float | None = None) -> Tensor:
    """The Cholesky factor, which also serves to enforce ``are_positive_definite``."""
    if not validate:
        return cholesky(x)
    factor = checked_cholesky(x, name)
    skew = ~is_hermitian(x, rounding or rounding_tolerance(x.dtype))
    if skew.any():
        raise InputError(f"{first(name, skew)} is not symmetric (Hermitian). Symmetrize it.")
    return factor


def singular_condition(dtype: torch.dtype, p: int) -> float:
    """The ``condition`` beyond which a matrix of this type cannot be told from a singular one."""
    return 1 / max(2 * torch.finfo(dtype).eps, 8 * p * torch.finfo(torch.float64).eps)


@fused(2, 2)
def condition(factor: Tensor, inverse: Tensor) -> Tensor:
    """The sum of Σᵢᵢ·(Σ⁻¹)ᵢᵢ for Σ = factor·factorᴴ: how much Σ amplifies rounding."""
    variances = real_product(factor, factor).sum(-1)
    return variances.mul_(real_product(inverse, inverse).sum(-2)).sum(-1)


def rank(x: Tensor, dtype: torch.dtype) -> Tensor:
    """How many directions of a semidefinite matrix stand clear of this type's rounding."""
    values = eigvalsh(correlation(x).nan_to_num(0.0, 0.0, 0.0))
    return (values * singular_condition(dtype, x.shape[-1]) > 4).sum(-1)


def independent_channels(x: Tensor, dtype: torch.dtype) -> list[int]:
    """The channels of one semidefinite matrix that earlier channels do not determine."""
    vectors = torch.linalg.eigh(correlation(x).nan_to_num(0.0, 0.0, 0.0)).eigenvectors
    null = vectors[:, : len(x) - int(rank(x, dtype))]
    dropped = set()
    # Eliminate on the null space: each of its directions removes the last channel that has a
    # real part in it.
    for _ in range(null.shape[1]):
        size = torch.linalg.vector_norm(null, dim=1)
        channel = int((size > 0.05 * size.max()).nonzero()[-1])
        row = null[channel] / size[channel]
        null = null - torch.outer(null @ row.conj(), row)
        dropped.add(channel)
    return [channel for channel in range(len(x)) if channel not in dropped]


def channel_mixing(x: Tensor, channels: Tensor | list[int]) -> Tensor:
    """The matrix that gives all of x's channels from its ``independent_channels``."""
    inverse = whitener(x[channels][:, channels])
    return (inverse @ x[channels]).mH @ inverse
