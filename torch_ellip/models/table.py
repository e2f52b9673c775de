"""The covariance of a table whose columns may be constant, or depend on one another."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arrays import double_dtype
from ..errors import InputError
from ..estimators import EllipticalFit
from ..estimators.compound import compound_fit
from ..estimators.elliptical import elliptical_fit, with_nan_policy
from ..families import DensityGenerator, Family, Tyler
from ..fitting.batch import Request
from ..fitting.failures import Status
from ..fitting.samples import VectorSamples
from ..fitting.settings import Settings
from ..fitting.structures import Dense, Structure
from ..linalg.basics import (
    apply_to_rows,
    exactly_centred,
    field_size,
    gram,
    hermitian_congruence,
    squared_norm,
)
from ..linalg.defects import channel_mixing, condition, independent_channels, singular_condition
from ..linalg.factor import cholesky, invert_lower, whitener

_ARGUMENTS = frozenset({"family", "nan_policy", "sample_weight", "shrinkage"})


class Table(NamedTuple):
    location: Tensor
    scatter: Tensor
    covariance: Tensor
    precision: Tensor
    # On the independent columns.
    fit: EllipticalFit


def free_channels(scatter: Tensor, dtype: torch.dtype) -> list[int]:
    """All of them, if a fit in this precision could have given the scatter."""
    factor = cholesky(scatter)
    if condition(factor, invert_lower(factor)) < 2 * singular_condition(dtype, len(scatter)):
        return list(range(len(scatter)))
    return independent_channels(scatter, dtype)


def squared_distances(gaps: Tensor, scatter: Tensor, dtype: torch.dtype) -> Tensor:
    own = free_channels(scatter, dtype)
    return squared_norm(apply_to_rows(whitener(scatter[own][:, own]), gaps[:, own]))


def _covariance_factor(fit: EllipticalFit, rows: Tensor, weights: Tensor | None) -> float:
    if not isinstance(fit.family, DensityGenerator) or fit.family.weighs_alike:
        return 1.0
    d = torch.tensor(field_size(rows) * rows.shape[1], dtype=torch.float64, device=rows.device)
    if (factor := fit.family.in_double(d.device).law(d).moment(1) / d).isfinite():
        return float(factor)
    gaps = (rows - fit.location).nan_to_num(0, 0, 0)
    powers = squared_norm(apply_to_rows(whitener(fit.scatter), gaps))
    weights = torch.ones_like(powers) if weights is None else weights
    return float((powers * weights)[weights > 0].sum() / (weights.sum() * rows.shape[1]))


def _dependence(rows: Tensor, is_centred: bool) -> tuple[list[int], Tensor, Tensor] | None:
    """The independent columns, and the mixing and offset that give all from them."""
    wide = rows[rows.isfinite().all(-1)].to(double_dtype(rows.dtype))
    if len(wide) < 2:
        return None
    # Measured from a central row, and cut to one size, so that no outlier swamps the rest.
    spread = (wide if is_centred else exactly_centred(wide, 0)).abs()
    nearest = (spread / spread.median(0).values).nan_to_num(0, 0).sum(-1).argmin()
    gaps = wide if is_centred else wide - wide[nearest]
    sizes = (gaps.abs() / gaps.abs().median(0).values).nan_to_num(0, 0).amax(-1, keepdim=True)
    moments = gram((gaps / sizes.clamp_min(1)).conj())
    own = independent_channels(moments, rows.dtype)
    if not 0 < len(own) < min(rows.shape[1], len(wide) - 2):
        return None
    mixing = channel_mixing(moments, own)
    offset = wide[nearest] - mixing @ wide[nearest, own]
    return own, mixing, 0 * offset if is_centred else offset


def fit_table(
    rows: Tensor,
    family: Family | None,
    is_centred: bool,
    weights: Tensor | None,
    nan_policy: str,
    shrinkage: float | str,
    structure: Structure | None,
    device: Any,
) -> Table:
    """No family stands for the compound Gaussian."""

    def fitted(data: Tensor, on_failure: str = "raise") -> EllipticalFit:
        settings = Settings(on_failure=on_failure, device=device, arguments=_ARGUMENTS)
        request = Request(
            VectorSamples,
            "X",
            data,
            family or Tyler(),
            1.0,
            0 if is_centred else "joint",
            weights,
            shrinkage,
        )
        request = request._replace(structure=structure or Dense())
        if family is not None:
            return elliptical_fit(*with_nan_policy(request, settings, nan_policy))
        if nan_policy != "raise":
            raise InputError('The compound Gaussian takes no gaps. Use family="tyler".')
        return compound_fit(
            request, "auto", settings._replace(arguments=_ARGUMENTS - {"nan_policy"})
        )

    fit, p, reduced = fitted(rows, "mask"), rows.shape[1], None
    if not fit.converged:
        if fit.status <= Status.TOO_FEW and structure is None:
            reduced = _dependence(rows if weights is None else rows[weights > 0], is_centred)
        fit = fitted(rows := rows if reduced is None else rows[:, reduced[0]])
    location, scatter = fit.location, fit.scaled_scatter(weights)
    factor = _covariance_factor(fit, rows, weights)
    precision = gram(whitener(scatter)) / factor
    if reduced is not None:
        own, mixing, offset = reduced
        places = torch.eye(p, dtype=scatter.dtype, device=scatter.device)[:, own]
        precision = hermitian_congruence(places, precision)
        location = (mixing @ location.to(mixing.dtype) + offset).to(scatter.dtype)
        scatter = hermitian_congruence(mixing, scatter.to(mixing.dtype)).to(scatter.dtype)
    return Table(location, scatter, scatter * factor, precision, fit)
