"""The congruence of a whole batch by one factor."""

from torch import Tensor

from .basics import congruence
from .fusion import fused
from .symbols import Symbol


@fused(2, 2)
def sandwich(x: Tensor, factor: Tensor) -> Tensor:
    """factorᴴ · x · factor for Hermitian x ``(K, p, p)`` and one factor ``(p, m)``."""
    if isinstance(x, Symbol):
        return congruence(factor.mH, x.mH)
    # Stacking the K matrices makes it two large products, and not 2K small ones.
    count, (p, m) = len(x), factor.shape
    half = (x.flatten(0, 1) @ factor).unflatten(0, (count, p)).mH
    return (half.flatten(0, 1) @ factor).unflatten(0, (count, m))
