"""The weighted Fréchet mean of positive definite matrices."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .._arrays import as_shares, as_tensor, broadcast_shapes, double_dtype, require_square
from ..errors import ConvergenceError, InputError, first
from ..linalg.basics import (
    diagonal,
    hermitian,
    real_entries,
    sandwich,
    traceless,
    unpack_hermitian,
)
from ..linalg.defects import is_hermitian, rounding_tolerance
from ..linalg.factor import checked_cholesky, nudge, unwhiten, whitener
from ..linalg.functions import matrix_function
from ..linalg.spectra import Exp, Log
from ..solver.collective import Ranks
from ..solver.implicit import adjoint_of, refuse_transforms, root_offset
from ..solver.loop import Progress, either, iterate, secant_length, take


class _Karcher(NamedTuple):
    """Gradient descent in the frame of the current whitener, with secant step lengths."""

    points: Tensor
    share: Tensor

    def select(self, index: Tensor) -> Self:
        return take(self, index)

    def logarithms(self, inverse: Tensor) -> Tensor:
        return matrix_function(sandwich(self.points, inverse.mH), Log())

    def average(self, matrices: Tensor) -> Tensor:
        return (matrices * self.share[..., None, None]).sum(1)

    def start(self, inverse: Tensor, tolerance: Tensor) -> Progress:
        logarithms = self.logarithms(inverse)
        # The Hessian's eigenvalues are h·coth h, h half a gap between log eigenvalues.
        spread = real_entries(traceless(logarithms)).square().sum(-1) * self.share
        half_gap = (spread.sum(-1) / (2 * inverse.shape[-1])).sqrt().clamp_min(1e-8)
        mean = self.average(logarithms)
        residual = vector_norm(real_entries(mean), dim=-1)
        return Progress(inverse, residual, tolerance, (mean, half_gap.tanh() / half_gap))

    def step(self, progress: Progress, count: int) -> Progress:
        last, length = progress.memory
        shape = traceless(last)
        # The scale's step is exact.
        move = torch.addcmul(last, shape, (length - 1)[:, None, None])
        inverse = whitener(matrix_function(move, Exp())).bmm(progress.answer)
        mean = self.average(self.logarithms(inverse))
        residual = vector_norm(real_entries(mean), dim=-1)
        fall = real_entries(shape - traceless(mean))
        length = (length * secant_length(real_entries(shape), fall, 0.5)).clamp_max(1)
        # A step that overshoots is undone, and the secant has then at least halved the next.
        moved, undone = (inverse, residual, mean), (progress.answer, progress.residual, last)
        inverse, residual, mean = either(
            residual < progress.residual, lambda: moved, lambda: undone
        )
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
    wide = torch.where(share[..., None, None] > 0, wide, torch.eye(p, device=wide.device))
    pivots = diagonal(checked_cholesky(wide.detach(), "points")).square()
    if (skew := ~is_hermitian(wide, rounding_tolerance(points.dtype))).any():
        raise InputError(f"{first('points', skew)} is not symmetric (Hermitian). Symmetrize it.")
    live = _Karcher(wide.reshape(-1, count, p, p), share.expand(*batch, count).reshape(-1, count))
    fixed = _Karcher(live.points.detach(), live.share.detach())

    with torch.no_grad():
        # The mean's determinant is the geometric mean of the determinants.
        log_scale = pivots.log().mean(-1).reshape(-1, count)
        relative = (log_scale - (log_scale * fixed.share).sum(-1, keepdim=True)).exp()
        start = whitener(fixed.average(fixed.points / relative[..., None, None]))
        amplification = (diagonal(wide) / pivots).amax(-1).reshape(-1, count) * fixed.share
        default = 1e-8 if points.dtype.to_real() == torch.float64 else 1e-5
        tolerance = (amplification.sum(-1) * p * 1e-15).clamp_min(default if tol is None else tol)
        outcome = iterate(fixed, fixed.start(start, tolerance), max_iter)
    if not outcome.converged.all():
        raise ConvergenceError(
            f"The Fréchet mean of {first('points', ~outcome.converged.view(batch))} did not "
            f"converge in {max_iter} iterations. Raise max_iter or tol."
        )

    inverse = outcome.answer
    if torch.is_grad_enabled() and (wide.requires_grad or share.requires_grad):

        def equation(offset: Tensor) -> Tensor:
            moved = nudge(outcome.answer, unpack_hermitian(offset, outcome.answer))
            return real_entries(fixed.average(fixed.logarithms(moved)))

        value = real_entries(hermitian(live.average(live.logarithms(inverse))))
        offset = root_offset(value, adjoint_of(equation, tolerance.unsqueeze(-1), Ranks()), Ranks())
        inverse = nudge(inverse, unpack_hermitian(offset, inverse))
    return unwhiten(inverse).to(points.dtype).view(*batch, p, p)
