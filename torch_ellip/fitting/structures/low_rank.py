"""A few sources in white noise."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ...errors import InputError
from ...linalg.basics import add_identity, product
from ...linalg.eigenpairs import eigenpairs
from ..samples import Frame
from .base import Proposal, Structure

# Tracy and Widom's law passes this about once in a hundred times, for real data.
_MARGIN = 2.0


def stands_out(values: Tensor, count: Tensor) -> Tensor:
    """Which of the falling eigenvalues exceed what noise, at the level of the rest, could give.

    This is the test of Kritchman and Nadler (2008), for ``count`` samples.
    """
    p = values.shape[-1]
    taken = torch.arange(p, dtype=values.dtype, device=values.device)
    rows, columns = (count - taken).clamp_min(1), p - taken
    noise = (values.flip(-1).cumsum(-1).flip(-1) - values) / ((rows - 1) * (columns - 1))
    root = rows.sqrt() + columns.sqrt()
    edge = root.square() + _MARGIN * root * (rows.rsqrt() + columns.rsqrt()) ** (1 / 3)
    return (values > noise * edge) & (2 * (taken + 1) <= count) & (columns > 1)


class Ranked(Structure):
    """A structure with a ``rank``, which None leaves to be chosen for each problem."""

    def __init__(self, rank: int | None = None) -> None:
        if rank is not None and not (isinstance(rank, Integral) and rank >= 0):
            raise InputError(f"rank must be None, or an integer of 0 or more; got {rank!r}.")
        self.rank = rank if rank is None else int(rank)

    def check(self, p: int) -> None:
        if self.rank is not None and self.rank >= p:
            raise InputError(f"{self} needs a rank below the data's {p} channels.")

    def fewest(self, p: int) -> int:
        return 1 + (self.rank or 0)

    def rank_for(self, count: Tensor, p: int) -> Tensor | None:
        return None if self.rank is None else torch.full_like(count, self.rank, dtype=torch.long)

    def chosen_rank(self, scatter: Tensor, count: Tensor) -> Tensor:
        """``(B, 1)``, from a mean of ``count`` outer products."""
        raise NotImplementedError


def leading(values: Tensor, rank: Tensor) -> Tensor:
    return torch.arange(values.shape[-1], device=values.device) < rank


class LowRank(Ranked):
    """Σ = L·Lᴴ + σ²·I, where L has ``rank`` columns: clutter or jammers in thermal noise.

    With no rank, it counts the eigenvalues that noise could not give. See ``fit.rank``.

    Example:
        >>> X = torch.randn(30, 6, dtype=torch.float64)
        >>> fit = te.fit_elliptical(X, te.Tyler(), structure=te.structures.LowRank())
        >>> int(fit.rank)  # these samples are white
        0

    Reference:
        Y. Sun, P. Babu and D. P. Palomar, "Robust estimation of structured covariance matrix for
        heavy-tailed elliptical distributions", IEEE Transactions on Signal Processing, 2016.
    """

    def freedom(self, p: int, c: int, rank: Any) -> Any:
        return 1 + rank + c * rank * (2 * p - rank - 1) / 2

    def chosen_rank(self, scatter: Tensor, count: Tensor) -> Tensor:
        return stands_out(eigenpairs(scatter)[0], count).cumprod(-1).sum(-1, keepdim=True)

    def nearer(self, scatter: Tensor, frame: Frame, rank: Any) -> Proposal:
        values, vectors = eigenpairs(scatter)
        kept = leading(values, rank)
        noise = values.masked_fill(kept, 0).sum(-1, keepdim=True) / (values.shape[-1] - rank)
        sources = product(vectors * ((values - noise) * kept).unsqueeze(-2), vectors.mH)
        return add_identity(sources, noise.squeeze(-1)), None
