"""Scores of covariances under class centres that no artefact in a few directions can sway.

A matrix is compared with a centre through the log eigenvalues of centre⁻¹·matrix. Their mean is its
size, and the rest is its shape. An eigenvalue that is implausible under every class is an artefact,
such as a source or a dead channel, and is left out for all the classes alike.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..estimators.median import DEVIATION, weighted_quantiles
from ..linalg.basics import can_branch, hermitian_congruence
from ..linalg.eigen import eigvalsh
from ..linalg.fusion import fused

# An artefact lies this many deviations beyond the usual extreme. Where extremes have long tails it
# lies beyond nearly all of them too, though training artefacts may not push that past this reach.
_DEVIATIONS, _NEARLY_ALL, _REACH = 3.0, 0.99, 2.0
# The degrees of freedom of the Student law of log sizes.
_SIZE_TAILS = 4.0
# Eigenvalues below this share of the largest are rounding.
_FLOOR = 1e-14
_LOG_NULL = math.log(1e3 * _FLOOR)


def floored_log(values: Tensor) -> Tensor:
    return values.maximum(_FLOOR * values.amax(-1, keepdim=True)).log()


@fused(2, 2)
def _log_values(x: Tensor, frame: Tensor) -> Tensor:
    return floored_log(eigvalsh(hermitian_congruence(frame, x)))


def log_spectra(matrices: Tensor, whiteners: Tensor) -> Tensor:
    """The ascending log eigenvalues of each whitened matrix. The two broadcast."""
    logs = _log_values(matrices, whiteners)
    # NumPy sorts short rows ten times as fast.
    return torch.from_numpy(np.sort(logs.numpy())) if can_branch(logs) else logs.sort(-1).values


def without_null(logs: Tensor) -> Tensor:
    """A direction that holds only rounding takes the least log eigenvalue that was observed."""
    largest = logs.amax(-1, keepdim=True)
    return logs.maximum(logs.where(logs > largest + _LOG_NULL, largest).amin(-1, keepdim=True))


def _median(logs: Tensor) -> Tensor:
    p = logs.shape[-1]
    return (logs[..., p // 2, None] + logs[..., (p - 1) // 2, None]) / 2


@fused(1, 1, 1)
def misfit(logs: Tensor, kept: Tensor | float, kappa: Tensor) -> tuple[Tensor, Tensor]:
    """The shape's divergence, which is near half the sum of its squared logs, and the log size.

    This is the matrix F law's: a Wishart's up to 1/κ times the size, and logarithmic beyond.
    """
    kept = kept * torch.ones_like(logs)
    share = kept / kept.sum(-1, keepdim=True)
    size = (logs * share).sum(-1, keepdim=True)
    ratios = (logs - size).exp()
    for _ in range(2):
        balance = (share * ratios / (1 + kappa * ratios)).sum(-1, keepdim=True) * (1 + kappa)
        step = balance.log() * (1 + kappa)
        size, ratios = size + step, ratios * (-step).exp()
    terms = (1 + 1 / kappa) * ((1 + kappa * ratios) / (1 + kappa)).log() - (logs - size)
    return ((1 + kappa) * terms * kept).sum(-1), size.squeeze(-1)


def _quantile(values: Tensor, share: Tensor, level: float = 0.5) -> Tensor:
    return weighted_quantiles(values, share, level - 1e-9).squeeze(-1)


def _middle_and_spread(values: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    middle = _quantile(values, share)
    return middle, DEVIATION * _quantile((values - middle.unsqueeze(-1)).abs(), share)


def _extremes(logs: Tensor) -> Tensor:
    return (logs[..., [-1, 0]] - _median(logs)).abs().movedim(-1, 0)


def holds_gross_artefact(logs: Tensor, share: Tensor) -> Tensor:
    """Which of ``log_spectra`` ``(N, p)`` go far beyond any limit that ``usual_of`` could set."""
    middle, spread = _middle_and_spread(extremes := _extremes(logs), share)
    return (extremes > (middle + (_DEVIATIONS * spread).clamp_min(2 * _REACH)).unsqueeze(-1)).any(0)


class Usual(NamedTuple):
    """How matrices differ from their own class's centre, as the divergence with this κ sees it."""

    kappa: Tensor
    # The median divergence of a shape, and the centre and spread of the log sizes.
    divergence: Tensor
    size: Tensor
    size_spread: Tensor
    # How far a log eigenvalue may lie above, and below, the median one.
    above: Tensor
    below: Tensor


def usual_of(logs: Tensor, share: Tensor, kappa: Tensor, dimension: int) -> Usual:
    """From the ``log_spectra`` ``(..., N, p)`` of held-out matrices about their own centres."""
    divergences, sizes = misfit(logs, 1.0, kappa[..., None, None])
    extremes = _extremes(logs)
    middle, spread = _middle_and_spread(torch.stack([divergences, sizes, *extremes]), share)
    divergence = middle[0].clamp_min(1e-12)
    # A Wishart's size varies as each direction of its shape does, and no law's varies less.
    least = (2 * divergence / max(dimension, 1) / logs.shape[-1]).sqrt()
    tails = torch.minimum(_quantile(extremes, share, _NEARLY_ALL), middle[2:] + _REACH)
    # A handful of matrices can agree by chance, and two say nothing of the spread.
    margins = _DEVIATIONS * torch.maximum(spread[2:], middle[2:] / max(len(share) - 2, 0.01))
    limits = torch.maximum(middle[2:] + margins, tails)
    return Usual(kappa, divergence, middle[1], torch.maximum(spread[1], least), *limits)


def usual_without_data(divergence: Tensor, dimension: int, p: int) -> Usual:
    """With these the scores follow the affine-invariant distance."""
    spread, none = (2 * divergence / max(dimension, 1) / p).sqrt(), divergence + math.inf
    return Usual(torch.ones_like(divergence), divergence, 0 * divergence, spread, none, none)


@fused(2, 2, 0, 0, 0, 0, 0, 0, 0)
def _scores(logs: Tensor, median: Tensor, precision: Tensor, *numbers: Tensor) -> Any:
    usual = Usual(*(x[..., None] for x in numbers))
    least, most = (logs - median).aminmax(dim=-2)
    ones = torch.ones_like(least)
    kept = ones.masked_fill((least > usual.above) | (most < -usual.below), 0)
    # An artefact is in a few directions. A matrix that is unusual in most is judged whole.
    kept = kept.masked_fill(kept.sum(-1, keepdim=True) < max(2, logs.shape[-1] / 2), 1)
    divergences, sizes = misfit(logs, kept.unsqueeze(-2), usual.kappa.unsqueeze(-1))
    # A matrix that fits no class well is noisier than usual, so it says less.
    noise = (divergences.amin(-1, keepdim=True) / usual.divergence).clamp(1, None)
    weight = precision[..., None] / noise
    of_size = (1 + ((sizes - usual.size) / usual.size_spread).square() / _SIZE_TAILS).log()
    return -weight * divergences - (_SIZE_TAILS + 1) / 2 * of_size, weight * usual.divergence


def spectral_scores(logs: Tensor, usual: Usual, precision: Tensor) -> tuple[Tensor, Tensor]:
    """Log-likelihoods ``(..., N, classes)``, up to a constant, of ``log_spectra`` with those axes.

    Also what a usual divergence costs each matrix, ``(..., N, 1)``. ``usual`` and ``precision``,
    which is c·n/2, have the leading axes.
    """
    return _scores(logs, _median(logs), *(x[..., None] for x in (precision, *usual)))
