"""How unusual each matrix is, in its size and in its shape."""

import math

import scipy.special
import torch
from torch import Tensor

from .._arrays import as_tensor
from .._typing import ArrayLike
from ..detection import rx
from ..errors import InputError
from ..estimators import CenterFit, EllipticalFit, WishartFit
from ..estimators.any_rank import outer
from ..estimators.median import DEVIATION, weighted_quantiles
from ..linalg.basics import field_size, shrink
from .common import checked_matrices, family_of
from .misfits import (
    excess_of_new,
    fitted_misfit,
    misfit_cumulant,
    misfit_survival,
    misfits,
    solve_degrees,
    trace_inflation,
)

# The share of the samples that a median absolute deviation is worth.
_EFFICIENCY = 0.37


def _has_shape(n: Tensor, p: int) -> Tensor:
    return (n > p - 1) & (p > 1)


@torch.no_grad()
def tail_probabilities(S: ArrayLike, fit: WishartFit) -> tuple[Tensor, Tensor]:
    """For each matrix ``(..., K)``, the chance of a larger size, and of a shape farther from Σ's.

    Under the fitted law, taken as exact, the two are independent and uniform. The second is NaN
    where matrices have no shape to judge: p = 1, or n ≤ p − 1. Both are NaN for a masked problem.

    Example:
        >>> S = te.EllipticalWishart(10, torch.eye(3), te.StudentT(5)).sample((200,))
        >>> fit = te.fit_wishart(S, 10, te.StudentT(5))
        >>> of_sizes, of_shapes = te.diagnostics.tail_probabilities(S, fit)
        >>> round(float(of_sizes.mean()), 1)
        0.5
    """
    family = family_of(fit)
    S = checked_matrices(S, fit)
    (q, misfit), c, p, n = misfits(S, fit), field_size(S), S.shape[-1], fit.n.double()
    size = family.law(c * n * p).survival(q.clamp_min(0))
    shape = misfit_survival(misfit, *(misfit_cumulant(k, n, p, c) for k in range(3)))
    return size.movedim(0, -1), shape.masked_fill(~_has_shape(n, p), math.nan).movedim(0, -1)


def _widened(tail: Tensor, count: Tensor, freedom: Tensor | None) -> Tensor:
    """A tail probability, given a location from ``count`` samples and a spread of ``freedom``."""
    z = torch.special.ndtri(tail) * (1 + 1 / count).rsqrt()
    if freedom is None:
        return torch.special.ndtr(z)
    value = scipy.special.stdtr(freedom.clamp_min(1).numpy(force=True), z.numpy(force=True))
    # A sample's spread is no guide that far out, where the law's own tail must decide.
    return torch.minimum(torch.as_tensor(value, device=z.device), tail.sqrt())


def _new_cumulants(n: Tensor, count: Tensor, p: int, c: int) -> list[Tensor]:
    """Of a new matrix's misfit, about a centre of ``count`` matrices."""
    total = (n * count).clamp_min(p + 1)
    first, second, third = (misfit_cumulant(k, n, p, c) for k in range(3))
    growth = 1 + (excess := excess_of_new(total, p, c)) / first
    return [first + excess, second * growth**2, third * growth**3]


def _true_degrees(fitted_mean: Tensor, count: Tensor, p: int, c: int) -> Tensor:
    """The n of matrices with this mean misfit about a centre that was fitted to them."""
    count = count.clamp_min(1.01)
    return solve_degrees(lambda n: fitted_misfit(n, count, p, c), fitted_mean, p)


def _under_a_law(q: Tensor, misfit: Tensor, fit: WishartFit) -> tuple[Tensor, Tensor]:
    c, p, n, count = (
        field_size(fit.center),
        fit.center.shape[-1],
        fit.n.double(),
        fit.count.double(),
    )
    size = family_of(fit).law(c * n * p).survival(q.clamp_min(0) / trace_inflation(n * count, p, c))
    estimates_tails = bool(set(fit.estimated) - {"n"})
    size = 2 * _widened(
        torch.minimum(size, 1 - size), count, count / 2 if estimates_tails else None
    )
    if "n" in fit.estimated:
        n = _true_degrees(misfit_cumulant(0, n, p, c), count, p, c)
    shape = misfit_survival(misfit, *_new_cumulants(n, count, p, c))
    if "n" in fit.estimated:
        shape = _widened(shape, count, None)
    return size, shape.masked_fill(~_has_shape(n, p), math.nan)


def _middle_and_spread(values: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    def median(x: Tensor) -> Tensor:
        present = x.masked_fill(shares == 0, math.inf)
        return weighted_quantiles(present, shares, 0.5 - 1e-9, 0.5 + 1e-9).mean(-1)

    middle = median(values)
    return middle, DEVIATION * median((values - middle.unsqueeze(-1)).abs())


def _as_fitted(S: Tensor, fit: WishartFit | CenterFit) -> Tensor:
    """Shrunk as the matrices were that show what is usual."""
    if not fit.shrinkage.nan_to_num(0).any():
        return S
    if not isinstance(fit, CenterFit):
        raise InputError(
            "A shrunk centre is not that of the matrices' law, so it gives no p-values. Fit "
            "without shrinkage, or with fit_center, which needs no law."
        )
    units = 1.0 if fit._units is None else outer(fit._units)
    return shrink(S / units, fit.shrinkage.double()) * units


def _about_a_center(q: Tensor, misfit: Tensor, fit: CenterFit) -> tuple[Tensor, Tensor]:
    """Against the fitted matrices, by laws that match their medians and spreads."""
    c, p, count = field_size(fit.center), fit.center.shape[-1], fit.count.double()
    middle, spread = _middle_and_spread(fit._misfits, fit._shares)
    # A median lies below the mean by a sixth of the third cumulant over the second.
    n = _true_degrees(middle, count, p, c)
    n = _true_degrees(
        middle + misfit_cumulant(2, n, p, c) / (6 * misfit_cumulant(1, n, p, c)), count, p, c
    )
    first, second, third = _new_cumulants(n, count, p, c)
    stretch = (spread.square() / misfit_cumulant(1, n, p, c)).clamp_min(1)
    shape = _widened(
        misfit_survival(misfit, first, second * stretch, third * stretch**2), count / 2, count
    )
    has_shape = middle.isfinite() & (middle > 0) & (p > 1)

    # Singular matrices have about their rank for n, which is at most p.
    n = torch.where(has_shape, n, p)
    level, spread = _middle_and_spread(fit.sizes.double().log(), fit._shares)
    plain = (c * n * p / 2).polygamma(1) * has_shape
    variance = torch.maximum(spread.square(), plain).clamp_min(1e-12)
    # The law of log sizes is normal if they vary as a Wishart's do, and logistic if far more.
    tails = (1 - plain / variance).clamp_min(1e-3).reciprocal()
    gap = ((q / (c * p) / trace_inflation(n * count, p, c)).log() - level).abs()
    arguments = tails.numpy(force=True), tails.numpy(force=True)
    quartile = torch.as_tensor(scipy.special.betaincinv(*arguments, 0.75), device=q.device).logit()
    beyond = (-gap * DEVIATION * quartile * variance.rsqrt()).sigmoid()
    size = torch.as_tensor(
        scipy.special.betainc(*arguments, beyond.numpy(force=True)), device=q.device
    )
    return 2 * _widened(size, count / 2, _EFFICIENCY * count), shape.masked_fill(
        ~has_shape, math.nan
    )


@torch.no_grad()
def outlier_p_values(S: ArrayLike, fit: WishartFit | CenterFit | EllipticalFit) -> Tensor:
    """A p-value for each matrix ``(..., K)``: small if it is too large, too small or misshapen.

    They allow for the error in the fit, so they hold their level for new matrices, and are
    conservative for those that were fitted. A ``fit_center`` result has no law, so matrices are
    judged against the medians and spreads of those that it was fitted to, after any shrinkage.
    For a fit of vectors, S holds new rows ``(..., m, p)``, and the p-value is that of
    ``detection.rx``.

    Example:
        >>> C = te.EllipticalWishart(20, torch.eye(3) / 20).sample((40,))
        >>> C[7, 0, 0] *= 50
        >>> int(te.diagnostics.outlier_p_values(C, te.fit_center(C)).argmin())
        7
    """
    if isinstance(fit, EllipticalFit):
        # It checks the rows, and has the shape to which they broadcast.
        batch = fit.mahalanobis(S).shape
        rows = as_tensor(S, "S").to(fit.scatter.device)
        return rx(rows.expand(*batch, -1).movedim(-2, 0), fit).p_value.movedim(0, -1)
    if not isinstance(fit, WishartFit | CenterFit):
        raise InputError(
            "fit must come from fit_center, fit_wishart, fit_elliptical or fit_compound_gaussian; "
            f"got {type(fit).__name__}. For the pixels of fit_windows, use detection.rx."
        )
    found = misfits(_as_fitted(checked_matrices(S, fit), fit), fit)
    size, shape = (
        _about_a_center(*found, fit) if isinstance(fit, CenterFit) else _under_a_law(*found, fit)
    )
    least = torch.minimum(size, shape)
    return torch.where(shape.isnan(), size, least * (2 - least)).movedim(0, -1)
