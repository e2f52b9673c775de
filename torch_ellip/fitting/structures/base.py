"""What every structure offers.

A structure maps a weighted sum to a better scatter of its kind. The engine steps toward that as it
would toward the sum, so one equation serves the step, the stopping rule and the gradient.
"""

from typing import Any

import torch
from torch import Tensor

from ...linalg.basics import (
    diagonal,
    hermitian_congruence,
    identity_like,
    product,
    unpack_hermitian,
)
from ...linalg.factor import cholesky, failed, invert_lower, nudge, whitener
from ...linalg.fusion import fused
from ..samples import Frame

# A scatter, and whatever else the structure wants back in the next ``Frame.latent``.
Proposal = tuple[Tensor, Tensor | None]


@fused(2)
def shape_residual(whitened: Tensor) -> Tensor:
    return whitened / diagonal(whitened).mean(-1)[..., None, None] - identity_like(whitened)


@fused(2, 2, 2)
def _step(current: Tensor, residual: Tensor, length: Tensor) -> Tensor:
    return product(whitener(torch.addcmul(identity_like(residual), residual, length)), current)


class Structure:
    """A set of scatters that holds every positive multiple of each.

    ``rank``, ``(B, 1)``, is the one number by which it may differ between problems.
    """

    is_dense = False

    def check(self, p: int) -> None:
        """Raise if it cannot have p channels."""

    def fewest(self, p: int) -> int:
        """With fewer vectors there is no estimate."""
        return 1

    def rank_for(self, count: Tensor, p: int) -> Tensor | None:
        """For problems of ``count`` vectors. None if it has none, or must see the data."""
        return None

    def freedom(self, p: int, c: int, rank: Any) -> Any:
        """The number of its real parameters."""
        raise NotImplementedError

    def units(self, logs: Tensor) -> Tensor:
        """Of the channels' log scales ``(B, p)``, the part that can be divided out."""
        return torch.zeros_like(logs)

    def amplification(self, frame: Frame) -> Tensor | float:
        """How much its own work amplifies rounding, beyond the scatter's condition."""
        return 0.0

    def start(self, scatter: Tensor, rank: Any) -> Proposal:
        """An allowed scatter near a weighted sum."""
        return self.nearer(scatter, Frame(identity_like(scatter).expand_as(scatter)), rank)

    def nearer(self, scatter: Tensor, frame: Frame, rank: Any) -> Proposal:
        """An allowed scatter that gives the sum a higher Gaussian likelihood than the frame's."""
        raise NotImplementedError

    def residual(self, whitened: Tensor, frame: Frame, rank: Any) -> Proposal:
        """The change of shape that a whitened, weighted sum asks for. It is 0 at a solution."""
        scatter = hermitian_congruence(invert_lower(frame.whitener), whitened)
        found, latent = self.nearer(scatter, frame, rank)
        return shape_residual(hermitian_congruence(frame.whitener, found)), latent

    def step(self, current: Tensor, residual: Tensor, length: Tensor) -> Tensor:
        """The next whitener. A length of 1 is the plain fixed-point step."""
        return _step(current, residual, length)

    def nudge(self, current: Tensor, entries: Tensor) -> Tensor:
        """``step`` to first order, by the residual that has these ``real_entries``."""
        return nudge(current, unpack_hermitian(entries, current))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={x}' for k, x in vars(self).items())})"


def among(free: Tensor, matrix: Tensor, other: Tensor | None = None) -> Tensor:
    """With ``other``, or the identity, in the rows and columns that are not ``free``."""
    other = identity_like(matrix) if other is None else other
    return matrix.where(free.unsqueeze(-1) & free.unsqueeze(-2), other)


@torch.no_grad()
def curvature(hessian: Tensor, fisher: Tensor, free: Tensor) -> Tensor:
    """The Hessian, or Fisher's matrix where that is not positive definite."""
    # Parameters that the data cannot tell apart leave Fisher's singular.
    fisher = fisher + 1e-10 * torch.diag_embed(diagonal(fisher))
    return torch.where(failed(cholesky(among(free, hessian)))[:, None, None], fisher, hessian)


def newton_step(matrix: Tensor, gradient: Tensor, free: Tensor) -> Tensor:
    inverse = whitener(among(free, matrix))
    return -product(inverse.mT, product(inverse, (gradient * free).unsqueeze(-1))).squeeze(-1)
