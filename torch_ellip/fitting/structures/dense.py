"""Any positive definite scatter."""

import torch
from torch import Tensor

from ...linalg.basics import diagonal, identity_like, product, unpack_hermitian
from ...linalg.factor import cholesky, nudge, whitener
from ...linalg.fusion import fused


@fused(2)
def _residual(whitened: Tensor) -> Tensor:
    return whitened / diagonal(whitened).mean(-1)[..., None, None] - identity_like(whitened)


@fused(2, 2, 2)
def _step(current: Tensor, residual: Tensor, length: Tensor) -> Tensor:
    return product(whitener(torch.addcmul(identity_like(residual), residual, length)), current)


class Dense:
    """Its steps are made in the frame that the estimate whitens, so they are affine invariant."""

    has_kernel = True

    def factor(self, scatter: Tensor) -> Tensor:
        """The Cholesky factor of the allowed scatter that is nearest to a weighted sum."""
        return cholesky(scatter)

    def residual(self, whitened: Tensor) -> Tensor:
        """The change of shape that a whitened, weighted sum asks for. It is 0 at a solution."""
        return _residual(whitened)

    def step(self, current: Tensor, residual: Tensor, length: Tensor) -> Tensor:
        """The next whitener. A length of 1 is the plain fixed-point step."""
        return _step(current, residual, length)

    def nudge(self, current: Tensor, entries: Tensor) -> Tensor:
        """``step`` to first order, by the residual that has these ``real_entries``."""
        return nudge(current, unpack_hermitian(entries, current))
