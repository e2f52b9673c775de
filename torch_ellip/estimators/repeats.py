"""Rows that occur more than once, as in a bootstrap. A row is left out only with its twins."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..fitting.samples import Samples
from ..fitting.samples.base import joined

_ROUNDING = 1e-13
# Twins' squared distance is below this share of their squared lengths.
_NEAR = 1e-3


class Repeats(NamedTuple):
    """For each sample: the weight of all its equals over its own, and the first one's place."""

    multiples: Tensor
    firsts: Tensor

    @classmethod
    @torch.no_grad()
    def of(cls, samples: Samples) -> Self:
        """Rows are told apart by one irregular combination of their entries, on each rank alone."""
        share = samples.shares()
        probe = torch.arange(1, samples.c * samples.p + 1, dtype=share.dtype, device=share.device)
        keys = joined(((x * probe.sin()[:, None]).sum(1) for x in samples.blocks()), samples.count)
        keys = keys.masked_fill(share == 0, torch.finfo(keys.dtype).max / 2)
        ordered, order = keys.sort(stable=True)
        start = torch.searchsorted(ordered, keys - _ROUNDING * keys.abs())
        stop = torch.searchsorted(ordered, keys + _ROUNDING * keys.abs(), right=True)
        reached = pad(share.gather(-1, order).cumsum(-1), (1, 0))
        multiples = (reached.gather(-1, stop) - reached.gather(-1, start)) / share
        return cls(multiples.where((stop > start + 1) & (share > 0), 1), order.gather(-1, start))

    @classmethod
    @torch.no_grad()
    def of_near(cls, samples: Samples, rows: Tensor) -> Self:
        """Of few rows ``(B, d, K)`` about their location, where twins may differ by some noise."""
        products, share = rows.mT.bmm(rows), samples.shares()
        lengths = products.diagonal(0, -2, -1)
        near = 2 * products >= (1 - _NEAR) * (lengths.unsqueeze(-1) + lengths.unsqueeze(-2))
        mass = near * share.unsqueeze(-2)
        return cls((mass.sum(-1) / share).where(share > 0, 1), (mass > 0).byte().argmax(-1))

    def where(self, flags: Tensor) -> Self:
        """With no repeats in the other problems."""
        places = torch.arange(self.firsts.shape[-1], device=flags.device)
        return type(self)(self.multiples.where(flags, 1), self.firsts.where(flags, places))

    def effective_count(self, samples: Samples) -> Tensor:
        return samples.mean(samples.shares() * self.multiples).reciprocal()
