"""Robust pooling."""

import torch
from torch import Tensor

from .._typing import Device
from ..errors import InputError
from ..estimators.layer_centers import pooled_center
from ..families import DensityGenerator
from .base import WishartLayer, as_matrices


class WishartPool(WishartLayer):
    """The robust centre of each set: ``(..., K, p, p)`` to ``(..., p, p)``, at the input's scale.

    ``forward(x, weights)`` takes optional non-negative attention weights ``(..., K)``.

    Args:
        n: the samples behind each matrix, for a ``family``; p by default.
        family: take this family's maximum likelihood centre, and not that of ``fit_center``.
        shrinkage: as in ``fit_wishart``.

    Example:
        >>> C = te.EllipticalWishart(20, torch.eye(3) / 20).sample((40,))
        >>> te.nn.WishartPool()(C.view(5, 8, 3, 3)).shape
        torch.Size([5, 3, 3])
    """

    def __init__(
        self,
        n: float | None = None,
        family: DensityGenerator | None = None,
        shrinkage: float | str = 0.0,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(n, family)
        self.shrinkage = shrinkage

    def forward(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        x = as_matrices(x)
        if x.ndim < 3:
            raise InputError(f"input must be a set (..., K, p, p); got {tuple(x.shape)}.")
        return pooled_center(x, *self._model(x), weights, self.shrinkage)
