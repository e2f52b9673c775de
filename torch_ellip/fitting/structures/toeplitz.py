"""Scatters of stationary series."""

import math
from typing import Any

import torch
from torch import Tensor

from ...linalg.basics import (
    apply_to_rows,
    diagonal,
    gram,
    hermitian,
    identity_like,
    product,
    real_product,
)
from ...linalg.eigen import eigh
from ...linalg.factor import unwhiten
from ..samples import Frame
from .base import Proposal, Structure, among, curvature, newton_step, shape_residual

_LENGTHS = tuple(2.0 ** (k / 2) for k in range(0, -12, -1))
# A step this short needs no search, whose gains would be lost in rounding.
_SHORT = 0.02
_RELEASING_TURNS = 10
# This much of Fisher's matrix keeps a nearly singular Hessian from setting the direction.
_DAMPING = 0.02


def _waves(p: int, device: torch.device) -> Tensor:
    """``(p, 2p − 1)``. Real multiples of their outer products span the Toeplitz matrices."""
    counts = torch.arange(2 * p - 1, dtype=torch.float64, device=device)
    return (2j * math.pi / (2 * p - 1) * counts[:p, None] * counts).exp()


def _powers(x: Tensor, tapered: bool) -> Tensor:
    """Those of the nearest Toeplitz matrix; or the periodogram, which is never negative."""
    p, places = x.shape[-1], torch.arange(x.shape[-1], device=x.device)
    waves, lengths = _waves(p, x.device), p if tapered else p - (places[:, None] - places).abs()
    return real_product(waves, (x / lengths).to(waves.dtype) @ waves).sum(-2) / (2 * p - 1)


def _combined(waves: Tensor, powers: Tensor, like: Tensor) -> Tensor:
    found = hermitian(product(waves * powers.unsqueeze(-2), waves.mH))
    return found if like.is_complex() else found.real


def _bounded_step(matrices: tuple[Tensor, Tensor], gradient: Tensor, room: Tensor) -> Tensor:
    """Newton's step, in which no power falls by more than its ``room``."""
    scales, turn = diagonal(matrices[1]), 0
    free = gradient < room * scales
    # Powers near their bound move on their own, which keeps the matrix definite (Bertsekas, 1982).
    matrix = among(
        free, curvature(*matrices, free) + _DAMPING * matrices[1], torch.diag_embed(scales)
    )
    while True:
        forced = -room.masked_fill(free, 0)
        step = forced + newton_step(matrix, gradient + apply_to_rows(matrix, forced), free)
        changed = free & (step < -room)
        # Freeing powers again can cycle, and holding them cannot.
        if (turn := turn + 1) < _RELEASING_TURNS:
            changed |= ~free & (gradient + apply_to_rows(matrix, step) < 0)
        if not changed.any():
            return step
        free = free ^ changed


@torch.no_grad()
def _best_length(change: Tensor, whitened: Tensor) -> Tensor:
    """Of a step from I along ``change``, for the Gaussian likelihood of ``whitened``."""
    lengths = change.real.new_ones(len(change))
    (far,) = (torch.linalg.matrix_norm(change) > _SHORT).nonzero(as_tuple=True)
    if len(far):
        values, vectors = eigh(change[far].nan_to_num(0, 0, 0))
        powers = real_product(vectors, product(whitened[far], vectors)).sum(-2, keepdim=True)
        # No step goes more than nearly to a singular matrix.
        tried = values.new_tensor(_LENGTHS) / (values.amin(-1, keepdim=True) / -0.99).clamp_min(1)
        moved = 1 + tried.unsqueeze(-1) * values.unsqueeze(-2)
        losses = (moved.log() + powers / moved).sum(-1)
        lengths[far] = tried.gather(-1, losses.argmin(-1, keepdim=True)).squeeze(-1)
    return lengths[:, None]


class Toeplitz(Structure):
    """Σᵢⱼ depends only on i − j: that of a stationary series, or of a uniform linear array.

    With p samples or fewer, the likelihood can favour a nearly singular matrix. The fit then keeps
    to those whose spectrum, at 2p − 1 even frequencies, is nowhere negative.

    Example:
        >>> X = torch.randn(30, 6, dtype=torch.float64)
        >>> fit = te.fit_elliptical(X, te.Tyler(), structure=te.structures.Toeplitz())
        >>> torch.allclose(fit.scatter[1:, 1:], fit.scatter[:-1, :-1])
        True

    Reference:
        Y. Sun, P. Babu and D. P. Palomar, "Robust estimation of structured covariance matrix for
        heavy-tailed elliptical distributions", IEEE Transactions on Signal Processing, 2016.
    """

    def rank_for(self, count: Tensor, p: int) -> Tensor:
        """1 where the spectrum is held."""
        return (count <= p + 1e-6).long()

    def freedom(self, p: int, c: int, rank: Any) -> int:
        return 1 + c * (p - 1)

    def start(self, scatter: Tensor, rank: Any) -> Proposal:
        waves = _waves(scatter.shape[-1], scatter.device)
        return _combined(waves, _powers(scatter, tapered=True), scatter), None

    def residual(self, whitened: Tensor, frame: Frame, rank: Any) -> Proposal:
        """Newton's step in the waves' powers, in which the Hessian is nearly diagonal."""
        waves, excess = _waves(whitened.shape[-1], whitened.device), shape_residual(whitened)
        waves = frame.whitener.to(waves.dtype) @ waves
        overlaps = gram(waves.detach())
        misfits = product(waves.mH, product(excess.to(waves.dtype), waves))
        fisher = real_product(overlaps, overlaps)
        hessian = fisher + 2 * real_product(overlaps, misfits.detach())
        # Rounding, long steps and the offsets of a gradient all lead away from the structure.
        powers = _powers(unwhiten(frame.whitener), tapered=False)
        powers = torch.where(rank > 0, powers.clamp_min(0), powers)
        room = powers.masked_fill(rank == 0, torch.inf)
        step = _bounded_step((hessian, fisher), -diagonal(misfits), room)
        length = _best_length(_combined(waves, step, whitened), excess + identity_like(excess))
        return shape_residual(_combined(waves, powers + length * step, whitened)), None
