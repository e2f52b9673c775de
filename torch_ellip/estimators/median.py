"""Medians and quantiles of weighted samples, on one rank or over all."""

import numpy as np
import torch
from torch import Tensor

from ..linalg.basics import can_branch
from ..solver.collective import Ranks

# A Gaussian's standard deviation over its median absolute deviation.
DEVIATION = 1.4826


def weighted_median(values: Tensor, sample_weight: Tensor | None) -> Tensor:
    """``(..., 1)``: the least positive value with half the weight at or below it."""
    if sample_weight is None:
        # NumPy sorts short rows ten times as fast.
        quick = can_branch(values) and not values.requires_grad
        ordered = torch.from_numpy(np.sort(values.numpy())) if quick else values.sort(-1).values
        count = values.shape[-1]
        if quick and count and ordered[..., 0].all():
            return ordered[..., (count - 1) // 2, None]
        return ordered.gather(-1, count - 1 - ordered.count_nonzero(-1)[..., None] // 2)
    return weighted_quantiles(values, (values > 0) * sample_weight, 0.5)


def shared_median(values: Tensor, sample_weight: Tensor | None, ranks: Ranks) -> Tensor:
    """The same over all ranks, by sums alone: positive floats are ordered as their bits are."""
    bits = values.detach().double().view(torch.int64)
    mass = (values > 0).double() * (1 if sample_weight is None else sample_weight.detach())
    half = ranks.sum(mass.sum(-1, keepdim=True)) / 2
    median = torch.zeros_like(half, dtype=torch.int64)
    for bit in reversed(range(63)):
        below = ranks.sum((mass * (bits < median + (1 << bit))).sum(-1, keepdim=True))
        median += (below < half) * (1 << bit)
    chosen = (bits == median) & (mass > 0)
    total = ranks.sum(values.masked_fill(~chosen, 0).sum(-1, keepdim=True))
    return total / ranks.sum(chosen.sum(-1, keepdim=True))


def weighted_quantiles(values: Tensor, shares: Tensor, *levels: float) -> Tensor:
    """``(..., levels)``: the first value of the last axis where the shares reach each level."""
    ordered, order = values.sort(-1)
    mass = shares.expand_as(values).gather(-1, order)
    reached = mass.cumsum(-1) / mass.sum(-1, keepdim=True)
    places = torch.stack([(reached < level).sum(-1) for level in levels], -1)
    return ordered.gather(-1, places.clamp_max(values.shape[-1] - 1))
