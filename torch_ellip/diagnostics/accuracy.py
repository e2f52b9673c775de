"""How close a Wishart fit is to the true centre."""

import dataclasses
import math
from typing import NamedTuple

import scipy.special
import torch
from torch import Tensor

from .._arrays import (
    as_companion,
    double_dtype,
)
from .._typing import ArrayLike
from ..errors import InputError, require_choice
from ..estimators import EllipticalFit, WishartFit
from ..families.base import require_density
from ..linalg.basics import (
    field_size,
    hermitian_dimension,
    real_entries,
    trace,
    traceless,
)
from ..linalg.defects import factorize
from ..linalg.factor import whitener
from ..linalg.functions import matrix_function
from ..linalg.spectra import Log
from ..manifolds.wishart import relative_fisher_weights
from .common import chi2_survival, family_of


def _information(fit: WishartFit) -> tuple[Tensor, Tensor]:
    """The weights of the traceless and trace parts in the Fisher metric of the whole set."""
    family = family_of(fit)
    c, p, n = field_size(fit.center), fit.center.shape[-1], fit.n.double()
    shape, scale = (c * n / 2 * w for w in relative_fisher_weights(family, c * n * p))
    if fit.shrinkage.any():
        raise InputError("A shrunk centre is biased, so this does not hold. Fit without shrinkage.")
    if fit.scale_variance is not None:
        scale = 1 / (p * fit.scale_variance.double())
    return fit.count * shape, fit.count * scale


def _bound_for_vectors(fit: EllipticalFit, metric: str) -> Tensor:
    """With the family's parameters taken as known. Tyler's bounds the shape alone."""
    if fit.shrinkage.any() or not fit._recipe.structure.is_dense:
        raise InputError("This bound is for a fit with no shrinkage and no structure.")
    c, p, count = field_size(fit.scatter), fit.scatter.shape[-1], fit.count.double()
    d, shapes = count.new_full((), c * p), hermitian_dimension(fit.scatter) - 1
    if fit.family.directional:
        return shapes / count * (1 if metric == "fisher" else 2 / c * (d + 2) / d)
    family = require_density(fit.family, "A bound").in_double(count.device)
    shape, scale = (c / 2 * w for w in relative_fisher_weights(family, d))
    return (shapes + 1 if metric == "fisher" else shapes / shape + 1 / scale) / count


def cramer_rao_bound(fit: WishartFit | EllipticalFit, metric: str = "fisher") -> Tensor:
    """The least mean squared distance from an unbiased centre to the true one, for many matrices.

    ``metric`` is "fisher", that of ``EllipticalWishartManifold``, or "affine", that of
    ``PositiveDefinite``. Estimated parameters raise the bound. For a fit of vectors it is the
    scatter's, with the parameters taken as known.

    Example:
        >>> S = te.EllipticalWishart(10, torch.eye(3), te.StudentT(5)).sample((200,))
        >>> fit = te.fit_wishart(S, 10, te.StudentT(5))
        >>> round(float(te.diagnostics.cramer_rao_bound(fit)), 3)  # 6 parameters over 200
        0.03

    Reference:
        I. Ayadi, F. Bouchard and F. Pascal, "Elliptical Wishart distribution: maximum likelihood
        estimator from information geometry", ICASSP 2023.
    """
    require_choice("metric", metric, ("fisher", "affine"))
    if isinstance(fit, EllipticalFit):
        return _bound_for_vectors(fit, metric)
    if not isinstance(fit, WishartFit):
        raise InputError(
            "fit must come from fit_wishart, fit_elliptical or fit_compound_gaussian; got "
            f"{type(fit).__name__}."
        )
    shape, scale = _information(fit)
    if metric == "fisher":
        own_shape, own_scale = _information(dataclasses.replace(fit, scale_variance=None))
        shape, scale = fit.count * shape / own_shape, fit.count * scale / own_scale
    return (hermitian_dimension(fit.center) - 1) / shape + 1 / scale


class ConfidenceRegion(NamedTuple):
    """The centres whose ``statistic`` about ``fit.center`` is at most ``threshold``.

    With known parameters the statistic is K times the squared Fisher distance.

    Example:
        >>> S = te.EllipticalWishart(10, torch.eye(3), te.StudentT(5)).sample((200,))
        >>> fit = te.fit_wishart(S, 10, te.StudentT(5))
        >>> float(te.diagnostics.confidence_region(fit).p_value(fit.center).round())
        1.0
    """

    fit: WishartFit
    threshold: float

    def statistic(self, center: ArrayLike) -> Tensor:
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

    def contains(self, center: ArrayLike) -> Tensor:
        return self.statistic(center) <= self.threshold

    def p_value(self, center: ArrayLike) -> Tensor:
        return chi2_survival(self.statistic(center), hermitian_dimension(self.fit.center))


def confidence_region(fit: WishartFit, level: float = 0.95) -> ConfidenceRegion:
    """The region that holds the true centre with probability ``level``, for many matrices.

    Example:
        >>> S = te.EllipticalWishart(10, torch.eye(3), te.StudentT(5)).sample((200,))
        >>> fit = te.fit_wishart(S, 10, te.StudentT(5))
        >>> bool(te.diagnostics.confidence_region(fit).contains(2 * torch.eye(3)))
        False
    """
    if not 0 < level < 1:
        raise InputError(f"level must lie strictly between 0 and 1; got {level}.")
    _information(fit)
    return ConfidenceRegion(
        fit, float(scipy.special.chdtri(hermitian_dimension(fit.center), 1 - level))
    )
