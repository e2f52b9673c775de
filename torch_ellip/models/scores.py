"""Log-likelihoods of many covariances under a few centres."""

from torch import Tensor

from ..families import DensityGenerator
from ..families.base import SMALLEST_FORM
from ..linalg.basics import factor_logdet, field_size, real_entries
from ..linalg.factor import whitener


def precisions_and_logdets(centers: Tensor) -> tuple[Tensor, Tensor]:
    inverse = whitener(centers)
    return inverse.mH @ inverse, -factor_logdet(inverse)


def forms_and_scores(
    traces: Tensor, logdets: Tensor, like: Tensor, n: float, family: DensityGenerator
) -> tuple[Tensor, Tensor]:
    """From tr(Σ⁻¹C) and log det Σ: q, and the part of the log-density of n·C that depends on Σ."""
    c, p = field_size(like), like.shape[-1]
    q = (traces.double() * (c * n)).clamp_min(SMALLEST_FORM)
    return q, family.log_h(q, q.new_full((), c * p * n)) - c * n / 2 * logdets.double()


def class_scores(
    covariances: Tensor, precisions: Tensor, logdets: Tensor, n: float, family: DensityGenerator
) -> Tensor:
    """``(..., N, classes)`` scores in float64, by one product."""
    traces = real_entries(covariances) @ real_entries(precisions).mT
    logdets = logdets.unsqueeze(-2) if logdets.ndim > 1 else logdets
    return forms_and_scores(traces, logdets, precisions, n, family)[1]


def center_scores(
    covariances: Tensor, centers: Tensor, n: float, family: DensityGenerator
) -> Tensor:
    return class_scores(covariances, *precisions_and_logdets(centers), n, family)
