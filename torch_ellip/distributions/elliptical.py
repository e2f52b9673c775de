"""Elliptical distributions of vectors."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints, register_kl

from .._arrays import as_tensor, broadcast_shapes
from .._precision import full_precision
from ..errors import InputError
from ..families import DensityGenerator, Gaussian
from ..families.base import require_density
from ..families.law import standard_normal
from ..linalg.basics import apply_to_rows, diagonal, squared_norm
from .base import ScatterDistribution, relative_trace, require_comparable
from .constraints import FiniteVectors, PositiveDefiniteMatrices, require_finite_vectors
from .densities import vector_constant


class LocationScatterDistribution(ScatterDistribution):
    def _set_parameters(self, location: Any, scatter: Any, validate_args: bool | None) -> None:
        location, scatter = as_tensor(location, "location"), as_tensor(scatter, "scatter")
        dtype = torch.promote_types(location.dtype, scatter.dtype)
        self._set_matrix(scatter.to(dtype), "scatter", validate_args)
        if location.shape[-1:] != (self._p,) or location.device != scatter.device:
            raise InputError(
                f"location must have shape (..., {self._p}) and be on {scatter.device}, like "
                f"scatter; got {tuple(location.shape)} on {location.device}."
            )
        if self._validate_args:
            require_finite_vectors(location, "location")
        self._location = location.to(dtype)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        is_complex = self._c == 2
        return {
            "location": FiniteVectors(is_complex),
            "scatter": PositiveDefiniteMatrices(is_complex),
        }

    @property
    def location(self) -> Tensor:
        return self._broadcast(self._location, 1)

    @property
    def scatter(self) -> Tensor:
        return self._broadcast(self._matrix, 2)

    def _value(self, value: Any) -> Tensor:
        value = super()._value(value)
        if self._validate_args:
            require_finite_vectors(value, "value")
        return value

    def _noise(self, sample_shape: Any) -> Tensor:
        return standard_normal(self._extended_shape(sample_shape), self._matrix)


class Elliptical(LocationScatterDistribution):
    """Vectors with density ∝ |Σ|^(−c/2)·h(c·(x−μ)ᴴΣ⁻¹(x−μ)); c is 1 if real and 2 if complex.

    Args:
        location: μ, of shape ``(..., p)``.
        scatter: Σ, of shape ``(..., p, p)``; the covariance for ``Gaussian()``.
        family: the density generator h.

    Example:
        >>> law = te.Elliptical(torch.zeros(2), torch.eye(2), te.StudentT(4))
        >>> law.variance
        tensor([2., 2.])
    """

    @constraints.dependent_property(is_discrete=False, event_dim=1)
    def support(self) -> constraints.Constraint:
        return FiniteVectors(self._c == 2)

    def __init__(
        self,
        location: Tensor,
        scatter: Tensor,
        family: DensityGenerator = Gaussian(),
        validate_args: bool | None = None,
    ) -> None:
        self._set_parameters(location, scatter, validate_args)
        self.family = require_density(family, "Elliptical")
        self._d = self._matrix.new_full((), self._c * self._p, dtype=torch.float64)
        shapes = {name: tuple(getattr(v, "shape", ())) for name, v in family.parameters().items()}
        batch = broadcast_shapes(
            location=self._location.shape[:-1], scatter=self._matrix.shape[:-2], **shapes
        )
        self._set_shapes(batch, (self._p,))
        family.for_field(self._c, self._d)

    @property
    def _family(self) -> DensityGenerator:
        return self.family.in_double(self._matrix.device)

    @property
    def mean(self) -> Tensor:
        exists = self._family.law(self._d).moment(0.5).isfinite()
        return self.location.masked_fill(~exists.unsqueeze(-1), math.nan)

    @property
    def mode(self) -> Tensor:
        """The location; NaN where the density rises away from it, to peak on a shell."""
        rises = self._family.weight(1e-12 * self._d, self._d) < 0
        return self.location.masked_fill(rises.unsqueeze(-1), math.nan)

    @property
    def variance(self) -> Tensor:
        factor = self._narrow(self._family.law(self._d).moment(1) / self._d)
        return self._broadcast(factor.unsqueeze(-1) * diagonal(self._matrix), 1)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        noise = self._noise(sample_shape)
        if type(self.family) is not Gaussian:
            radius = self._once("radius", lambda: self._family.law(self._d)).rsample(
                noise.shape[:-1]
            )
            length = (radius / (self._c * squared_norm(noise))).sqrt()
            noise = noise * self._narrow(length).unsqueeze(-1)
        with full_precision(noise.device):
            return self._location + apply_to_rows(self._factor, noise)

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._value(value)
        whitener, constant, family = self._once(
            "density", lambda: (self._whitener, self._constant(), self._family)
        )
        with full_precision(value.device):
            whitened = apply_to_rows(whitener.to(value.dtype), value - self._location)
        q = self._c * squared_norm(whitened).double()
        return self._log_prob(constant + family.log_h(q, self._d), value)

    def entropy(self) -> Tensor:
        total = self._constant() + self._family.law(self._d).mean_log_h()
        return self._log_prob(-total, self._matrix)

    def _constant(self) -> Tensor:
        return vector_constant(self._family, self._d, self._c) - self._c / 2 * self._logdet


@register_kl(Elliptical, Elliptical)
def _divergence(first: Elliptical, second: Elliptical) -> Tensor:
    """From any family to the Gaussian, whose log-density needs only two moments."""
    require_comparable(first, second)
    spread, whitener = relative_trace(first, second)
    with full_precision(whitener.device):
        shift = squared_norm(apply_to_rows(whitener, first._location - second._location))
    law = first._family.law(first._d)
    misfit = first._c / 2 * (law.moment(1) / first._d * spread + shift)
    found = first._constant() + law.mean_log_h() - second._constant() + misfit
    return second._log_prob(first._log_prob(found, found), first._matrix)
