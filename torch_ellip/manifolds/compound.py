"""The parameters of the compound Gaussian model."""

from typing import Any

import torch
from torch import Tensor

from .._geoopt import ProductManifold
from .._typing import Device
from .base import BaseManifold
from .elementwise import ComplexEuclidean, Positive
from .unit_determinant import UnitDeterminant

_TEXTURES = 1


class CompoundGaussianManifold(ProductManifold):
    """ℂᵖ × (ℝ₊)ⁿ × SH⁺⁺, or its real counterpart, with the product metric.

    A point is one flat tensor: ``pack_point(location, textures, scatter)`` makes it and
    ``unpack_tensor`` takes it apart. The location's metric has the data's units, so standardize
    the data before optimizing.

    Example:
        >>> manifold = te.manifolds.CompoundGaussianManifold(2, 5)
        >>> manifold.pack_point(torch.zeros(2), torch.ones(5), torch.eye(2)).shape
        torch.Size([11])

    Reference:
        A. Collas and co-authors, "A Tyler-type estimator of location and scatter leveraging
        Riemannian optimization", ICASSP 2021.
    """

    def __init__(self, p: int, n: int) -> None:
        super().__init__((ComplexEuclidean(), p), (Positive(), n), (UnitDeterminant(), (p, p)))

    def take_submanifold_value(self, x: Tensor, i: int, reshape: bool = True) -> Tensor:
        # One tensor has one dtype, so textures are stored as complex beside a complex scatter.
        part = super().take_submanifold_value(x, i, reshape)
        return part.real if i == _TEXTURES else part

    norm = BaseManifold.norm
    dist = BaseManifold.dist
    geodesic = BaseManifold.geodesic

    def random(self, *size: Any, dtype: torch.dtype | None = None, device: Device = None) -> Tensor:
        """A random point; the last size is ``n_elements``, and no size means one point."""
        return self.random_combined(*size or (self.n_elements,), dtype=dtype, device=device)
