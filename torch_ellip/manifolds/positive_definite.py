"""Positive definite matrices, with any metric that congruence leaves unchanged."""

from typing import Any

import torch
from torch import Tensor

from .._geoopt import ManifoldTensor, size2shape
from .._typing import Device
from ..linalg.basics import diagonal, hermitian
from ..linalg.defects import is_hermitian
from ..linalg.factor import cholesky, failed
from ..linalg.functions import floor_eigenvalues, matrix_function
from ..linalg.fusion import decline, fused
from ..linalg.spectra import Exp
from . import affine
from .base import BaseManifold, Verdict, verdict
from .frechet import frechet_mean
from .pairwise import pairwise_distances

Weight = float | Tensor


def _matrix_axes(value: Tensor, keepdim: bool) -> Tensor:
    return value[..., None, None] if keepdim else value


def _raised(x: Tensor) -> Tensor:
    x = hermitian(x).contiguous()
    floor = 8 * x.shape[-1] * torch.finfo(x.dtype).eps
    outside = failed(cholesky(x.detach()))[..., None, None]
    return torch.where(outside, hermitian(floor_eigenvalues(x, floor)), x)


@fused(2, rescue=_raised)
def _projected(x: Tensor) -> Tensor:
    x = hermitian(x)
    decline(failed(cholesky(x.detach())))
    return x


class PositiveDefinite(BaseManifold):
    """Real symmetric or complex Hermitian positive definite matrices ``(..., p, p)``.

    The metric is the affine-invariant ⟨u, v⟩ = tr(x⁻¹·u·x⁻¹·v). Every check is relative: the
    ``atol`` that geoopt passes is ignored.

    Example:
        >>> x = torch.diag(torch.tensor([1.0, 4.0]))
        >>> te.manifolds.PositiveDefinite().geodesic(0.5, torch.eye(2), x).diagonal()
        tensor([1., 2.])

    Reference:
        R. Bhatia, "Positive definite matrices", Princeton University Press, 2007.
    """

    name = "PositiveDefinite"
    ndim = 2
    # What errors call a point that is not positive definite. None lets it through, as NaN.
    _point_name: str | None = "x"

    def metric_weights(self, x: Tensor) -> tuple[Weight, Weight] | None:
        """The weights of the traceless part and of the trace part; None if both are 1.

        They are α and α + pβ, which must never be formed from α and β: the sum cancels.
        """
        return None

    def _metric(self, x: Tensor) -> tuple[Weight | None, Weight | None]:
        return self.metric_weights(x) or (None, None)

    def inner(
        self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False
    ) -> Tensor:
        return _matrix_axes(affine.inner(x, u, v, *self._metric(x), self._point_name), keepdim)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return affine.gradient(x, u, *self._metric(x))

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        u = hermitian(u)
        return u if u.shape == x.shape else torch.broadcast_tensors(u, x)[0]

    def projx(self, x: Tensor) -> Tensor:
        """The Hermitian part, with its eigenvalues raised only if it is not positive definite."""
        return _projected(x).contiguous()

    @staticmethod
    def _onto(y: Tensor) -> Tensor:
        """Remove the drift that a step leaves in any further constraint."""
        return y

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """x + u + ½·u·x⁻¹·u: second order, and positive definite for every u."""
        return self._onto(affine.retract(x, u, self._point_name))

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if v.shape not in (x.shape, u.shape):
            # The new point must not take on the axes that only v has.
            y = self.retr(x, u)
            return y, self.transp(x, y, v)
        return affine.retract_and_transport(x, u, v, self._onto)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return self._onto(affine.exponential(x, u))

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return affine.toward(x, y, None, None)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Parallel transport along the geodesic: e·v·eᴴ with e = (y·x⁻¹)^½."""
        return affine.toward(x, y, v.to(torch.promote_types(v.dtype, x.dtype)), 0.5)

    def geodesic(self, t: float | Tensor, x: Tensor, y: Tensor) -> Tensor:
        if isinstance(t, Tensor):
            return super().geodesic(t, x, y)
        return self._onto(affine.toward(x, y, None, x.real.new_full((), t)))

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return _matrix_axes(affine.distance(x, y, *self._metric(x), True), keepdim)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return _matrix_axes(affine.distance(x, y, *self._metric(x), False), keepdim)

    def pairwise_dist(self, x: Tensor, y: Tensor | None = None, *, squared: bool = False) -> Tensor:
        """The distances ``(..., M, N)`` from x ``(..., M, p, p)`` to y ``(..., N, p, p)``.

        Without y, it is among the points of x, at half the cost. Memory is the result and one block
        of pairs, in the backward pass too.
        """
        return pairwise_distances(x, y, self._metric, squared)

    def frechet_mean(
        self,
        points: Tensor,
        weights: Tensor | None = None,
        *,
        tol: float | None = None,
        max_iter: int = 200,
    ) -> Tensor:
        """The point nearest, in weighted squared distance, to ``points`` ``(..., K, p, p)``.

        ``weights`` is ``(..., K)``. The mean is the same for every invariant metric.
        """
        return self._onto(frechet_mean(points, weights, tol, max_iter))

    def _from_normal(self, noise: Tensor) -> Tensor:
        logarithm = noise / noise.shape[-1] ** 0.5
        return self._onto(hermitian(matrix_function(logarithm, Exp())))

    def origin(
        self,
        *size: Any,
        dtype: torch.dtype | None = None,
        device: Device = None,
        seed: int | None = None,
    ) -> Tensor:
        shape = size2shape(*size)
        self._assert_check_shape(shape, "x")
        identity = torch.eye(shape[-1], dtype=dtype, device=device)
        return ManifoldTensor(identity.expand(shape).clone(), manifold=self)

    def _check_shape(self, shape: tuple[int, ...], name: str) -> Verdict:
        ok = len(shape) >= 2 and shape[-1] == shape[-2]
        return ok, None if ok else f"`{name}` must end in two equal axes; got {tuple(shape)}"

    def _check_point_on_manifold(
        self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> Verdict:
        if failed(cholesky(hermitian(x.detach()))).any():
            return False, "`x` is not finite and positive definite"
        return verdict(is_hermitian(x, rtol), f"`x` is not Hermitian to rtol={rtol}")

    def _check_vector_on_tangent(
        self, x: Tensor, u: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> Verdict:
        scale = diagonal(x).rsqrt()
        u = u * scale.unsqueeze(-1) * scale.unsqueeze(-2)
        ok = (u - u.mH).abs().amax((-2, -1)) <= rtol * u.abs().amax((-2, -1))
        return verdict(ok, f"`u` is not Hermitian to rtol={rtol}")
