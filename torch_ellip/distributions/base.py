"""What the three distributions share."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Distribution

from .. import families
from .._arrays import as_companion, as_tensor, require_square
from .._precision import full_precision
from ..errors import InputError
from ..linalg.basics import factor_logdet, field_size, is_observed, squared_norm
from ..linalg.defects import factorize
from ..linalg.factor import invert_lower


class ScatterDistribution(Distribution):
    """A distribution with a positive definite parameter, kept as an unbroadcast Cholesky factor."""

    has_rsample = True
    family: families.DensityGenerator

    def _set_matrix(self, matrix: Any, name: str, validate_args: bool | None) -> None:
        if validate_args is not None:
            self._validate_args = validate_args
        self._matrix = as_tensor(matrix, name)
        require_square(self._matrix.shape, name)
        self._factor = factorize(self._matrix, name, self._validate_args)
        self._p, self._c = self._matrix.shape[-1], field_size(self._matrix)
        self._is_fixed, self._known = not self._factor.requires_grad, dict[Any, Any]()

    def _once(self, name: Any, make: Callable[[], Any]) -> Any:
        """What depends only on the parameters is kept, unless they are tensors that may change."""
        family = self.family
        key = name, type(family), *family.parameters().values()
        # A user's family can depend on anything.
        plain = type(family).__module__.startswith(families.__name__) and not any(
            map(torch.is_tensor, key)
        )
        if not (plain and self._is_fixed) or is_observed() or torch.is_inference_mode_enabled():
            return make()
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def _set_shapes(self, batch_shape: torch.Size, event_shape: tuple[int, ...]) -> None:
        # torch's own validation would factorize again, with a message that names no index.
        validate = self._validate_args
        super().__init__(batch_shape, torch.Size(event_shape), validate_args=False)
        self._validate_args = validate

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:
        if torch.broadcast_shapes(self.batch_shape, tuple(batch_shape)) != tuple(batch_shape):
            raise InputError(f"Cannot expand batch shape {self.batch_shape} to {batch_shape}.")
        new = copy.copy(self) if _instance is None else _instance
        vars(new).update(vars(self), _batch_shape=torch.Size(batch_shape))
        return new

    def _broadcast(self, value: Tensor, event_dims: int) -> Tensor:
        return value.expand(self.batch_shape + value.shape[value.ndim - event_dims :])

    def _narrow(self, value: Tensor) -> Tensor:
        """A float64 scalar in this distribution's precision."""
        return value.to(self._matrix.dtype.to_real())

    def _value(self, value: Any) -> Tensor:
        value = as_tensor(value, "value") if isinstance(value, Tensor) else value
        dtype = self._matrix.dtype
        if isinstance(value, Tensor) and value.dtype.to_real() == torch.float64:
            dtype = torch.promote_types(dtype, torch.float64)
        value = as_companion(value, "value", dtype, self._matrix.device)
        if value.shape[value.ndim - len(self.event_shape) :] != self.event_shape:
            raise InputError(
                f"value must end in shape {tuple(self.event_shape)}; got {tuple(value.shape)}."
            )
        return value

    def _log_prob(self, value: Tensor, like: Tensor) -> Tensor:
        if self.batch_shape:
            value = value + value.new_zeros(self.batch_shape)
        return value.to(like.dtype.to_real())

    @property
    def _whitener(self) -> Tensor:
        return invert_lower(self._factor)

    @property
    def _logdet(self) -> Tensor:
        return factor_logdet(self._factor, torch.float64)


def require_comparable(first: ScatterDistribution, second: ScatterDistribution) -> None:
    if not second.family.weighs_alike:
        raise NotImplementedError(
            f"The divergence to {second.family} has no closed form. Average the difference of the "
            "two log_probs over draws of the first."
        )
    if first.event_shape != second.event_shape or first._matrix.dtype != second._matrix.dtype:
        raise InputError("A KL divergence needs two distributions of the same p and dtype.")


def relative_trace(
    first: ScatterDistribution, second: ScatterDistribution
) -> tuple[Tensor, Tensor]:
    """tr(Σ₂⁻¹Σ₁), and the whitener of Σ₂."""
    with full_precision(first._matrix.device):
        whitener = second._whitener
        return squared_norm((whitener @ first._factor).flatten(-2)), whitener
