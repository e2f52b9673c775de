"""Constraints that accept complex values and do not depend on units."""

from torch import Tensor
from torch.distributions import constraints

from ..errors import InputError, first
from ..linalg.basics import all_finite
from ..linalg.defects import is_hermitian, rounding_tolerance
from ..linalg.factor import checked_cholesky, cholesky, failed


class _PositiveDefinite(constraints.Constraint):
    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        hermitian = is_hermitian(value, rounding_tolerance(value.dtype))
        return hermitian & ~failed(cholesky(value.detach()))


class _FiniteVector(constraints.Constraint):
    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        return value.isfinite().all(-1)


positive_definite = _PositiveDefinite()
finite_vector = _FiniteVector()


def factorize(x: Tensor, name: str, validate: bool) -> Tensor:
    """The Cholesky factor, which also serves to enforce ``positive_definite``."""
    if not validate:
        return cholesky(x)
    factor = checked_cholesky(x, name)
    skew = ~is_hermitian(x, rounding_tolerance(x.dtype))
    if skew.any():
        raise InputError(f"{first(name, skew)} is not symmetric (Hermitian). Symmetrize it.")
    return factor


def require_finite_vectors(x: Tensor, name: str) -> None:
    if not all_finite(x) and (bad := ~finite_vector.check(x)).any():
        raise InputError(f"{first(name, bad)} holds NaN or infinity. Remove or repair it.")
