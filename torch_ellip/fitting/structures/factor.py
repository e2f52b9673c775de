"""A few factors, and noise of its own in each channel."""

import math
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ...linalg.basics import diagonal, identity_like, product, real_product
from ...linalg.defects import correlation
from ...linalg.eigenpairs import eigenpairs
from ..samples import Frame
from .base import Proposal, curvature, newton_step
from .low_rank import Ranked, leading, stands_out

# The likelihood can rise until a channel has no noise of its own. It keeps this share.
_LEAST_LOG_SHARE = math.log(1e-6)
_STEPS_TO_A_RANK = 3


class _Whitened(NamedTuple):
    """The eigenpairs of a correlation matrix over its noise, and which of them are factors."""

    values: Tensor
    vectors: Tensor
    active: Tensor

    @classmethod
    def of(cls, correlations: Tensor, logs: Tensor, rank: Tensor) -> Self:
        scales = (logs / -2).exp()
        values, vectors = eigenpairs(correlations * scales.unsqueeze(-1) * scales.unsqueeze(-2))
        return cls(values, vectors, leading(values, rank) & (values > 1))

    def weighted(self, weights: Tensor) -> Tensor:
        return product(self.vectors * weights.unsqueeze(-2), self.vectors.mH)

    @torch.no_grad()
    def curvatures(self) -> tuple[Tensor, Tensor]:
        """The Hessian in the noises' logs, with the factors at their best, and Fisher's matrix."""
        values, vectors, rest = self.values, self.vectors, (~self.active).to(self.values.dtype)
        projector = self.weighted(rest)
        hessian = real_product(projector, self.weighted(values * rest))
        for k in range(int(self.active.any(0).sum())):
            own, vector = values[:, k, None], vectors[..., k, None]
            coupling = (own + values) * (1 - values) / (own - values).clamp_min(1e-9)
            coupled = self.weighted(coupling * rest * self.active[:, k, None])
            hessian += real_product(vector * vector.mH, coupled)
        return hessian, real_product(projector, projector)


def _improved(correlations: Tensor, logs: Tensor, rank: Tensor) -> Tensor:
    """Newton's step in the logs of the channels' shares of noise (Jöreskog, 1967)."""
    at = _Whitened.of(correlations, logs, rank)
    squares = real_product(at.vectors, at.vectors)
    gradient = (squares * ((1 - at.values) * ~at.active).unsqueeze(-2)).sum(-1)
    free = (logs > _LEAST_LOG_SHARE) | (gradient < 0)
    step = newton_step(curvature(*at.curvatures(), free), gradient, free)
    step = step / step.detach().abs().amax(-1, keepdim=True).clamp_min(1)
    return (logs + step).clamp(_LEAST_LOG_SHARE, 1)


def _first_logs(correlations: Tensor, rank: Tensor) -> Tensor:
    """What the leading components leave of each channel."""
    at = _Whitened.of(correlations, torch.zeros_like(diagonal(correlations)), rank)
    return diagonal(at.weighted(at.values * ~at.active)).clamp_min(1e-3).log()


class Factor(Ranked):
    """Σ = L·Lᴴ + D, where L has ``rank`` columns and D is diagonal: returns, or unequal sensors.

    No channel's unit matters. With no rank, it adds factors while what they leave has an
    eigenvalue that noise could not give. See ``fit.rank``.
    """

    def freedom(self, p: int, c: int, rank: Any) -> Any:
        return p + rank + c * rank * (2 * p - rank - 1) / 2

    def units(self, logs: Tensor) -> Tensor:
        return logs

    def amplification(self, frame: Frame) -> Tensor | float:
        return 0.0 if frame.latent is None else 8 * (-frame.latent).exp().sum(-1)

    def chosen_rank(self, scatter: Tensor, count: Tensor) -> Tensor:
        correlations, p, c = correlation(scatter), scatter.shape[-1], 1 + scatter.is_complex()
        logs = torch.zeros_like(diagonal(scatter))
        rank, going = torch.zeros_like(count, dtype=torch.long), torch.ones_like(count).bool()
        while True:
            values = _Whitened.of(correlations, logs, rank).values
            # A model with more parameters than a dense one cannot be identified.
            room = self.freedom(p, c, rank + 1) <= p + c * p * (p - 1) / 2
            if not (going := going & room & stands_out(values, count).gather(-1, rank)).any():
                return rank
            logs = _first_logs(correlations, rank := rank + going)
            for _ in range(_STEPS_TO_A_RANK):
                logs = _improved(correlations, logs, rank)

    def nearer(self, scatter: Tensor, frame: Frame, rank: Any) -> Proposal:
        scales = diagonal(scatter).sqrt()
        correlations = scatter / (scales.unsqueeze(-1) * scales.unsqueeze(-2))
        logs = _first_logs(correlations, rank) if frame.latent is None else frame.latent
        at = _Whitened.of(correlations, logs := _improved(correlations, logs, rank), rank)
        found = at.weighted((at.values - 1) * at.active) + identity_like(scatter)
        scales = scales * (logs / 2).exp()
        return found * scales.unsqueeze(-1) * scales.unsqueeze(-2), logs.detach()
