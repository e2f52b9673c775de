"""Any positive definite scatter."""

import torch
from torch import Tensor

from ...linalg.basics import diagonal, identity_like, unpack_hermitian
from ...linalg.factor import cholesky, nudge, whitener


class Dense:
    """Its steps are made in the frame that the estimate whitens, so they are affine invariant."""

    has_kernel = True

    def factor(self, scatter: Tensor) -> Tensor:
        """The Cholesky factor of the allowed scatter that is nearest to a weighted sum."""
        return cholesky(scatter)

    def residual(self, whitened: Tensor) -> Tensor:
        """The change of shape that a whitened, weighted sum asks for. It is 0 at a solution."""
        return whitened / diagonal(whitened).mean(-1)[:, None, None] - identity_like(whitened)

    def step(self, current: Tensor, residual: Tensor, length: Tensor) -> Tensor:
        """The next whitener. A length of 1 is the plain fixed-point step."""
        return whitener(torch.addcmul(identity_like(residual), residual, length)).bmm(current)

    def nudge(self, current: Tensor, entries: Tensor) -> Tensor:
        """``step`` to first order, by the residual that has these ``real_entries``."""
        return nudge(current, unpack_hermitian(entries, current))
