"""Artefacts among covariances, by their distance from a robust centre.

With l the log eigenvalues of a whitened matrix and U its eigenvectors, its energy is U·l²·Uᴴ. The
statistic is tr(M⁻¹·energy), for the mean energy M, so a direction counts as seldom as it varies.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from ..estimators.quick_center import ROUGH
from ..linalg.basics import add_identity, frobenius_inner, gram, trace
from ..linalg.factor import whitener
from ..linalg.fusion import fused
from .inputs import model_inputs
from .subspace import Training, prepare_training
from .tails import effective_count, tapered, upper_quantile, without_gross
from .tangent import from_eigenpairs, log_eigenpairs

# Artefacts add power, and chance mostly takes it away, so a loss of power counts this much less.
_QUIET = 0.1
# A matrix counts less in the mean energy beyond this multiple of the median statistic.
_REACH = 4.0
# Energy that is only rounding, and the share of a mean energy that keeps it definite.
_LEAST_ENERGY, _RIDGE = 1e-12, 1e-3
# Fewer matrices than this cannot say how far a usual one lies from the rest.
FEWEST = 4
# Gross artefacts of a smaller share do not move the robust centre enough to fit it again.
_NEGLIGIBLE = 0.02


@fused(2, 2)
def _energies(x: Tensor, frame: Tensor, filling: float) -> Tensor:
    logs, vectors = log_eigenpairs(x, frame, filling)
    squares = logs.square()
    return from_eigenpairs(squares.where(logs > 0, _QUIET * squares) + _LEAST_ENERGY, vectors)


def _metric(mean: Tensor) -> Tensor:
    return gram(whitener(add_identity(mean, trace(mean) * (_RIDGE / mean.shape[-1]))))


@fused(2, 2, 0)
def _held_out(energy: Tensor, mean: Tensor, share: Tensor) -> Tensor:
    """A training matrix's statistic, had it drawn neither the centre nor the mean energy to it."""
    others = _metric(mean - energy * share[..., None, None])
    return frobenius_inner(others, energy) / (1 - share)


class Detector(NamedTuple):
    """A fitted detector.

    Attributes:
        p: the size of its input.
        channels: the independent channels, on which it works.
        center, whitener: the robust centre on those channels, and a W with W·center·Wᴴ = I.
        filling: the multiple of the centre, at a matrix's own size, that fills a null space.
        metric: M⁻¹.
        offset: the score below which a matrix is an artefact.
    """

    p: int
    channels: Tensor
    center: Tensor
    whitener: Tensor
    filling: float
    metric: Tensor
    offset: float

    def score_samples(self, X: Any) -> Tensor:
        """−log(statistic / channels), which is near 0 for a usual matrix, and −∞ for no data."""
        inputs = model_inputs(X, self.p, self.channels, self.center)
        energies = _energies(inputs.covariances, self.whitener, self.filling)
        statistics = frobenius_inner(energies, self.metric)
        return inputs.restored(-(statistics / len(self.channels)).log(), -math.inf)


def _about_its_center(training: Training) -> tuple[Tensor, Tensor, Tensor]:
    frame = whitener(center := training.center(ROUGH))
    return center, frame, _energies(training.given, frame, training.filling())


@torch.no_grad()
def fit_detector(X: Any, sample_weight: Any, rate: float, fewest: int = FEWEST) -> Detector:
    """From fewer than ``FEWEST`` matrices, if that is allowed, it passes all that hold data."""
    if not 0 < rate <= 0.5:
        raise InputError(f"false_alarm_rate must lie in (0, 0.5]; got {rate}.")
    training = prepare_training(X, sample_weight, 1)
    if len(training.share) < fewest:
        raise InputError(
            f"X has {len(training.share)} matrices that hold data, and a detector needs {fewest}. "
            "Pass more, or collect them with partial_fit."
        )
    center, frame, energies = _about_its_center(training)
    share = without_gross(trace(energies).sqrt(), training.share)
    if training.share[share == 0].sum() > _NEGLIGIBLE:
        center, frame, energies = _about_its_center(training._replace(share=share))
    statistics, offset = trace(energies), -math.inf
    for _ in range(2):
        near = tapered(statistics, share, _REACH)
        mean = torch.tensordot(near.to(energies.dtype), energies, 1)
        statistics = frobenius_inner(energies, metric := _metric(mean))
    if effective_count(share) > FEWEST - 1:
        # Heavy tails make a log size nearly exponential, and so the statistic's root.
        roots = (_held_out(energies, mean, near) / len(center)).sqrt()
        offset = -2 * math.log(upper_quantile(roots, without_gross(roots, share), rate))
    fields = training.channels, center, frame, training.filling(), metric, offset
    return Detector(training.p, *fields)
