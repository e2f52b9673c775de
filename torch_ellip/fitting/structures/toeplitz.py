"""Scatters of stationary series."""

import math
from typing import Any

import torch
from torch import Tensor

from ...linalg.basics import (
    diagonal,
    gram,
    hermitian_congruence,
    identity_like,
    product,
    real_product,
)
from ...linalg.eigen import eigh
from ...linalg.factor import unwhiten
from ..samples import Frame
from .base import Proposal, Structure, newton_step, shape_residual

_LENGTHS = tuple(2.0 ** (k / 2) for k in range(2, -22, -1))
# A step this short needs no search, whose gains would be lost in rounding.
_SHORT = 0.02


def _along_diagonals(x: Tensor, tapered: bool) -> Tensor:
    """Each diagonal's mean; or its sum over p, which keeps x positive semidefinite."""
    p, places = x.shape[-1], torch.arange(x.shape[-1], device=x.device)
    lags = (places[:, None] - places).flatten()
    sums = x.new_zeros(len(x), 2 * p - 1).index_add(1, lags + p - 1, x.flatten(1))
    return (sums[:, lags + p - 1] / (p if tapered else p - lags.abs())).view(x.shape)


def _waves(frame: Tensor) -> Tensor:
    """Whitened. Real multiples of their 2p − 1 outer products span the Toeplitz matrices."""
    p = frame.shape[-1]
    counts = torch.arange(2 * p - 1, dtype=torch.float64, device=frame.device)
    waves = (2j * math.pi / (2 * p - 1) * counts[:p, None] * counts).exp()
    return frame.to(waves.dtype) @ waves


@torch.no_grad()
def _best_length(change: Tensor, whitened: Tensor) -> Tensor:
    """Of a step from I along ``change``, for the Gaussian likelihood of ``whitened``."""
    lengths = change.real.new_ones(len(change))
    (far,) = (torch.linalg.matrix_norm(change) > _SHORT).nonzero(as_tuple=True)
    if len(far):
        values, vectors = eigh(change[far].nan_to_num(0, 0, 0))
        powers = real_product(vectors, product(whitened[far], vectors)).sum(-2, keepdim=True)
        tried = values.new_tensor(_LENGTHS)
        moved = 1 + tried[:, None] * values.unsqueeze(-2)
        losses = (moved.log() + powers / moved).sum(-1).nan_to_num(torch.inf)
        lengths[far] = tried[losses.argmin(-1)]
    return lengths[:, None, None]


class Toeplitz(Structure):
    """Σᵢⱼ depends only on i − j: that of a stationary series, or of a uniform linear array."""

    def freedom(self, p: int, c: int, rank: Any) -> int:
        return 1 + c * (p - 1)

    def start(self, scatter: Tensor, rank: Any) -> Proposal:
        return _along_diagonals(scatter, tapered=True), None

    def residual(self, whitened: Tensor, frame: Frame, rank: Any) -> Proposal:
        """Newton's step in the waves' powers, in which the Hessian is nearly diagonal."""
        waves, excess = _waves(frame.whitener), shape_residual(whitened)
        overlaps = gram(waves.detach())
        misfits = product(waves.mH, product(excess.to(waves.dtype), waves))
        fisher = real_product(overlaps, overlaps)
        hessian = fisher + 2 * real_product(overlaps, misfits.detach())
        powers = newton_step(hessian, fisher, -diagonal(misfits))
        change = product(waves * powers.unsqueeze(-2), waves.mH)
        change = change if whitened.is_complex() else change.real
        change = change * _best_length(change, excess + identity_like(excess))
        # Rounding, and the offsets of a gradient, lead away from the structure.
        member = _along_diagonals(unwhiten(frame.whitener), tapered=False)
        return shape_residual(hermitian_congruence(frame.whitener, member) + change), None
