"""Vectors with missing entries, which each pass fills in as EM does.

A sample stands for x̂·x̂ᴴ + V/u, where x̂ has the conditional mean in its gaps, V is the conditional
scatter there, and u its weight. That is the exact step for Gaussian, Student and Tyler weights.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._arrays import Array
from ...families.base import SMALLEST_FORM
from ...linalg.basics import field_view, gram, hermitian_congruence, real_view, shrink
from ...linalg.factor import whitener
from .base import Frame, Samples, block_size
from .vectors import Filled, VectorSamples, VectorView

_SECANT_STEPS = 3


def _completed(q: Tensor, missing: Tensor, weight: Callable[[Tensor], Tensor]) -> Tensor:
    """The root of x = q + missing/u(x). One step is exact where 1/u is linear."""
    x = q = q.clamp_min(SMALLEST_FORM)
    for _ in range(_SECANT_STEPS):
        spread, farther = weight(x).reciprocal(), weight(1.001 * x).reciprocal()
        slope = (missing * (farther - spread) / (0.001 * x)).detach().clamp(0, 0.999)
        x = (x + (q + missing * spread - x) / (1 - slope)).maximum(q)
    return x


class GappedVectors(VectorSamples):
    """Until a frame fills them, gaps hold their channel's mean."""

    has_kernel = False
    is_complete = False
    _batched = (*VectorSamples._batched, "missing", "order")

    def _read(self, piece: Array, span: slice) -> Tensor:
        rows = Samples._read(self, piece, span)
        self.missing = rows.isnan()
        # Each sample's missing channels, and then others, up to the most that any sample lacks.
        most = int(self.missing.sum(-1).max()) if rows.numel() else 0
        self.order = (~self.missing).to(torch.uint8).argsort(stable=True)[..., :most]
        seen = self.shares().unsqueeze(-1) * ~self.missing
        sums, mass = (
            self.ranks.sum(x.sum(1, keepdim=True))
            for x in (seen * rows.masked_fill(self.missing | rows.isinf(), 0), seen)
        )
        # A channel that is never seen stays NaN, or shrinkage would invent it.
        means = sums / mass.masked_fill((mass == 0).all(-1, True), 1)
        return real_view(torch.where(self.missing, means, rows)).mT

    def too_few(self, needed: int) -> tuple[Tensor, Tensor] | None:
        """A structure could fit a channel that is seldom seen exactly, as if it had no noise."""
        if needed >= self.p:
            return super().too_few(needed)
        counts = self.ranks.sum(((self.shares() > 0).unsqueeze(-1) & ~self.missing).sum(1)).amin(-1)
        return counts <= needed, counts

    def presence(self) -> Tensor:
        return ~self.missing.mT

    def _conditional(self, rows: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
        """What to add to the centred rows, and the mean conditional scatter of their gaps."""
        problems = torch.arange(self.size, device=self.device)[:, None, None, None]
        pulls, p = rows @ precision.mT, self.p
        length = max(1, block_size(self.device) // max(1, self.size * self.order.shape[-1] ** 2))
        total, moves = precision.new_zeros(self.size, p * p), []
        pieces = self.order, self.missing.gather(-1, self.order), pulls, self.shares()
        for order, gaps, pull, share in zip(*(x.split(length, 1) for x in pieces)):
            both = gaps.unsqueeze(-1) & gaps.unsqueeze(-2)
            block = precision[problems, order.unsqueeze(-1), order.unsqueeze(-2)]
            unit = torch.eye(order.shape[-1], device=self.device)
            inverse = gram(whitener(block.where(both, unit))) * both
            move = -(inverse * pull.gather(-1, order).unsqueeze(-2)).sum(-1)
            moves.append(torch.zeros_like(pull).scatter(-1, order, move))
            places = (order.unsqueeze(-1) * p + order.unsqueeze(-2)).flatten(1)
            total = total.scatter_add(1, places, (inverse * share[..., None, None]).flatten(1))
        return torch.cat(moves, 1), total.view(-1, p, p)

    def filled(self, frame: Frame) -> Filled:
        (block,) = self.centred(frame.origin, frame.offset)
        other = copy.copy(self)
        unseen = torch.zeros_like(frame.whitener)
        if self.order.shape[-1]:
            rows = field_view(block.mT, self.c == 2)
            moves, unseen = self._conditional(rows, gram(frame.whitener))
            other._pieces = [self._pieces[0] + real_view(moves).mT]
        return Filled(other, self.ranks.sum(unseen), self.missing.sum(-1).double())

    def weighed_view(
        self, frame: Frame, shrinkage: Tensor | None, weight: Callable[[Tensor], Tensor]
    ) -> Any:
        samples, unseen, missing = self.filled(frame)
        view = VectorView(samples, frame, shrinkage)
        unseen = unseen if shrinkage is None else shrink(unseen, shrinkage.view(-1))
        forms = _completed(view.forms, self.c * missing.clamp_max(self.p - 1), weight)
        return _GappedView(view, forms, hermitian_congruence(frame.whitener, unseen))


class _GappedView(NamedTuple):
    seen: VectorView
    forms: Tensor
    unseen: Tensor

    def scatter(self, weights: Tensor) -> Tensor:
        return self.seen.scatter(weights) + self.unseen

    def pull(self, weights: Tensor) -> Tensor:
        return self.seen.pull(weights)

    def form_of(self, shift: Tensor) -> Tensor:
        return self.seen.form_of(shift)
