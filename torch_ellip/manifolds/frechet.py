"""The weighted Fréchet mean of positive definite matrices."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .._arrays import as_shares, as_tensor, broadcast_shapes, double_dtype, require_square
from ..errors import ConvergenceError, InputError, first
from ..linalg.basics import (
    diagonal,
    factor_logdet,
    frobenius_inner,
    gram,
    hermitian,
    hermitian_congruence,
    product,
    real_entries,
    traceless,
    unpack_hermitian,
)
from ..linalg.defects import factorize, rounding_tolerance
from ..linalg.factor import cholesky, invert_lower, nudge, unwhiten, whitener
from ..linalg.functions import matrix_function
from ..linalg.fusion import fused
from ..linalg.spectra import Exp, Log, Power
from ..solver.collective import Ranks
from ..solver.implicit import adjoint_of, refuse_transforms, root_offset
from ..solver.loop import Progress, choose, iterate, take


@fused(2, 2, 0)
def _weighted_logarithms(points: Tensor, inverse: Tensor, share: Tensor) -> Tensor:
    return matrix_function(hermitian_congruence(inverse, points), Log()) * share[..., None, None]


@fused(2, 0)
def _summary(points: Tensor, share: Tensor, tolerance: float) -> tuple[Tensor, ...]:
    """Weighted: each shape, its inverse, the log of its size, and how it amplifies rounding."""
    factor = factorize(points, "points", True, tolerance)
    inverse, log_size = invert_lower(factor), factor_logdet(factor) / points.shape[-1]
    precision, size = gram(inverse), log_size.exp()
    amplification = (diagonal(points) / diagonal(factor).square()).amax(-1)
    shapes = points * (share / size)[..., None, None], precision * (share * size)[..., None, None]
    return *shapes, share * log_size, share * amplification


@fused(2, 2, 0)
def _start(mean: Tensor, mean_inverse: Tensor, log_size: Tensor) -> tuple[Tensor, Tensor]:
    """The whitener of the midpoint of the arithmetic and harmonic means, and a first step length.

    The midpoint is right to second order in the spread, and the mean's determinant is known.
    """
    factor = cholesky(hermitian(mean))
    gap = hermitian_congruence(factor.mH, mean_inverse)
    inverse = product(whitener(matrix_function(gap, Power(-0.5))), invert_lower(factor))
    log_unit = factor_logdet(inverse) / mean.shape[-1] + log_size
    # The Hessian's eigenvalues are h·coth h, h half a gap between log eigenvalues.
    square = (factor_logdet(cholesky(gap)) / (2 * mean.shape[-1])).clamp_min(0)
    return inverse * (log_unit / -2).exp()[..., None, None], (1 + square * (2 / 3)).rsqrt()


@fused(2, 2, 0)
def _moved(inverse: Tensor, mean: Tensor, length: Tensor) -> Tensor:
    # The scale's step is exact.
    move = torch.addcmul(mean, traceless(mean), (length - 1)[..., None, None])
    return product(whitener(matrix_function(move, Exp())), inverse)


@fused(2, 2, 2, 2, 0)
def _judged(
    inverse: Tensor, mean: Tensor, old_inverse: Tensor, old_mean: Tensor, length: Tensor
) -> tuple[Tensor, ...]:
    """The better of two points, its mean logarithm and residual, and the secant's next length."""
    shape = traceless(old_mean)
    fall = shape - traceless(mean)
    secant = frobenius_inner(shape, fall) / frobenius_inner(fall, fall)
    new, old = (inverse, mean, _norm(mean)), (old_inverse, old_mean, _norm(old_mean))
    # A step that overshoots is undone, and the secant has then at least halved the next.
    return *choose(new[2] < old[2], new, old), (
        length * torch.where(secant > 0, secant, 0.5)
    ).clamp_max(1)


def _norm(x: Tensor) -> Tensor:
    return frobenius_inner(x, x).sqrt()


class _Karcher(NamedTuple):
    """Gradient descent in the frame of the current whitener, with secant step lengths."""

    points: Tensor
    share: Tensor

    def select(self, index: Tensor) -> Self:
        return take(self, index)

    def mean_logarithm(self, inverse: Tensor) -> Tensor:
        return _weighted_logarithms(self.points, inverse.unsqueeze(1), self.share).sum(1)

    def start(self, inverse: Tensor, length: Tensor, tolerance: Tensor) -> Progress:
        mean = self.mean_logarithm(inverse)
        return Progress(inverse, _norm(mean), tolerance, (mean, length))

    def step(self, progress: Progress, count: int) -> Progress:
        inverse = _moved(progress.answer, *progress.memory)
        found = inverse, self.mean_logarithm(inverse)
        inverse, mean, residual, length = _judged(*found, progress.answer, *progress.memory)
        return Progress(inverse, residual, progress.tolerance, (mean, length))


def frechet_mean(points: Any, weights: Any, tol: float | None, max_iter: int) -> Tensor:
    refuse_transforms(points)
    points = as_tensor(points, "points")
    require_square(points.shape, "points")
    if points.ndim < 3 or not points.shape[-3]:
        raise InputError(f"points must have shape (..., K, p, p); got {tuple(points.shape)}.")
    count, p = points.shape[-3:-1]
    share = as_shares(weights, count, points.device)
    batch = broadcast_shapes(points=points.shape[:-3], weights=share.shape[:-1])
    wide = points.to(double_dtype(points.dtype))
    if weights is not None:
        wide = torch.where(share[..., None, None] > 0, wide, torch.eye(p, device=wide.device))
    live = _Karcher(wide.reshape(-1, count, p, p), share.expand(*batch, count).reshape(-1, count))
    fixed = _Karcher(live.points.detach(), live.share.detach())

    with torch.no_grad():
        parts = _summary(wide, share, rounding_tolerance(points.dtype))
        *means, amplification = (
            x.flatten(0, len(batch)).unflatten(0, fixed.share.shape).sum(1) for x in parts
        )
        del parts
        default = 1e-8 if points.dtype.to_real() == torch.float64 else 1e-5
        tolerance = (amplification * (p * 1e-15)).clamp_min(default if tol is None else tol)
        outcome = iterate(fixed, fixed.start(*_start(*means), tolerance), max_iter)
    if not outcome.converged.all():
        raise ConvergenceError(
            f"The Fréchet mean of {first('points', ~outcome.converged.view(batch))} did not "
            f"converge in {max_iter} iterations. Raise max_iter or tol."
        )

    inverse = outcome.answer
    if torch.is_grad_enabled() and (wide.requires_grad or share.requires_grad):

        def equation(offset: Tensor) -> Tensor:
            moved = nudge(outcome.answer, unpack_hermitian(offset, outcome.answer))
            return real_entries(fixed.mean_logarithm(moved))

        value = real_entries(hermitian(live.mean_logarithm(inverse)))
        offset = root_offset(value, adjoint_of(equation, tolerance.unsqueeze(-1), Ranks()), Ranks())
        inverse = nudge(inverse, unpack_hermitian(offset, inverse))
    return unwhiten(inverse).to(points.dtype).view(*batch, p, p)
