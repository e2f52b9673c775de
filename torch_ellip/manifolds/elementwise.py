"""Manifolds that treat each entry alone."""

import torch
from torch import Tensor

from ..linalg.basics import real_product
from .base import BaseManifold, Verdict, verdict


def _spread(u: Tensor, *others: Tensor) -> Tensor:
    return torch.broadcast_tensors(u, *others)[0]


class _Elementwise(BaseManifold):
    def __init__(self, ndim: int = 0) -> None:
        super().__init__()
        self.ndim = ndim

    def inner(
        self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False
    ) -> Tensor:
        return self._reduce(self.component_inner(x, u, v), keepdim)

    def _check_vector_on_tangent(
        self, x: Tensor, u: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> Verdict:
        return verdict(u.isfinite(), "`u` holds NaN or infinity")


class ComplexEuclidean(_Elementwise):
    """Real or complex space with ⟨u, v⟩ = Re(uᴴv), summed over the last ``ndim`` axes.

    Use it for every complex parameter under geoopt's optimizers: their default, ``Euclidean``,
    squares without conjugating.

    Example:
        >>> x = torch.tensor([3 + 4j])
        >>> te.manifolds.ComplexEuclidean(1).norm(x, x)
        tensor(5.)
    """

    name = "ComplexEuclidean"
    reversible = True

    def component_inner(self, x: Tensor, u: Tensor, v: Tensor | None = None) -> Tensor:
        return _spread(real_product(u, u if v is None else v), x).contiguous()

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return x + u

    expmap = retr

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return y - x

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return _spread(v, x, y)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return _spread(u, x)

    egrad2rgrad = proju

    def projx(self, x: Tensor) -> Tensor:
        return x.contiguous()

    def _from_normal(self, noise: Tensor) -> Tensor:
        return noise

    def _check_point_on_manifold(
        self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> Verdict:
        return verdict(x.isfinite(), "`x` holds NaN or infinity")


class Positive(_Elementwise):
    """Positive reals with ⟨u, v⟩ = u·v/x², summed over the last ``ndim`` axes.

    Example:
        >>> te.manifolds.Positive().dist(torch.tensor(1.0), torch.tensor(2.0))
        tensor(0.6931)
    """

    name = "Positive"

    def component_inner(self, x: Tensor, u: Tensor, v: Tensor | None = None) -> Tensor:
        relative = u / x
        return (relative * (relative if v is None else v / x)).contiguous()

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return x + u + u / x * u / 2

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return x * (u / x).exp()

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return x * (y / x).log()

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return v * (y / x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return _spread(u.real, x)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return x * u.real * x

    def projx(self, x: Tensor) -> Tensor:
        return x.abs().clamp_min(torch.finfo(x.dtype).tiny).contiguous()

    def _from_normal(self, noise: Tensor) -> Tensor:
        return (noise.real / 2).exp()

    def _check_point_on_manifold(
        self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> Verdict:
        return verdict((x > 0) & x.isfinite(), "`x` is not positive and finite")
