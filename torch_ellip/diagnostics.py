"""How far to trust a Wishart fit. Everything is batched like the fit."""

import dataclasses
import math
from typing import Any, NamedTuple

import scipy.special
import torch
from torch import Tensor

from ._arrays import (
    as_array,
    as_companion,
    as_tensor,
    broadcast_shapes,
    double_dtype,
    require_square,
    stored_dtype,
)
from .distributions import EllipticalWishart
from .distributions.densities import bartlett_shapes
from .errors import InputError, first, require_choice
from .estimators import WishartFit, fit_wishart
from .families import DensityGenerator, Gaussian
from .families.base import Parameter, require_density
from .fitting.samples.matrix_checks import matrix_defects
from .linalg.basics import factor_logdet, field_size, real_entries, trace, traceless
from .linalg.defects import factorize, rounding_tolerance
from .linalg.factor import cholesky, whitener
from .linalg.functions import matrix_function
from .linalg.spectra import Log
from .manifolds.wishart import relative_fisher_weights

__all__ = [
    "ConfidenceRegion",
    "TestResult",
    "change_test",
    "confidence_region",
    "cramer_rao_bound",
    "goodness_of_fit",
    "outlier_p_values",
    "tail_probabilities",
]

_RESAMPLED_ENTRIES = 2**23


class TestResult(NamedTuple):
    """A ``statistic``, and the ``p_value`` of one at least as large."""

    statistic: Tensor
    p_value: Tensor


def _dimension(center: Tensor) -> int:
    p = center.shape[-1]
    return p + field_size(center) * p * (p - 1) // 2


def _chi2_survival(statistic: Tensor, freedom: int) -> Tensor:
    return torch.special.gammaincc(statistic.new_full((), freedom / 2), statistic.clamp_min(0) / 2)


def _family(fit: WishartFit) -> DensityGenerator:
    if not isinstance(fit, WishartFit):
        raise InputError(f"fit must come from fit_wishart; got {type(fit).__name__}.")
    return require_density(fit.family, "A diagnostic").in_double(fit.center.device)


def _information(fit: WishartFit) -> tuple[Tensor, Tensor]:
    """The weights of the traceless and trace parts in the Fisher metric of the whole set."""
    c, p, n = field_size(fit.center), fit.center.shape[-1], fit.n.double()
    shape, scale = (c * n / 2 * w for w in relative_fisher_weights(_family(fit), c * n * p))
    if fit.shrinkage.any():
        raise InputError("A shrunk centre is biased, so this does not hold. Fit without shrinkage.")
    if fit.scale_variance is not None:
        scale = 1 / (p * fit.scale_variance.double())
    return fit.count * shape, fit.count * scale


def cramer_rao_bound(fit: WishartFit, metric: str = "fisher") -> Tensor:
    """The least mean squared distance from an unbiased centre to the true one, for many matrices.

    ``metric`` is "fisher", that of ``EllipticalWishartManifold``, or "affine", that of
    ``PositiveDefinite``. Estimated parameters raise the bound.
    """
    require_choice("metric", metric, ("fisher", "affine"))
    shape, scale = _information(fit)
    if metric == "fisher":
        own_shape, own_scale = _information(dataclasses.replace(fit, scale_variance=None))
        shape, scale = fit.count * shape / own_shape, fit.count * scale / own_scale
    return (_dimension(fit.center) - 1) / shape + 1 / scale


class ConfidenceRegion(NamedTuple):
    """The centres whose ``statistic`` about ``fit.center`` is at most ``threshold``.

    With known parameters the statistic is K times the squared Fisher distance.
    """

    fit: WishartFit
    threshold: float

    def statistic(self, center: Any) -> Tensor:
        fitted = self.fit.center.to(double_dtype(self.fit.center.dtype))
        factor = factorize(
            as_companion(center, "center", fitted.dtype, fitted.device), "center", True
        )
        relative = whitener(fitted) @ factor
        masked = fitted.isnan()[..., :1, :1]
        relative = torch.where(masked, factor, relative)
        logarithm = matrix_function(relative @ relative.mH, Log()).masked_fill(masked, math.nan)
        shape, scale = _information(self.fit)
        spread = real_entries(traceless(logarithm)).square().sum(-1)
        return shape * spread + scale * trace(logarithm).square() / fitted.shape[-1]

    def contains(self, center: Any) -> Tensor:
        return self.statistic(center) <= self.threshold

    def p_value(self, center: Any) -> Tensor:
        return _chi2_survival(self.statistic(center), _dimension(self.fit.center))


def confidence_region(fit: WishartFit, level: float = 0.95) -> ConfidenceRegion:
    """The region that holds the true centre with probability ``level``, for many matrices."""
    if not 0 < level < 1:
        raise InputError(f"level must lie strictly between 0 and 1; got {level}.")
    _information(fit)
    return ConfidenceRegion(fit, float(scipy.special.chdtri(_dimension(fit.center), 1 - level)))


def _checked(S: Any, fit: WishartFit) -> Tensor:
    """Sound matrices in double precision and in the fit's batch shape, with K first."""
    center, given = fit.center, as_array(S, "S")
    S = as_companion(given, "S", double_dtype(center.dtype), center.device)
    if S.ndim < 3 or S.shape[-2:] != center.shape[-2:]:
        p = center.shape[-1]
        raise InputError(f"S must have shape (..., K, {p}, {p}); got {tuple(S.shape)}.")
    batch = broadcast_shapes(S=S.shape[:-3], fit=center.shape[:-2])
    statuses = matrix_defects(S.detach(), rounding_tolerance(stored_dtype(given)))
    if statuses is not None and (statuses := statuses * fit.converged.unsqueeze(-1)).any():
        raise InputError(
            f"{first('S', statuses)} holds NaN or infinity, or is not a Hermitian positive "
            "semidefinite matrix. Remove or repair it."
        )
    return S.expand(*batch, *S.shape[-3:]).movedim(-3, 0)


def _forms(S: Tensor, fit: WishartFit) -> tuple[Tensor, Tensor]:
    """The q of ``_checked`` matrices, and log det Σ."""
    inverse = whitener(fit.center.to(S.dtype))
    traces = torch.einsum("k...i,...i->k...", real_entries(S), real_entries(inverse.mH @ inverse))
    return field_size(S) * traces, -factor_logdet(inverse)


def _shape_survival(statistic: Tensor, n: Tensor, p: int, c: int) -> Tensor:
    """Of −log Mauchly's sphericity, by the shifted gamma law with its first three cumulants."""
    shapes, half = bartlett_shapes(n, p, c), c * n * p / 2
    first, second, third = (
        (-1) ** (k + 1) * (shapes.polygamma(k).sum(-1) - p ** (k + 1) * half.polygamma(k))
        for k in range(3)
    )
    scale = third / (2 * second)
    shape = second / scale.square()
    standard = shape + (statistic - first + p * math.log(p)) / scale
    return torch.special.gammaincc(shape, standard.clamp_min(0))


@torch.no_grad()
def tail_probabilities(S: Any, fit: WishartFit) -> tuple[Tensor, Tensor]:
    """For each matrix ``(..., K)``, the chance of a larger size, and of a shape farther from Σ's.

    Under the fitted law the two are independent and uniform. The second is NaN where matrices
    have no shape to judge: p = 1, or n ≤ p − 1. Both are NaN for a masked problem.
    """
    family = _family(fit)
    S = _checked(S, fit)
    q, logdet = _forms(S, fit)
    c, p, n = field_size(S), S.shape[-1], fit.n.double()
    size = family.law(c * n * p).survival(q.clamp_min(0)).movedim(0, -1)
    own = factor_logdet(cholesky(S)).nan_to_num(-math.inf)
    statistic = p * (q / (c * p)).clamp_min(1e-300).log() + logdet - own
    shape = _shape_survival(statistic, n, p, c).masked_fill((n <= p - 1) | (p == 1), math.nan)
    return size, shape.movedim(0, -1)


def outlier_p_values(S: Any, fit: WishartFit) -> Tensor:
    """A p-value for each matrix ``(..., K)``: small if it is too large, too small or misshapen.

    They are uniform for new matrices from the fitted law, and a little conservative for those
    that were fitted.
    """
    size, shape = tail_probabilities(S, fit)
    two_sided = 2 * torch.minimum(size, 1 - size)
    least = torch.minimum(two_sided, shape)
    return torch.where(shape.isnan(), two_sided, least * (2 - least))


def _anderson_darling(S: Tensor, fit: WishartFit) -> Tensor:
    u = torch.stack(tail_probabilities(S, fit)).sort(-1).values.clamp(1e-15, 1 - 1e-15)
    odd = 2 * torch.arange(u.shape[-1], device=u.device) + 1
    return (-u.shape[-1] - (odd * (u.log() + (-u.flip(-1)).log1p())).mean(-1)).nansum(0)


@torch.no_grad()
def goodness_of_fit(S: Any, fit: WishartFit, resamples: int = 199) -> TestResult:
    """Test that the matrices to which ``fit`` was made follow the fitted law.

    The statistic adds the Anderson-Darling statistics of the two ``tail_probabilities``. Its
    p-value comes from refitting ``resamples`` simulated sets, with torch's global generator.
    """
    S = as_tensor(S, "S")
    statistic = _anderson_darling(S, fit)
    count = S.shape[-3]
    if resamples < 1 or ((fit.count - count).abs() > 1e-3 * count).any():
        raise InputError("This needs resamples ≥ 1, and the matrices of an unweighted fit.")
    if (unusable := ~fit.converged | (fit.n <= S.shape[-1] - 1)).any():
        raise InputError(
            f"{first('fit', unusable)} failed, or has n ≤ p − 1, so it has no law to simulate. "
            "Test the other problems alone."
        )
    center = fit.center.to(double_dtype(fit.center.dtype))
    law = EllipticalWishart(fit.n, center, _family(fit))
    family = law.family.replace(**{name: None for name in fit.estimated if name != "n"})
    n = None if "n" in fit.estimated else fit.n
    size = max(1, _RESAMPLED_ENTRIES // (count * center.numel()))
    larger, usable = torch.ones_like(statistic), torch.ones_like(statistic)
    for done in range(0, resamples, size):
        draws = law.sample((min(size, resamples - done), count)).movedim(1, -3)
        refit = fit_wishart(draws, n, family, shrinkage=fit.shrinkage, tol=1e-5, on_failure="mask")
        larger += (refit.converged & (_anderson_darling(draws, refit) >= statistic)).sum(0)
        usable += refit.converged.sum(0)
    return TestResult(statistic, larger / usable)


@torch.no_grad()
def change_test(
    first: Any, second: Any, n: Parameter | None, family: DensityGenerator = Gaussian()
) -> TestResult:
    """The likelihood-ratio test that two sets ``(..., K, p, p)`` share a centre.

    Unknown parameters are estimated from both sets together. The p-value is from the χ² law, with
    Box's correction for few degrees of freedom.
    """
    sets = [as_tensor(first, "first"), as_tensor(second, "second")]
    for matrices, name in zip(sets, ("first", "second")):
        require_square(matrices.shape, name)
    if min(x.ndim for x in sets) < 3 or sets[0].shape[-1] != sets[1].shape[-1]:
        raise InputError("Both sets must have shape (..., K, p, p), with the same p.")
    batch = broadcast_shapes(first=sets[0].shape[:-3], second=sets[1].shape[:-3])
    sets = [x.expand(*batch, *x.shape[-3:]) for x in sets]
    common = fit_wishart(torch.cat(sets, -3), n, family)
    known, degrees = _family(common), common.n.double()
    c, p = field_size(common.center), common.center.shape[-1]

    def log_likelihood(S: Tensor, fit: WishartFit) -> Tensor:
        q, logdet = _forms(S, fit)
        return (known.log_h(q, c * degrees * p) - c * degrees / 2 * logdet).sum(0)

    gains = []
    for S in sets:
        own, checked = fit_wishart(S, degrees, known), _checked(S, common)
        gains.append(log_likelihood(checked, own) - log_likelihood(checked, common))
    statistic = (2 * (gains[0] + gains[1])).clamp_min(0)
    counts = [x.shape[-3] for x in sets]
    constant = (2 * p * p - 1) / (6 * p) if c == 2 else (2 * p * p + 3 * p - 1) / (6 * (p + 1))
    correction = 1 - constant * (1 / counts[0] + 1 / counts[1] - 1 / sum(counts)) / degrees
    return TestResult(statistic, _chi2_survival(correction * statistic, _dimension(common.center)))
