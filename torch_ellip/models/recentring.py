"""The congruence that takes a set's robust centre to the identity."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..estimators.quick_center import ROUGH
from ..linalg.basics import frobenius_inner, hermitian_congruence, identity_like, trace
from ..linalg.factor import cholesky, invert_lower
from ..linalg.functions import matrix_function
from ..linalg.spectra import Exp
from .inputs import in_field_of
from .subspace import Training, prepare_training
from .tails import tapered
from .tangent import aligned_whitener, logarithms

# A matrix counts less beyond this multiple of the median distance.
_REACH = 1.2


class Recentring(NamedTuple):
    """A centre on all the channels, its whitener, and its rank."""

    center: Tensor
    whitener: Tensor
    rank: int

    def __call__(self, covariances: Tensor) -> Tensor:
        found = hermitian_congruence(self.whitener, in_field_of(covariances, self.center))
        if self.rank == len(self.center):
            return found
        # Each set has its own null space, which would tell the sets apart.
        null = identity_like(found) - hermitian_congruence(self.whitener, self.center)
        return found + (trace(found) / self.rank)[:, None, None] * null


def _geometric_center(training: Training) -> Tensor:
    """From the robust centre, two steps toward the Fréchet mean of the matrices near it.

    The robust centre is on the scale of the arithmetic mean, and varies more between recordings.
    """
    center = training.center(ROUGH)
    for _ in range(2):
        factor = cholesky(center)
        logs = logarithms(training.given, invert_lower(factor), training.filling())
        share = tapered(frobenius_inner(logs, logs).sqrt(), training.share, _REACH)
        step = matrix_function(torch.tensordot(share.to(logs.dtype), logs, 1), Exp())
        center = hermitian_congruence(factor, step)
    return center


@torch.no_grad()
def fit_recentring(X: Any, sample_weight: Any = None) -> Recentring:
    training = prepare_training(X, sample_weight, 1)
    center, rank = _geometric_center(training), len(training.channels)
    if training.mixing is not None:
        center = hermitian_congruence(training.mixing, center)
    return Recentring(center, aligned_whitener(center, rank), rank)
