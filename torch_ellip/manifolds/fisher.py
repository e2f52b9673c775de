"""The manifolds on which a batch of fits descends, with a Fisher metric for each problem."""

from typing import Any

import torch
from torch import Tensor

from .affine import retract_and_carry
from .compound import CompoundGaussianManifold
from .positive_definite import PositiveDefinite
from .unit_determinant import UnitDeterminant


class _Unchecked(PositiveDefinite):
    """For a batch in which one bad problem must not stop the rest.

    It transports along Cholesky factors: an isometry that needs no eigendecomposition, and so no
    wait for the device.
    """

    _point_name = None

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return retract_and_carry(x, u, v, self._onto)


class _UncheckedShapes(_Unchecked, UnitDeterminant):
    pass


class FisherCone(_Unchecked):
    def __init__(self, weights: tuple[Tensor, Tensor]) -> None:
        super().__init__()
        self.weights = weights

    def metric_weights(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.weights


class FisherProduct(CompoundGaussianManifold):
    """The product manifold, its factors weighed as in the Fisher metric.

    The location's weight 2·mean(1/τ) couples two factors, which a plain product cannot express.
    """

    def __init__(self, p: int, share: Tensor) -> None:
        super().__init__(p, share.shape[-1])
        self.manifolds[2] = _UncheckedShapes()
        self.share, self.p = share, p
        self.texture_weights = p * share.masked_fill(share == 0, 1)

    def _location_weight(self, x: Tensor) -> Tensor:
        return 2 * (self.share / self.take_submanifold_value(x, 1)).sum(-1, keepdim=True)

    def _weights(self, x: Tensor) -> Tensor:
        location = self._location_weight(x).expand(-1, self.p)
        return torch.cat([location, self.texture_weights, location.new_ones(len(x), self.p**2)], -1)

    def inner(self, x: Tensor, u: Tensor, v: Any = None, *, keepdim: bool = False) -> Tensor:
        weighed = self._weights(x) * (u if v is None else v)
        return super().inner(x, u, weighed, keepdim=keepdim)

    def component_inner(self, x: Tensor, u: Tensor, v: Any = None) -> Tensor:
        return self.inner(x, u, v, keepdim=True)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return super().egrad2rgrad(x, u) / self._weights(x)

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        y, moved = super().retr_transp(x, u, v)
        return y, moved * (self._weights(x) / self._weights(y)).sqrt()
