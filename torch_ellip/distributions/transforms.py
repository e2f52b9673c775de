"""From unconstrained real numbers to the laws' supports, for ``transform_to`` and ``biject_to``."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import biject_to, constraints, transform_to
from torch.distributions.transforms import (
    IndependentTransform,
    PositiveDefiniteTransform,
    Transform,
    identity_transform,
)

from ..linalg.basics import diagonal, field_view, gram, hermitian, real_view, upper_triangle
from ..linalg.factor import cholesky
from .constraints import FiniteVectors, PositiveDefiniteMatrices


class _Pairs(Transform):
    """Interleaved real and imaginary parts, ``(..., 2p)``, to complex vectors."""

    domain, codomain, bijective = constraints.real_vector, FiniteVectors(is_complex=True), True

    def _call(self, x: Tensor) -> Tensor:
        return field_view(x, True)

    def _inverse(self, y: Tensor) -> Tensor:
        return real_view(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_zeros(x.shape[:-1])

    def forward_shape(self, shape: Any) -> torch.Size:
        return torch.Size((*shape[:-1], shape[-1] // 2))

    def inverse_shape(self, shape: Any) -> torch.Size:
        return torch.Size((*shape[:-1], shape[-1] * 2))


class _Triangle(Transform):
    """The logs of a Cholesky factor's diagonal, then its other entries, to the matrix."""

    domain, bijective = constraints.real_vector, True

    def __init__(self, support: PositiveDefiniteMatrices) -> None:
        super().__init__()
        self.codomain, self.c = support, 1 + support.is_complex

    def _size(self, count: int) -> int:
        return math.isqrt(count * (3 - self.c))

    def _call(self, x: Tensor) -> Tensor:
        p = self._size(x.shape[-1])
        return hermitian(
            gram(upper_triangle(x[..., :p].exp(), field_view(x[..., p:], self.c == 2)))
        )

    def _inverse(self, y: Tensor) -> Tensor:
        root, p = cholesky(y).mH, y.shape[-1]
        rows, columns = torch.triu_indices(p, p, 1, device=y.device)
        return torch.cat([diagonal(root).log(), real_view(root[..., rows, columns])], -1)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        p = y.shape[-1]
        powers = self.c * torch.arange(p - 1, -1, -1, device=x.device) + 2
        return p * math.log(2) + (powers * x[..., :p]).sum(-1)

    def forward_shape(self, shape: Any) -> torch.Size:
        return torch.Size((*shape[:-1], *(self._size(shape[-1]),) * 2))

    def inverse_shape(self, shape: Any) -> torch.Size:
        p = shape[-1]
        return torch.Size((*shape[:-2], p + self.c * p * (p - 1) // 2))


class _Square(Transform):
    """A real p×p array has just the numbers of a complex Hermitian matrix."""

    domain = constraints.independent(constraints.real, 2)
    codomain = PositiveDefiniteMatrices(is_complex=True)

    def _call(self, x: Tensor) -> Tensor:
        return _Triangle(self.codomain)(x.flatten(-2))

    def _inverse(self, y: Tensor) -> Tensor:
        return _Triangle(self.codomain).inv(y).view(y.shape)


def _to_vectors(support: FiniteVectors) -> Transform:
    return _Pairs() if support.is_complex else IndependentTransform(identity_transform, 1)


def _to_matrices(support: PositiveDefiniteMatrices) -> Transform:
    return _Square() if support.is_complex else PositiveDefiniteTransform()


biject_to.register(FiniteVectors, _to_vectors)
transform_to.register(FiniteVectors, _to_vectors)
biject_to.register(PositiveDefiniteMatrices, _Triangle)
transform_to.register(PositiveDefiniteMatrices, _to_matrices)
