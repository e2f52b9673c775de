"""The compound Gaussian distribution."""

import math
from typing import Any

from torch import Tensor
from torch.distributions import constraints, register_kl

from .._arrays import as_companion, broadcast_shapes
from .._precision import full_precision
from ..errors import InputError
from ..families.base import above
from ..linalg.basics import apply_to_rows, diagonal, squared_norm
from .base import relative_trace
from .constraints import FiniteVectors
from .elliptical import LocationScatterDistribution


class CompoundGaussian(LocationScatterDistribution):
    """n independent vectors xᵢ ~ N(μ, τᵢ·Σ), real or circular complex. An event is ``(n, p)``.

    Args:
        location: μ, of shape ``(..., p)``.
        scatter: Σ, of shape ``(..., p, p)``. Fits give it determinant 1; here it may have any.
        textures: τ > 0, of shape ``(..., n)``.

    Example:
        >>> law = te.CompoundGaussian(torch.zeros(3), torch.eye(3), torch.rand(10) + 0.1)
        >>> law.sample().shape
        torch.Size([10, 3])
    """

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return super().arg_constraints | {
            "textures": constraints.independent(constraints.positive, 1)
        }

    @constraints.dependent_property(is_discrete=False, event_dim=2)
    def support(self) -> constraints.Constraint:
        return constraints.independent(FiniteVectors(self._c == 2), 1)

    def __init__(
        self, location: Tensor, scatter: Tensor, textures: Tensor, validate_args: bool | None = None
    ) -> None:
        self._set_parameters(location, scatter, validate_args)
        like = self._matrix
        self._textures = as_companion(textures, "textures", like.dtype.to_real(), like.device)
        if not self._textures.ndim:
            raise InputError("textures must have shape (..., n), one for each vector.")
        if self._validate_args:
            above(self._textures, 0, "textures", "positive")
        batch = broadcast_shapes(
            location=self._location.shape[:-1],
            scatter=like.shape[:-2],
            textures=self._textures.shape[:-1],
        )
        self._set_shapes(batch, (self._textures.shape[-1], self._p))

    @property
    def textures(self) -> Tensor:
        return self._broadcast(self._textures, 1)

    @property
    def mean(self) -> Tensor:
        return self._location.unsqueeze(-2).expand(self.batch_shape + self.event_shape)

    mode = mean

    @property
    def variance(self) -> Tensor:
        return self.textures.unsqueeze(-1) * diagonal(self._matrix).unsqueeze(-2)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        noise = self._noise(sample_shape) * self._textures.sqrt().unsqueeze(-1)
        with full_precision(noise.device):
            return self._location.unsqueeze(-2) + noise @ self._factor.mT

    def _log_volume(self) -> Tensor:
        """Σᵢ log det(2π·τᵢ·Σ/c)."""
        per_vector = self._logdet + self._p * math.log(2 * math.pi / self._c)
        return self.event_shape[0] * per_vector + self._p * self._textures.double().log().sum(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._value(value)
        with full_precision(value.device):
            whitened = (value - self._location.unsqueeze(-2)) @ self._whitener.mT.to(value.dtype)
        misfit = (squared_norm(whitened) / self._textures).sum(-1)
        return self._log_prob(-self._c / 2 * (self._log_volume() + misfit), value)

    def entropy(self) -> Tensor:
        total = self._c / 2 * (self._log_volume() + self.event_shape.numel())
        return self._log_prob(total, self._matrix)


@register_kl(CompoundGaussian, CompoundGaussian)
def _divergence(first: CompoundGaussian, second: CompoundGaussian) -> Tensor:
    if first.event_shape != second.event_shape or first._matrix.dtype != second._matrix.dtype:
        raise InputError("A KL divergence needs two distributions of the same n, p and dtype.")
    spread, whitener = relative_trace(first, second)
    with full_precision(whitener.device):
        shift = squared_norm(apply_to_rows(whitener, first._location - second._location))
    misfit = (
        (first._textures * spread.unsqueeze(-1) + shift.unsqueeze(-1)) / second._textures
    ).sum(-1)
    cross_entropy = second._c / 2 * (second._log_volume() + misfit)
    entropy = first._c / 2 * (first._log_volume() + first.event_shape.numel())
    return second._log_prob(first._log_prob(cross_entropy - entropy, misfit), misfit)
