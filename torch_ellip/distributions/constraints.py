"""Constraints that accept complex values and do not depend on units."""

from torch import Tensor
from torch.distributions import constraints

from ..errors import InputError, first
from ..linalg.basics import all_finite
from ..linalg.defects import are_positive_definite


class _PositiveDefinite(constraints.Constraint):
    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        return are_positive_definite(value)


class _FiniteVector(constraints.Constraint):
    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        return value.isfinite().all(-1)


positive_definite = _PositiveDefinite()
finite_vector = _FiniteVector()


def require_finite_vectors(x: Tensor, name: str) -> None:
    if not all_finite(x) and (bad := ~finite_vector.check(x)).any():
        raise InputError(f"{first(name, bad)} holds NaN or infinity. Remove or repair it.")
