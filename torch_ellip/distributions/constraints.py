"""Constraints that accept complex values and do not depend on units."""

from torch import Tensor
from torch.distributions import constraints

from ..errors import InputError, first
from ..linalg.basics import all_finite
from ..linalg.defects import are_positive_definite


class _InAField(constraints.Constraint):
    """Both fields pass the check. ``is_complex`` tells a transform which to make."""

    def __init__(self, is_complex: bool = False) -> None:
        self.is_complex = is_complex


class PositiveDefiniteMatrices(_InAField):
    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        return are_positive_definite(value)


class FiniteVectors(_InAField):
    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        return value.isfinite().all(-1)


def require_finite_vectors(x: Tensor, name: str) -> None:
    if not all_finite(x) and (bad := ~FiniteVectors().check(x)).any():
        raise InputError(f"{first(name, bad)} holds NaN or infinity. Remove or repair it.")
