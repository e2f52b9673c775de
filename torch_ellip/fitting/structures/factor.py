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
_TRIES, _ROUNDING = 4, 1e-8


class _Whitened(NamedTuple):
    """A correlation matrix over its noise, by its eigenpairs, and which of them are factors."""

    correlations: Tensor
    rank: Tensor
    # Of each channel's share of noise.
    logs: Tensor
    values: Tensor
    vectors: Tensor
    active: Tensor

    @classmethod
    def of(cls, correlations: Tensor, rank: Tensor, logs: Tensor) -> Self:
        scales = (logs / -2).exp()
        values, vectors = eigenpairs(correlations * scales.unsqueeze(-1) * scales.unsqueeze(-2))
        return cls(correlations, rank, logs, values, vectors, leading(values, rank) & (values > 1))

    def weighted(self, weights: Tensor) -> Tensor:
        return product(self.vectors * weights.unsqueeze(-2), self.vectors.mH)

    @torch.no_grad()
    def loss(self) -> Tensor:
        terms = torch.where(self.active, self.values.log() + 1, self.values)
        return (self.logs + terms).sum(-1, keepdim=True)

    @torch.no_grad()
    def curvatures(self, exact: bool) -> tuple[Tensor, Tensor]:
        """The Hessian in the logs, with the factors at their best, and Fisher's matrix."""
        values, vectors, rest = self.values, self.vectors, (~self.active).to(self.values.dtype)
        projector = self.weighted(rest)
        fisher = real_product(projector, projector)
        if not exact:
            return fisher, fisher
        hessian = real_product(projector, self.weighted(values * rest))
        for k in range(int(self.active.any(0).sum())):
            own, vector = values[:, k, None], vectors[..., k, None]
            coupling = (own + values) * (1 - values) / (own - values).clamp_min(1e-9)
            coupled = self.weighted(coupling * rest * self.active[:, k, None])
            hessian += real_product(vector * vector.mH, coupled)
        return hessian, fisher

    def improved(self, exact: bool = True) -> Self:
        """After Newton's step in the logs (Jöreskog, 1967), shortened until it gains."""
        squares = real_product(self.vectors, self.vectors)
        gradient = (squares * ((1 - self.values) * ~self.active).unsqueeze(-2)).sum(-1)
        free = (self.logs > _LEAST_LOG_SHARE) | (gradient < 0)
        step = newton_step(curvature(*self.curvatures(exact), free), gradient, free)
        length = 1 / step.detach().abs().amax(-1, keepdim=True).clamp_min(1)
        for _ in range(_TRIES):
            logs = (self.logs + length * step).clamp(_LEAST_LOG_SHARE, 1)
            found = self.of(self.correlations, self.rank, logs)
            if not (worse := found.loss() > self.loss() + _ROUNDING).any():
                break
            length = length.where(~worse, length / 3)
        return found

    def leftovers(self) -> Tensor:
        """The logs of what the factors leave of each channel."""
        return self.logs + diagonal(self.weighted(self.values * ~self.active)).clamp_min(1e-3).log()


class Factor(Ranked):
    """Σ = L·Lᴴ + D, where L has ``rank`` columns and D is diagonal: returns, or unequal sensors.

    No channel's unit matters. With no rank, it adds factors while what they leave has an
    eigenvalue that noise could not give. See ``fit.rank``.

    Example:
        >>> X = torch.randn(30, 6, dtype=torch.float64)
        >>> fit = te.fit_elliptical(X, te.Tyler(), structure=te.structures.Factor(1))
        >>> int(fit.rank)
        1

    Reference:
        K. G. Jöreskog, "Some contributions to maximum likelihood factor analysis", Psychometrika,
        1967.
    """

    def freedom(self, p: int, c: int, rank: Any) -> Any:
        return p + rank + c * rank * (2 * p - rank - 1) / 2

    def units(self, logs: Tensor) -> Tensor:
        return logs

    def amplification(self, frame: Frame) -> Tensor | float:
        return 0.0 if frame.latent is None else 8 * (-frame.latent).exp().sum(-1)

    def chosen_rank(self, scatter: Tensor, count: Tensor) -> Tensor:
        correlations, p, c = correlation(scatter), scatter.shape[-1], 1 + scatter.is_complex()
        rank, going = torch.zeros_like(count, dtype=torch.long), torch.ones_like(count).bool()
        at = _Whitened.of(correlations, rank, torch.zeros_like(diagonal(scatter)))
        while True:
            # A model with more parameters than a dense one cannot be identified.
            room = self.freedom(p, c, rank + 1) <= p + c * p * (p - 1) / 2
            if not (going := going & room & stands_out(at.values, count).gather(-1, rank)).any():
                return rank
            rank = rank + going
            at = at._replace(rank=rank, active=leading(at.values, rank) & (at.values > 1))
            at = at.improved(exact=False).improved(exact=False)

    def nearer(self, scatter: Tensor, frame: Frame, rank: Any) -> Proposal:
        scales = diagonal(scatter).sqrt()
        correlations = scatter / (scales.unsqueeze(-1) * scales.unsqueeze(-2))
        if (logs := frame.latent) is None:
            logs = _Whitened.of(correlations, rank, torch.zeros_like(scales)).leftovers()
        at = _Whitened.of(correlations, rank, logs).improved()
        found = at.weighted((at.values - 1) * at.active) + identity_like(scatter)
        scales = scales * (at.logs / 2).exp()
        return found * scales.unsqueeze(-1) * scales.unsqueeze(-2), at.logs.detach()
