"""Remove the sampling noise from the differences between class centres."""

from torch import Tensor

from ..estimators.median import DEVIATION
from ..linalg.basics import hermitian, hermitian_congruence
from ..linalg.eigen import eigh
from ..linalg.factor import cholesky, invert_lower
from ..manifolds.frechet import frechet_mean


def denoised(centers: Tensor, levels: Tensor, weights: Tensor) -> Tensor:
    """``(..., classes, p, p)`` to ``(levels, ..., classes, p, p)``, affine equivariantly.

    Against the weighted mean of all classes, most of a centre's log eigenvalues are sampling
    noise and a few are the class. Those within ``level`` robust deviations of their median are
    drawn to it.
    """
    factor = cholesky(frechet_mean(centers, weights, 1e-3, 200)).unsqueeze(-3)
    values, vectors = eigh(hermitian_congruence(invert_lower(factor), centers))
    logs = values.log()
    middle = logs.quantile(0.5, -1, keepdim=True)
    deviation = logs - middle
    noise = DEVIATION * deviation.abs().quantile(0.5, -1, keepdim=True)
    cut = (levels.view(-1, *[1] * logs.ndim) * noise).square()
    kept = deviation * (1 - cut / (deviation.square() + cut).clamp_min(1e-300))
    root = (factor @ vectors) * ((middle + kept) / 2).exp().unsqueeze(-2)
    return hermitian(root @ root.mH)
