"""What the diagnostics share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arrays import (
    as_array,
    as_companion,
    broadcast_shapes,
    double_dtype,
    stored_dtype,
)
from ..errors import InputError, first
from ..estimators import CenterFit, WishartFit
from ..families import DensityGenerator
from ..families.base import require_density
from ..fitting.samples.matrix_checks import matrix_defects
from ..linalg.basics import (
    factor_logdet,
    field_size,
    real_entries,
)
from ..linalg.defects import rounding_tolerance
from ..linalg.factor import whitener


class TestResult(NamedTuple):
    """A ``statistic``, and the ``p_value`` of one at least as large.

    Example:
        >>> C = te.EllipticalWishart(20, torch.eye(3) / 20).sample((40,))
        >>> statistic, p_value = te.diagnostics.change_test(C[:20], C[20:], 20)
        >>> bool(p_value > 0.01)
        True
    """

    statistic: Tensor
    p_value: Tensor


def chi2_survival(statistic: Tensor, freedom: int) -> Tensor:
    return torch.special.gammaincc(statistic.new_full((), freedom / 2), statistic.clamp_min(0) / 2)


def family_of(fit: WishartFit) -> DensityGenerator:
    if not isinstance(fit, WishartFit):
        raise InputError(f"fit must come from fit_wishart; got {type(fit).__name__}.")
    return require_density(fit.family, "A diagnostic").in_double(fit.center.device)


def checked_matrices(S: Any, fit: WishartFit | CenterFit) -> Tensor:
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
            f"{first('S', statuses)} is zero, holds NaN or infinity, or is not a Hermitian "
            "positive semidefinite matrix. Remove or repair it."
        )
    return S.expand(*batch, *S.shape[-3:]).movedim(-3, 0)


def forms_and_logdet(S: Tensor, fit: WishartFit | CenterFit) -> tuple[Tensor, Tensor]:
    """The q of ``checked_matrices``, and log det Σ."""
    inverse = whitener(fit.center.to(S.dtype))
    traces = torch.einsum("k...i,...i->k...", real_entries(S), real_entries(inverse.mH @ inverse))
    return field_size(S) * traces, -factor_logdet(inverse)
