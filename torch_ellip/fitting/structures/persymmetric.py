"""Scatters that are symmetric about the antidiagonal too."""

from typing import Any

from torch import Tensor

from ..samples import Frame
from .base import Proposal, Structure


class Persymmetric(Structure):
    """Σ = J·Σᵀ·J, for the reversal J: that of a symmetric array, or of evenly spaced pulses.

    It needs half the samples of a dense scatter.

    Example:
        >>> X = torch.randn(30, 6, dtype=torch.float64)
        >>> fit = te.fit_elliptical(X, te.Tyler(), structure=te.structures.Persymmetric())
        >>> torch.allclose(fit.scatter, fit.scatter.flip(0, 1))
        True
    """

    def fewest(self, p: int) -> int:
        return (p + 1) // 2

    def freedom(self, p: int, c: int, rank: Any) -> int:
        return p * (p + 1) // 2 if c == 2 else (p + 1) ** 2 // 4

    def units(self, logs: Tensor) -> Tensor:
        return (logs + logs.flip(-1)) / 2

    def nearer(self, scatter: Tensor, frame: Frame, rank: Any) -> Proposal:
        return (scatter + scatter.mT.flip(-2, -1)) / 2, None
