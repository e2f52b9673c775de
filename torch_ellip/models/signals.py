"""Covariances of trials whose channels may be linearly dependent."""

from typing import Any

import torch
from torch import Tensor

from ..distributions.constraints import require_finite_vectors
from ..estimators.signals import signal_covariance
from ..families import Family, Gaussian
from ..linalg.basics import congruence, hermitian, trace
from ..linalg.defects import independent_channels
from ..linalg.factor import whitener


def trial_covariances(
    signals: Tensor, family: Family | None, location: Any, shrinkage: Any
) -> Tensor:
    """``(N, channels, times)`` to ``(N, channels, channels)``; the compound Gaussian for no family.

    A robust fit is made on the independent channels and mapped back, so that an average reference
    changes nothing but the rank.
    """
    require_finite_vectors(signals, "X")
    if type(family) is Gaussian:
        return signal_covariance(signals, family, location, shrinkage)
    mixing = None
    if len(signals) and not isinstance(shrinkage, str) and shrinkage == 0:
        wide = signals.to(torch.promote_types(signals.dtype, torch.float64))
        plain = signal_covariance(wide, Gaussian(), location, 0.0)
        pooled = (plain / trace(plain).clamp_min(1e-300)[:, None, None]).sum(0)
        channels = independent_channels(pooled, signals.dtype)
        if 0 < len(channels) < len(pooled) < signals.shape[-1]:
            inverse = whitener(pooled[channels][:, channels])
            mixing = (inverse @ pooled[channels]).mH @ inverse
            signals = signals[:, channels]
    result = signal_covariance(signals, family, location, shrinkage, "X")
    return result if mixing is None else hermitian(congruence(mixing.to(result.dtype), result))
