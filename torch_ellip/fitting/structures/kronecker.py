"""Scatters that are a product over two axes."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ...errors import InputError
from ...linalg.basics import gram, hermitian
from ...linalg.factor import whitener
from ..samples import Frame
from .base import Proposal, Structure


class Kronecker(Structure):
    """Σ = A ⊗ B, of sizes ``p1`` and ``p2``: a sample is a p1×p2 array, flattened by rows.

    It suits antennas by pulses, or channels by times.

    Example:
        >>> X = torch.randn(30, 6, dtype=torch.float64)
        >>> fit = te.fit_elliptical(X, te.Tyler(), structure=te.structures.Kronecker(2, 3))
        >>> first, second = fit.scatter[:3, :3], fit.scatter[3:, 3:]
        >>> torch.allclose(first / first[0, 0], second / second[0, 0], atol=1e-6)
        True

    Reference:
        Y. Sun, P. Babu and D. P. Palomar, "Robust estimation of structured covariance matrix for
        heavy-tailed elliptical distributions", IEEE Transactions on Signal Processing, 2016.
    """

    def __init__(self, p1: int, p2: int) -> None:
        if not all(isinstance(p, Integral) and p >= 1 for p in (p1, p2)):
            raise InputError(f"p1 and p2 must be positive integers; got {p1!r} and {p2!r}.")
        self.p1, self.p2 = int(p1), int(p2)

    def check(self, p: int) -> None:
        if p != self.p1 * self.p2:
            raise InputError(f"{self} needs {self.p1 * self.p2} channels, and the data has {p}.")

    def fewest(self, p: int) -> int:
        return -(-max(self.p1, self.p2) // min(self.p1, self.p2))

    def freedom(self, p: int, c: int, rank: Any) -> int:
        return sum(k + c * k * (k - 1) // 2 for k in (self.p1, self.p2)) - 1

    def units(self, logs: Tensor) -> Tensor:
        table = logs.unflatten(-1, (self.p1, self.p2))
        return (table.mean(-1, keepdim=True) + table.mean(-2, keepdim=True)).flatten(-2)

    def nearer(self, scatter: Tensor, frame: Frame, rank: Any) -> Proposal:
        """The best A for the frame's B, and then the best B for that A."""
        blocks = scatter.reshape(-1, self.p1, self.p2, self.p1, self.p2)
        # The Cholesky factor of a product is the product of the factors.
        precision = gram(frame.whitener[:, : self.p2, : self.p2])
        left = hermitian(torch.einsum("biajc,bca->bij", blocks, precision))
        right = hermitian(torch.einsum("biajc,bji->bac", blocks, gram(whitener(left)))) / self.p1
        return (left[:, :, None, :, None] * right[:, None, :, None]).reshape(scatter.shape), None
