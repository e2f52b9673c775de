"""The tail of weighted scores, taken as exponential: its quantiles, and what lies beyond it."""

import math

import torch
from torch import Tensor

from ..estimators.median import weighted_quantiles

# The chance that a clean set loses a member as gross.
_CHANCE = 0.01
# A tail is fitted to this many scores at least, and to this many times the share that is asked for.
_TAIL, _TIMES_THE_RATE = 10, 4


def effective_count(share: Tensor) -> float:
    return float(share.sum().square() / share.square().sum())


def tapered(scores: Tensor, share: Tensor, reach: float) -> Tensor:
    """The shares, which fall with the cube of each score beyond ``reach`` times the median."""
    limit = reach * weighted_quantiles(scores, share, 0.5)
    found = torch.where(scores > limit, share * (limit / scores) ** 3, share)
    return found / found.sum()


def _scales_to(chance: float, count: float) -> float:
    """What an exponential exceeds with this chance, over its mean as ``count`` others give it."""
    return count * (chance ** (-1 / count) - 1)


def without_gross(scores: Tensor, share: Tensor) -> Tensor:
    """The shares, with 0 for each score that the tail of the lower ones could not reach.

    The set grows from the lower half, so a burst is left out until it is nearly the majority.
    """
    count = effective_count(share)
    if count < _TAIL:
        return share
    # At first about a sixth of the scores lie between the two quantiles.
    reach = _scales_to(_CHANCE / count / 0.5, count / 6) / math.log(0.5 / 0.2)
    kept = scores <= weighted_quantiles(scores, share, 0.55)
    while True:
        middle, upper = weighted_quantiles(scores, share * kept, 0.5, 0.8)
        # Ties, as between repeats of one matrix, show no spread.
        more = kept | (scores <= middle + reach * (upper - middle)) | (upper == middle)
        if torch.equal(more, kept):
            return share * kept / (share * kept).sum()
        kept = more


def upper_quantile(scores: Tensor, share: Tensor, rate: float) -> float:
    """What a new score exceeds at this ``rate``, allowing for the error of the fitted tail."""
    count = effective_count(share)
    size = min(max(_TAIL, _TIMES_THE_RATE * rate * count), count / 2)
    start = weighted_quantiles(scores, share, 1 - size / count)
    excess = (scores - start).clamp_min(0) @ share * count / size
    return float(start + excess * _scales_to(rate * (count + 1) / (size + 1), size))
