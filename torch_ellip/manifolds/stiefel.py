"""Matrices with orthonormal columns."""

import torch
from torch import Tensor

from .._precision import in_full_precision
from ..linalg.basics import diagonal, hermitian, identity_like, real_product
from ..linalg.fusion import fused
from .base import BaseManifold, Verdict, verdict


@fused(2, 2)
def _tangent_part(x: Tensor, u: Tensor) -> Tensor:
    turn = x.mH @ u
    return torch.add(u, x @ (turn + turn.mH), alpha=-0.5)


@fused(2, 2)
def _with_positive_diagonal(q: Tensor, r: Tensor) -> Tensor:
    # Householder's reflections leave that diagonal real.
    return torch.where(diagonal(r).unsqueeze(-2) < 0, -q, q)


class Stiefel(BaseManifold):
    """Real or complex ``(..., p, m)`` with xᴴx = I, and the Euclidean metric.

    Transport is by projection. There is no closed form for ``logmap`` or ``dist``.

    Example:
        >>> x = te.manifolds.Stiefel().projx(torch.randn(5, 2))
        >>> torch.allclose(x.T @ x, torch.eye(2), atol=1e-6)
        True
    """

    name = "Stiefel"
    ndim = 2

    def inner(
        self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False
    ) -> Tensor:
        return self._reduce(self.component_inner(x, u, v), keepdim)

    def component_inner(self, x: Tensor, u: Tensor, v: Tensor | None = None) -> Tensor:
        """Entry by entry, so that Adam's learning rate means what it does for any other weight."""
        return real_product(u, u if v is None else v)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return _tangent_part(x, u)

    egrad2rgrad = proju

    @in_full_precision
    def projx(self, x: Tensor) -> Tensor:
        """The Q of a QR factorization with a positive diagonal in R."""
        return _with_positive_diagonal(*torch.linalg.qr(x)).contiguous()

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        # Adam's steps are not tangent, and QR would turn their normal part into a rotation.
        return self.projx(x + self.proju(x, u))

    @in_full_precision
    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        x, u = torch.broadcast_tensors(x, u)
        turn = x.mH @ u
        top = torch.cat([turn, -u.mH @ u], -1)
        bottom = torch.cat([identity_like(turn).expand_as(turn), turn], -1)
        flow = torch.linalg.matrix_exp(torch.cat([top, bottom], -2))[..., : x.shape[-1]]
        return torch.cat([x, u], -1) @ flow @ torch.linalg.matrix_exp(-turn)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self.proju(y, v)

    def _from_normal(self, noise: Tensor) -> Tensor:
        return self.projx(noise)

    def _check_shape(self, shape: tuple[int, ...], name: str) -> Verdict:
        ok = len(shape) >= 2 and shape[-1] <= shape[-2]
        return ok, None if ok else f"`{name}` must be (..., p, m) with m ≤ p; got {tuple(shape)}"

    @in_full_precision
    def _check_point_on_manifold(
        self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> Verdict:
        return verdict((x.mH @ x - identity_like(x)).abs() <= atol + rtol, "xᴴx is not I")

    @in_full_precision
    def _check_vector_on_tangent(
        self, x: Tensor, u: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> Verdict:
        allowed = atol + rtol * self.norm(x, u, keepdim=True)
        return verdict(hermitian(x.mH @ u).abs() <= allowed, "xᴴu + uᴴx is not 0")
